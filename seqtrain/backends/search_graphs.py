"""CUDA graphs of the search's step, which outlast a batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from seqtrain.backends.graph_pool import GraphPool, Step, shapes_of, tensors_in

# A server meets ever more shapes, and may have a generator for each of a hundred directions.
_MOST_GRAPHS, _MOST_OWNERS = 256, 8


class CudaSearchGraphs:
    """Implements `SearchGraphs`. Each tensor of the state lies at the start of a buffer of its own,
    whatever its shape. So a graph serves every later search whose state has the same shapes.
    """

    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # The pools of earlier owners would pile up.
        self._device, self._pool = device, GraphPool()
        self._buffers: dict[int, Tensor] = {}
        self._state: dict[int, Tensor] = {}

    def adopt(self, relocate: Callable[[Callable[[Tensor], Tensor]], None]) -> None:
        before, self._state = self._state, {}

        def move(tensor: Tensor) -> Tensor:
            index = len(self._state)
            is_in_place = tensor is before.pop(index, None)
            self._state[index] = tensor if is_in_place else self._copy_to_buffer(index, tensor)
            return self._state[index]

        relocate(move)

    def _copy_to_buffer(self, index: int, tensor: Tensor) -> Tensor:
        size = tensor.numel()
        if index not in self._buffers or len(self._buffers[index]) < size:
            # A larger state also needs larger temporary tensors, so its graph starts a new pool.
            self._drop_graphs()
            self._buffers.pop(index, None)
            self._buffers[index] = tensor.new_empty(size)
        # The tensor may be a slice of the buffer itself.
        return self._buffers[index][:size].view(tensor.shape).copy_(tensor.contiguous())

    def run(self, step: Step, *arguments: Any) -> None:
        pool = self._pool
        key = shapes_of(arguments), tuple(tensor.shape for tensor in self._state.values())
        if key not in pool.graphs:
            if len(pool.graphs) == _MOST_GRAPHS:
                self._drop_graphs()
            inputs = tree_map_only(Tensor, self._send, arguments)
            if not pool.is_warm(key):
                pool.warm_up(key, step, inputs)
                return
            pool.capture(key, step, inputs)
        graph, static_inputs, _ = pool.graphs[key]
        for static, tensor in zip(static_inputs, tensors_in(arguments), strict=True):
            static.copy_(tensor.pin_memory(), non_blocking=True)
        graph.replay()

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _drop_graphs(self) -> None:
        had_graphs = bool(self._pool.graphs)
        self._pool.clear()
        if had_graphs:
            torch.cuda.empty_cache()  # A capture cannot take back the memory of the old pool.


_by_owner: WeakKeyDictionary[object, CudaSearchGraphs] = WeakKeyDictionary()
"""The most recently used come last."""
_lock = Lock()


@contextmanager
def graphs_of(owner: object, device: torch.device) -> Iterator[CudaSearchGraphs]:
    """Threads take turns, because searches share the buffers, and only one can capture."""
    with _lock, torch.cuda.device(device):
        graphs = _by_owner.pop(owner) if owner in _by_owner else CudaSearchGraphs(device)
        _by_owner[owner] = graphs
        if len(_by_owner) > _MOST_OWNERS:
            del _by_owner[next(iter(_by_owner))]
        yield graphs


def release_all() -> None:
    with _lock:
        _by_owner.clear()
