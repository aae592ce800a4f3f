"""CUDA graphs: a capture changes nothing, and a replay reuses its addresses and its scalars."""

import weakref
from contextlib import contextmanager
from itertools import cycle

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu.device import GPU, BrokenRule, tensors_in
from tests.simulated_gpu.memory import MEMORY, Pool


class Stream:
    """Every operation has finished when it returns, so there is nothing to order."""

    current = None

    def __init__(self):
        self.workspace = object()
        """It stands for cuBLAS's, whose address the graphs of this stream hold."""

    def wait_stream(self, other):
        pass


# torch hands out these in turn.
STREAMS = cycle([Stream() for _ in range(32)])


@contextmanager
def on_stream(stream):
    before, Stream.current = Stream.current, stream
    try:
        yield
    finally:
        Stream.current = before


class PoolHandle:
    """Its pool lives as long as a graph or a tensor uses it, and cannot be used again."""

    _pool = None

    def pool(self):
        if self._pool is None:
            self._pool = weakref.ref(pool := Pool(MEMORY))
        elif (pool := self._pool()) is None:
            raise BrokenRule("a capture uses a pool whose graphs have all been destroyed")
        return pool


class Graph:
    captures = replays = 0
    """Of all graphs."""

    def __init__(self):
        self._launches, self._before = [], []
        self.pool = self.stream = self.workspace = None
        self.is_invalid = False

    def __del__(self):
        """These are the effects in torch 2.13."""
        if self.stream:
            self.stream.workspace = object()
        if GPU.capturing:
            GPU.capturing.is_invalid = True

    def capture_begin(self, pool, capture_error_mode="global"):
        if Stream.current is None:
            raise BrokenRule("a graph is captured on the default stream")
        Graph.captures += 1
        self.pool, self.stream = pool.pool(), Stream.current
        self.workspace, self._random_state = self.stream.workspace, torch.get_rng_state()
        GPU.capturing, MEMORY.pool = self, self.pool

    def capture_end(self):
        GPU.capturing = MEMORY.pool = None
        torch.set_rng_state(self._random_state)
        with _disable_current_modes(), torch.no_grad():
            self.undo()
        if self.is_invalid:
            raise BrokenRule("another graph was destroyed during a capture")

    def record(self, launch):
        """It runs, for the sake of its results' shapes. The capture's end undoes that."""
        self._before += [(tensor, tensor.clone()) for tensor in launch.written]
        result = launch.function(*launch.args, **launch.kwargs)
        self._launches.append((launch._replace(in_graph=GPU.phase), result))
        return result

    def undo(self):
        while self._before:
            tensor, before = self._before.pop()
            tensor.copy_(before)
        for launch, result in self._launches:
            for tensor in [] if launch.written else tensors_in(result):
                if tensor.is_floating_point():
                    tensor.fill_(torch.nan)

    def replay(self):
        if self.workspace is not self.stream.workspace:
            raise BrokenRule("a replay uses a cuBLAS workspace that was freed with another graph")
        Graph.replays += 1
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for launch, captured in self._launches:
                fresh = GPU.launch(launch)
                for old, new in zip(tensors_in(captured), tensors_in(fresh), strict=True):
                    old.copy_(new)
