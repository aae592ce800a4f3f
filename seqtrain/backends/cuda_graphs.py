"""CUDA graphs, which replay a training step in one launch. Each shape is captured once."""

import gc
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from seqtrain.backends.graph_pool import Arguments, GraphPool, Step, shapes_of, tensors_in
from seqtrain.ops.fused_kernels import require_agreement

logger = logging.getLogger(__name__)

# One failure may come from a fragmented pool. After a second, graphs need too much memory.
_MOST_FAILED_CAPTURES = 2


class CudaGraphs:
    """Wraps a step of the kind that `Backend.capture` describes.

    The graphs share a memory pool that no step outside a graph can use. So after the first call, a
    new shape is captured at once, unless it needs compiling. A graph can reuse the blocks of a
    larger one but not those of a smaller one, so the largest shape is always the first in its pool.
    """

    def __init__(self, step: Step, *, compiles_shapes: bool = False) -> None:
        self._step, self._compiles_shapes = step, compiles_shapes
        self._pool = GraphPool()
        self._largest: Arguments | None = None
        self._failed_captures = 0

    def __call__(self, *arguments: Any) -> Tensor | None:
        if self._failed_captures == _MOST_FAILED_CAPTURES:
            return self._step(*arguments)
        shapes, graphs = shapes_of(arguments), self._pool.graphs
        if shapes not in graphs:
            if graphs and self._is_largest(arguments):
                self.drop_graphs()
            if not self._pool.is_warm(self._warm_up_key(arguments)):
                return self._warm_up(arguments)
            if not self._try_capture(arguments):
                return self._recover(arguments)
        graph, inputs, result = graphs[shapes]
        torch._foreach_copy_(inputs, tensors_in(arguments))
        graph.replay()
        return None if result is None else result.clone()

    def drop_graphs(self) -> None:
        self._pool.clear()
        gc.collect()  # The error of a failed capture may hold its graph in a reference cycle.

    def _warm_up_key(self, arguments: Arguments) -> Hashable:
        return shapes_of(arguments) if self._compiles_shapes else None

    def _is_largest(self, arguments: Arguments) -> bool:
        return self._largest is None or _size(arguments) > _size(self._largest)

    def _warm_up(self, arguments: Arguments) -> Tensor | None:
        result = self._pool.warm_up(self._warm_up_key(arguments), self._step, arguments)
        if self._is_largest(arguments):
            self._largest = arguments
        return result

    def _try_capture(self, arguments: Arguments) -> bool:
        """Return False if the memory runs out. A capture runs nothing, so it changes no tensor."""
        if self._largest is None or self._is_largest(arguments):
            self._largest = arguments
        if not self._pool.graphs:
            gc.collect()  # An earlier Trainer's graphs may still hold memory.
        torch.cuda.empty_cache()  # A capture cannot take back what the allocator has cached.
        try:
            for wanted in (self._largest, arguments):
                if (shapes := shapes_of(wanted)) not in self._pool.graphs:
                    inputs = tree_map_only(Tensor, Tensor.clone, wanted)
                    self._pool.capture(shapes, self._step, inputs)
        except torch.OutOfMemoryError:
            return False
        return True

    def _recover(self, arguments: Arguments) -> Tensor | None:
        """Run without a graph. If that runs out of memory too, the caller splits the batch."""
        self.drop_graphs()
        self._largest = None
        result = self._warm_up(arguments)
        self._failed_captures += 1
        if self._failed_captures == _MOST_FAILED_CAPTURES:
            logger.warning(
                "CUDA graphs ran out of memory, so training continues without them, which is "
                "slower. A lower --max-tokens with a higher --update-freq would leave them room"
            )
        return result


def _size(arguments: Arguments) -> int:
    """Count the elements of the tensors that have an entry for each token."""
    return sum(tensor.numel() for tensor in tensors_in(arguments) if tensor.dim() > 1)


def check_graphs(device: torch.device) -> None:
    """Check that a replay takes new inputs, runs a backward pass and keeps its state."""

    def results(device: torch.device, capture: Callable[..., Any]) -> list[Tensor]:
        weight = torch.eye(8).to(device).requires_grad_()

        def step(x: Tensor) -> Tensor:
            (grad,) = torch.autograd.grad((x @ weight).sum(), weight)
            return weight.detach().add_(grad).sum(0)

        captured = capture(step)
        return [captured(torch.full((8, 8), float(n)).to(device)) for n in range(1, 4)]

    expected = results(torch.device("cpu"), lambda step: step)
    require_agreement(results(device, CudaGraphs), expected, torch.float32)
