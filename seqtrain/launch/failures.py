"""The error that ends a job: how it names workers, how it is sent, and which of several counts."""

import json
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from seqtrain.errors import GateError, InputError, Interrupted, RunError, SeqtrainError

RESUME = "Start the job again: it resumes from its last checkpoint."
_MAX_RANKS_NAMED = 16
_ERROR_OF_STATUS = {kind.exit_status: kind for kind in (InputError, GateError, RunError)}


class WorkersLost(RunError):
    """Workers that are missing, dead or stuck. Nothing waits for them."""

    def __init__(self, ranks: Sequence[int], what: str, remedy: str = RESUME) -> None:
        super().__init__(f"{name_workers(ranks)} {what}.", remedy)
        self.ranks, self.what = list(ranks), what

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ranks, self.what, self.remedy)


def name_workers(ranks: Sequence[int]) -> str:
    if not ranks:
        return "a process of the job"
    if len(ranks) == 1:
        return f"the worker of rank {ranks[0]}"
    named = ", ".join(map(str, ranks[:_MAX_RANKS_NAMED]))
    others = len(ranks) - _MAX_RANKS_NAMED
    return f"the workers of ranks {named}" + (f" and {others} more" if others > 0 else "")


def error_of_exception(error: BaseException, rank: int | None) -> SeqtrainError:
    """What the rest of the job raises for one worker's exception."""
    if isinstance(error, SeqtrainError):
        return error
    worker = name_workers([] if rank is None else [rank])
    if isinstance(error, BrokenPipeError):
        return RunError(f"the reader of the output of {worker} has gone.")
    return SeqtrainError(f"{worker} failed with {type(error).__name__}: {error}")


def error_of_exit(exit_code: int, ranks: Sequence[int]) -> SeqtrainError:
    """How the process of these workers died. A negative code is the signal that killed it."""
    if exit_code == 128 + signal.SIGINT:  # its status after a second SIGINT
        return Interrupted(signal.SIGINT)
    if exit_code > 0:
        return WorkersLost(ranks, f"ended with status {exit_code}")
    number = -exit_code
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    hint = "The system may have run out of memory. " if number == signal.SIGKILL else ""
    verb = "were" if len(ranks) > 1 else "was"
    return WorkersLost(ranks, f"{verb} killed by {name}", hint + RESUME)


def root_cause(errors: Iterable[SeqtrainError]) -> SeqtrainError:
    """The earliest, except that a failed save comes before the signal that asked for it."""
    return min(errors, key=lambda error: isinstance(error, Interrupted))


def lost_ranks(errors: Iterable[SeqtrainError]) -> set[int]:
    return {rank for error in errors if isinstance(error, WorkersLost) for rank in error.ranks}


@dataclass(frozen=True)
class Failure:
    """An error as processes exchange it: in JSON, since a pickle would let a peer run code."""

    error: SeqtrainError
    reporter: int | None = None
    """The rank that reported it, if a worker did."""

    def encode(self) -> str:
        error = self.error
        fields = {"reporter": self.reporter, "status": error.exit_status, "remedy": error.remedy}
        if isinstance(error, WorkersLost):
            return json.dumps({**fields, "ranks": error.ranks, "what": error.what})
        path = None if error.path is None else str(error.path)
        return json.dumps({**fields, "problem": error.problem, "path": path, "line": error.line})

    @classmethod
    def decode(cls, text: str | bytes) -> "Failure":
        fields = json.loads(text)
        status, remedy = fields["status"], fields["remedy"]
        error: SeqtrainError
        if "ranks" in fields:
            error = WorkersLost(fields["ranks"], fields["what"], remedy)
        elif status > 128:
            error = Interrupted(status - 128, remedy)
        else:
            kind = _ERROR_OF_STATUS.get(status, SeqtrainError)
            error = kind(fields["problem"], remedy, fields["path"], fields["line"])
        return cls(error, fields["reporter"])
