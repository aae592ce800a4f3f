"""CUDA graphs: a step's kernels as one launch, captured once for each shape."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

# These compile, tune and allocate, none of which may happen during a capture.
_WARM_UP_CALLS = 2


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor | None


class CudaGraphs:
    """Stands in for a step of the kind that `Backend.capture` describes."""

    def __init__(self, step: Callable[..., Tensor | None]) -> None:
        self._step = step
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}
        self._stream = torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Any) -> Tensor | None:
        tensors = tree_leaves(arguments)
        shapes = tuple(tensor.shape for tensor in tensors)
        self._calls[shapes] += 1
        if self._calls[shapes] <= _WARM_UP_CALLS:
            return self._warm_up(arguments)
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture(tree_map(Tensor.clone, arguments))
        graph, inputs, result = self._graphs[shapes]
        torch._foreach_copy_(inputs, tensors)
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
        # NCCL's watchdog thread goes on calling CUDA meanwhile.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            result = self._step(*arguments)
        return _Graph(graph, tree_leaves(arguments), result)
