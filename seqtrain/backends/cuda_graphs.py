"""--cuda-graphs: a batch's forward and backward pass as one launch."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.backends.base import Pass
from seqtrain.data.batch import Batch, Shape

# These compile, tune and allocate, none of which may happen while recording.
_PASSES_BEFORE_RECORDING = 2


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]


class Replayed:
    """A Pass that is recorded once for each shape.

    That is sound because a pass reads nothing back, draws its dropout from `key`, and adds its
    results into tensors that stay in place. Workers exchange gradients after a replay, not in it.
    """

    def __init__(self, add_gradient: Pass) -> None:
        self._add_gradient = add_gradient
        self._passes: Counter[Shape] = Counter()
        self._recordings: dict[Shape, _Recording] = {}
        self._stream = torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()  # shared, as no result outlives its pass

    def __call__(self, batch: Batch, key: Tensor, last: bool) -> None:
        shape = batch.shape
        self._passes[shape] += 1
        if self._passes[shape] <= _PASSES_BEFORE_RECORDING:
            self._warm_up(batch, key)
            return
        if shape not in self._recordings:
            self._recordings[shape] = self._record(batch.map(Tensor.clone), key.clone())
        graph, inputs = self._recordings[shape]
        torch._foreach_copy_(inputs, _tensors(batch, key))
        graph.replay()

    def _warm_up(self, batch: Batch, key: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                self._add_gradient(batch, key, False)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self, batch: Batch, key: Tensor) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on calling CUDA meanwhile.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            self._add_gradient(batch, key, False)
        return _Recording(graph, _tensors(batch, key))


def _tensors(batch: Batch, key: Tensor) -> list[Tensor]:
    return [*batch.source, *batch.target, batch.labels, key]
