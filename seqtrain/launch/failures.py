"""Describes a worker's failure as an error that can be sent to the job's other processes."""

import json
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from seqtrain.errors import GateError, InputError, Interrupted, RunError, SeqtrainError

RESUME_ADVICE = "Start the job again: it resumes from its last checkpoint."
_MAX_RANKS_NAMED = 16
_ERROR_BY_STATUS = {kind.exit_status: kind for kind in (InputError, GateError, RunError)}


class WorkersLost(RunError):
    """Some workers are missing, dead or stuck. The job ends without waiting for them."""

    def __init__(self, ranks: Sequence[int], symptom: str, remedy: str = RESUME_ADVICE) -> None:
        super().__init__(f"{name_workers(ranks)} {symptom}.", remedy)
        self.ranks, self.symptom = list(ranks), symptom

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ranks, self.symptom, self.remedy)


def name_workers(ranks: Sequence[int]) -> str:
    if not ranks:
        return "a process of the job"
    if len(ranks) == 1:
        return f"the worker of rank {ranks[0]}"
    named = ", ".join(map(str, ranks[:_MAX_RANKS_NAMED]))
    others = len(ranks) - _MAX_RANKS_NAMED
    return f"the workers of ranks {named}" + (f" and {others} more" if others > 0 else "")


def error_from_exception(error: BaseException, rank: int | None) -> SeqtrainError:
    """Return the error that the other workers raise when one worker has an exception."""
    if isinstance(error, SeqtrainError):
        return error
    worker = name_workers([] if rank is None else [rank])
    if isinstance(error, BrokenPipeError):
        return RunError(f"the output of {worker} goes to a pipe that was closed.")
    return SeqtrainError(f"{worker} failed with {type(error).__name__}: {error}")


def error_from_exit_code(exit_code: int, ranks: Sequence[int]) -> SeqtrainError:
    """Describe how these workers' process died. A negative code is the signal that killed it."""
    if exit_code == 128 + signal.SIGINT:  # A second SIGINT ends a worker with this status.
        return Interrupted(signal.SIGINT)
    if exit_code > 0:
        return WorkersLost(ranks, f"ended with status {exit_code}")
    number = -exit_code
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    hint = "The system may have run out of memory. " if number == signal.SIGKILL else ""
    verb = "were" if len(ranks) > 1 else "was"
    return WorkersLost(ranks, f"{verb} killed by {name}", hint + RESUME_ADVICE)


def root_cause(errors: Iterable[SeqtrainError]) -> SeqtrainError:
    """Return the first error, but prefer a failed save to the signal that asked for the save."""
    return min(errors, key=lambda error: isinstance(error, Interrupted))


def lost_ranks(errors: Iterable[SeqtrainError]) -> set[int]:
    return {rank for error in errors if isinstance(error, WorkersLost) for rank in error.ranks}


@dataclass(frozen=True)
class Failure:
    """An error that processes exchange. It is sent as JSON, since a pickle could run code."""

    error: SeqtrainError
    reporter: int | None = None
    """The rank that reported it, if a worker did."""

    def encode(self) -> str:
        error = self.error
        fields = {"reporter": self.reporter, "status": error.exit_status, "remedy": error.remedy}
        if isinstance(error, WorkersLost):
            return json.dumps({**fields, "ranks": error.ranks, "symptom": error.symptom})
        path = None if error.path is None else str(error.path)
        return json.dumps({**fields, "problem": error.problem, "path": path, "line": error.line})

    @classmethod
    def decode(cls, text: str | bytes) -> "Failure":
        fields = json.loads(text)
        status, remedy = fields["status"], fields["remedy"]
        error: SeqtrainError
        if "ranks" in fields:
            error = WorkersLost(fields["ranks"], fields["symptom"], remedy)
        elif status > 128:
            error = Interrupted(status - 128, remedy)
        else:
            kind = _ERROR_BY_STATUS.get(status, SeqtrainError)
            error = kind(fields["problem"], remedy, fields["path"], fields["line"])
        return cls(error, fields["reporter"])
