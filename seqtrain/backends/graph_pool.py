"""Captures CUDA graphs that share a stream and a memory pool."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from seqtrain.errors import RunError, is_out_of_memory

Step = Callable[..., Tensor | None]
Arguments = tuple[Any, ...]

# torch hands out the same 32 streams in turn, so making a new one each time would end in sharing.
_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor | None


class GraphPool:
    """CUDA graphs that share a memory pool and a stream of their own, and are dropped together.

    Destroying one graph frees the cuBLAS workspace that all graphs of its stream use (pytorch issue
    193402), and a memory pool is released only with its last graph.
    """

    def __init__(self) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self._warmed_up: set[Hashable] = set()
        self._memory = torch.cuda.graph_pool_handle()
        idle = _idle_streams[torch.cuda.current_device()]
        self._stream = idle.pop() if idle else torch.cuda.Stream()
        weakref.finalize(self, idle.append, self._stream)

    def is_warm(self, key: Hashable) -> bool:
        return key in self._warmed_up

    def warm_up(self, key: Hashable, step: Step, arguments: Arguments) -> Tensor | None:
        """Run a step that may compile and allocate, which must not happen during its capture."""
        with self._on_own_stream():
            result = step(*arguments)
        self._warmed_up.add(key)
        return result

    def capture(self, key: Hashable, step: Step, inputs: Arguments) -> None:
        """Record a step, which runs nothing. Its replays read the tensors of `inputs`."""
        graph = torch.cuda.CUDAGraph()
        try:
            with _no_garbage_collection(), self._on_own_stream(), self._capturing(graph):
                result = step(*inputs)
        except RuntimeError as error:
            if is_out_of_memory(error) or is_out_of_memory(error.__context__ or error):
                raise torch.OutOfMemoryError("a CUDA graph ran out of memory") from error
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            raise RunError(
                f"a step cannot be captured as a CUDA graph ({cause}).", "Add --no-cuda-graphs."
            ) from error
        self.graphs[key] = Graph(graph, tensors_in(inputs), result)

    def clear(self) -> None:
        """Drop all graphs. Their successors need a new warm-up."""
        self.graphs.clear()
        self._warmed_up.clear()
        self._memory = torch.cuda.graph_pool_handle()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """`torch.cuda.graph` would also wait for the device, and free all cached memory."""
        # A generator's state from inference mode would break later graphs (pytorch issue 166792).
        with torch.inference_mode(False):
            # NCCL's watchdog thread keeps calling CUDA during the capture.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()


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


def tensors_in(arguments: Arguments) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def shapes_of(arguments: Arguments) -> Hashable:
    return tuple(x.shape if isinstance(x, Tensor) else x for x in tree_leaves(arguments))
