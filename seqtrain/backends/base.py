"""What training and decoding ask of a device and of the other workers."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

import torch

from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch
from seqtrain.model.transformer import Transformer
from seqtrain.ops.reference import Ops
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import Precision

Step = TypeVar("Step", bound=Callable[..., Any])


class ProcessGroup(Protocol):
    """The workers of a job, as they reach each other on the host.

    All make the same calls in the same order. A call that a worker fails to join in time raises
    RunError with that worker's rank.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank. Values are what JSON can hold."""

    def received_signal(self) -> int:
        """The signal that asked this worker to save and stop, or 0. It waits for no other."""

    def poll(self, request: Any) -> list[Any]:
        """Call it after every step, with this worker's request or None. It waits for no worker.

        Repeat a request until it comes back. Soon one step's call returns it, with any others,
        on all workers. Every other call returns an empty list.
        """

    def may_wait(self) -> AbstractContextManager[None]:
        """Marks code that may wait for a collective. A job ends if all stay blocked in there."""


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


class Backend(Protocol):
    name: str
    """For the record: cpu, cuda, xla or spmd."""
    device: torch.device
    group: ProcessGroup
    ops: Ops
    world_size: int
    """How many batches the job takes side by side."""
    ranks: range
    """Which of them this worker takes: one, except where one program drives many devices."""
    traces: bool
    """True where each new shape is compiled, and a read by the host stalls the device."""

    def fastest_precision(self) -> str:
        """The fastest format that is safe on this hardware: fp32, bf16 or fp16."""

    def configure(self, cfg: TrainConfig) -> None:
        """Learn how the job is to be sped up, or refuse that. It comes before `prepare`."""

    def prepare(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        """Take over an fp32 CPU model for training."""

    def capture(self, step: Step) -> Step:
        """The same function, in the form that is quickest to run again and again.

        Its arguments are tensors or None, alone or in tuples, and it returns a tensor or None. It
        reads nothing back, and whatever else it changes is a tensor, changed in place. It may also
        leave new tensors on its object, which each later call then overwrites.
        """

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        """One batch for each of `ranks`, as a single batch on the device."""

    def mark_step(self) -> None:
        """Start the work queued so far, without waiting for it. It ends a traced graph."""

    def compilations(self) -> int | None:
        """How many graphs have been compiled so far; None where none ever is."""

    def debug_report(self) -> str:
        """The runtime's own metrics, for --metrics_debug."""
