"""CUDA graphs, which replay a step's kernels in one launch. Each shape is captured once."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from seqtrain.ops.fused_kernels import require_agreement

# The first calls compile, tune and allocate, none of which may happen during a capture.
_WARM_UP_CALLS = 2


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor | None


class CudaGraphs:
    """Wraps a step of the kind that `Backend.capture` describes.

    The graphs share a memory pool that no step outside a graph can use. So after the warm-up, a new
    shape is captured at once, unless it needs compiling.
    """

    def __init__(
        self, step: Callable[..., Tensor | None], *, compiles_shapes: bool = False
    ) -> None:
        self._step, self._compiles_shapes = step, compiles_shapes
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}
        self._stream = torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Any) -> Tensor | None:
        if not torch.is_grad_enabled():  # Validation and decoding have many rarely used shapes.
            return self._step(*arguments)
        leaves = tree_leaves(arguments)
        shapes = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        counted = shapes if self._compiles_shapes else None
        if self._calls[counted] < _WARM_UP_CALLS:
            result = self._warm_up(arguments)
            self._calls[counted] += 1
            return result
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture(tree_map_only(Tensor, Tensor.clone, arguments))
        graph, inputs, result = self._graphs[shapes]
        torch._foreach_copy_(inputs, _tensors(arguments))
        graph.replay()
        return None if result is None else result.clone()

    def _warm_up(self, arguments: tuple[Any, ...]) -> Tensor | None:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._step(*arguments)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, arguments: tuple[Any, ...]) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread keeps calling CUDA during the capture.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            result = self._step(*arguments)
        return _Graph(graph, _tensors(arguments), result)


def _tensors(arguments: tuple[Any, ...]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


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
