"""CUDA graphs, which replay a step's kernels in one launch. Each shape is captured once."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from seqtrain.errors import is_out_of_memory
from seqtrain.ops.fused_kernels import require_agreement

logger = logging.getLogger(__name__)

# The first calls compile, tune and allocate, none of which may happen during a capture.
_WARM_UP_CALLS = 2
# One failure may come from a fragmented pool. After a second, graphs need too much memory.
_MOST_FAILED_CAPTURES = 2

Arguments = tuple[Any, ...]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor | None


class CudaGraphs:
    """Wraps a step of the kind that `Backend.capture` describes.

    The graphs share a memory pool that no step outside a graph can use. So after the warm-up, a new
    shape is captured at once, unless it needs compiling. A graph can reuse the blocks of a larger
    one but not those of a smaller one, so the largest shape is always the first in its pool.
    """

    def __init__(
        self, step: Callable[..., Tensor | None], *, compiles_shapes: bool = False
    ) -> None:
        self._step, self._compiles_shapes = step, compiles_shapes
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._largest: Arguments | None = None
        self._failed_captures = 0

    def __call__(self, *arguments: Any) -> Tensor | None:
        # Validation and decoding have many rarely used shapes.
        if not torch.is_grad_enabled() or self._failed_captures == _MOST_FAILED_CAPTURES:
            return self._step(*arguments)
        shapes = _shapes(arguments)
        if shapes not in self._graphs:
            if self._graphs and self._is_largest(arguments):
                self._drop_graphs()
            if self._calls[self._warm_up_key(arguments)] < _WARM_UP_CALLS:
                return self._warm_up(arguments)
            if not self._try_capture(arguments):
                return self._recover(arguments)
        graph, inputs, result = self._graphs[shapes]
        torch._foreach_copy_(inputs, _tensors(arguments))
        graph.replay()
        return None if result is None else result.clone()

    def _warm_up_key(self, arguments: Arguments) -> Hashable:
        return _shapes(arguments) if self._compiles_shapes else None

    def _is_largest(self, arguments: Arguments) -> bool:
        return self._largest is None or _size(arguments) > _size(self._largest)

    def _warm_up(self, arguments: Arguments) -> Tensor | None:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                result = self._step(*arguments)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._calls[self._warm_up_key(arguments)] += 1
        if self._is_largest(arguments):
            self._largest = arguments
        return result

    def _try_capture(self, arguments: Arguments) -> bool:
        """Return False if the memory runs out. A capture runs nothing, so it changes no tensor."""
        if self._largest is None or self._is_largest(arguments):
            self._largest = arguments
        if not self._graphs:
            gc.collect()  # An earlier Trainer's graphs hold memory, and may have used this stream.
        try:
            for wanted in (self._largest, arguments):
                if _shapes(wanted) not in self._graphs:
                    self._graphs[_shapes(wanted)] = self._capture(wanted)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _capture(self, arguments: Arguments) -> _Graph:
        graph, inputs = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, arguments)
        with (
            _no_garbage_collection(),
            # NCCL's watchdog thread keeps calling CUDA during the capture.
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            result = self._step(*inputs)
        return _Graph(graph, _tensors(inputs), result)

    def _recover(self, arguments: Arguments) -> Tensor | None:
        """Run without a graph. If that runs out of memory too, the caller splits the batch."""
        self._drop_graphs()
        self._largest = None
        result = self._warm_up(arguments)
        self._failed_captures += 1
        if self._failed_captures == _MOST_FAILED_CAPTURES:
            logger.warning(
                "CUDA graphs ran out of memory, so training continues without them, which is "
                "slower. A lower --max-tokens with a higher --update-freq would leave them room"
            )
        return result

    def _drop_graphs(self) -> None:
        """Graphs can only be dropped together, and their successors need a new warm-up and pool.

        Destroying one frees the cuBLAS workspace that all graphs of its stream use (pytorch issue
        193402), and a pool is released only with its last graph.
        """
        self._graphs.clear()
        gc.collect()  # The error of a failed capture may hold its graph in a reference cycle.
        self._calls.clear()
        self._pool = torch.cuda.graph_pool_handle()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting another graph during a capture would break it (pytorch issue 161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _tensors(arguments: Arguments) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _shapes(arguments: Arguments) -> Hashable:
    return tuple(x.shape if isinstance(x, Tensor) else x for x in tree_leaves(arguments))


def _size(arguments: Arguments) -> int:
    """Count the elements of the tensors that have an entry for each token."""
    return sum(tensor.numel() for tensor in _tensors(arguments) if tensor.dim() > 1)


def check_graphs(device: torch.device) -> None:
    """Check that a replay takes new inputs, runs a backward pass and keeps its state."""

    def results(device: torch.device, capture: Callable[..., Any]) -> list[Tensor]:
        weight = torch.eye(8).to(device).requires_grad_()

        def step(x: Tensor) -> Tensor:
            (grad,) = torch.autograd.grad((x @ weight).sum(), weight)
            return weight.detach().add_(grad).sum(0)

        captured = capture(step)
        return [
            captured(torch.full((8, 8), float(n)).to(device)) for n in range(_WARM_UP_CALLS + 2)
        ]

    expected = results(torch.device("cpu"), lambda step: step)
    require_agreement(results(device, CudaGraphs), expected, torch.float32)
