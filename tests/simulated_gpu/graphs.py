"""CUDA graphs: a capture changes nothing, and a replay reuses its addresses and its scalars."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu.device import GPU, tensors_in


class Graph:
    replays = 0
    """Of all graphs."""

    def __init__(self):
        self._launches, self._before = [], []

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
        Graph.replays += 1
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for launch, captured in self._launches:
                fresh = GPU.launch(launch)
                for old, new in zip(tensors_in(captured), tensors_in(fresh), strict=True):
                    old.copy_(new)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    GPU.capturing = graph
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        GPU.capturing = None
        with _disable_current_modes(), torch.no_grad():
            graph.undo()
