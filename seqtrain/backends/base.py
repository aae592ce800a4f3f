"""The interfaces through which training and decoding use a device and the other workers."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch
from seqtrain.model.transformer import Transformer
from seqtrain.ops.reference import Ops
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import Precision

Step = TypeVar("Step", bound=Callable[..., Any])


class ProcessGroup(Protocol):
    """The workers of a job, communicating through their hosts.

    All workers make the same calls in the same order. If one fails to join a call in time, the call
    raises RunError with that worker's rank.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: Any) -> list[Any]:
        """Return every worker's value, by rank. The values must be JSON types."""

    def received_signal(self) -> int:
        """Return the signal that asked this worker to save and stop, or 0. This never waits."""

    def poll(self, request: Any) -> list[Any]:
        """Call this after every step, with this worker's request or None. It never waits.

        Repeat a request until it comes back. A few steps later, the same step's call on every
        worker returns it, along with any other requests. All other calls return an empty list.
        """

    def may_wait(self) -> AbstractContextManager[None]:
        """Mark code that may wait for a collective. The job ends if all workers block in it."""


class SingleProcess:
    """A group of one."""

    rank = 0
    size = 1

    def __init__(self, received_signal: Callable[[], int] = lambda: 0) -> None:
        self._received_signal = received_signal

    def gather(self, value: Any) -> list[Any]:
        return [json.loads(json.dumps(value))]

    def received_signal(self) -> int:
        return self._received_signal()

    def poll(self, request: Any) -> list[Any]:
        return [] if request is None else self.gather(request)

    def may_wait(self) -> AbstractContextManager[None]:
        return nullcontext()


class SearchGraphs(Protocol):
    """Replays a search's step, in a graph for each shape that the search's state takes."""

    def adopt(self, relocate: Callable[[Callable[[Tensor], Tensor]], None]) -> None:
        """Move the state to where the graphs read it. Call this after replacing any of its tensors.

        `relocate(move)` must replace each tensor of the state by `move(tensor)`, in a fixed order.
        """

    def run(self, step: Callable[..., None], *arguments: Any) -> None:
        """Run a step that changes the state in place. Its arguments' tensors are on the host."""


class Backend(Protocol):
    name: str
    """The name in the metrics file: cpu, cuda, xla or spmd."""
    device: torch.device
    group: ProcessGroup
    ops: Ops
    world_size: int
    """The number of batches that the job processes in parallel."""
    ranks: range
    """This worker's share of those batches: one, unless one program drives many devices."""
    traces: bool
    """True where each new shape is compiled, and a read by the host stalls the device."""

    def fastest_precision(self) -> str:
        """Return the fastest precision that is safe on this hardware: fp32, bf16 or fp16."""

    def configure(self, cfg: TrainConfig) -> None:
        """Apply the job's speed options, or refuse them. Call this before `prepare`."""

    def prepare(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        """Take over an fp32 CPU model for training."""

    def capture(self, step: Step) -> Step:
        """Return a version of the function that is fast to call repeatedly.

        The function's arguments are tensors or None, alone or in tuples, and it returns a tensor or
        None. It reads nothing back from the device, and changes only tensors, in place. It may also
        store new tensors on its object, which each later call then overwrites.
        """

    def search_graphs(self, owner: object) -> AbstractContextManager[SearchGraphs | None]:
        """Lend one search the graphs of its owner, or None if the device has no such graphs.

        They last no longer than the owner, whose models and search options must not change.
        """

    def release_graphs(self) -> None:
        """Free the memory that graphs hold. They are captured again when they are needed."""

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        """Take one batch for each of `ranks`, and return them as a single batch on the device."""

    def mark_step(self) -> None:
        """Start the work queued so far, without waiting for it. It ends a traced graph."""

    def compilations(self) -> int | None:
        """Return the number of graphs compiled so far, or None if the job compiles nothing."""

    def debug_report(self) -> str:
        """Return the runtime's own metrics, for --metrics_debug."""
