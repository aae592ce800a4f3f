"""How one worker's failure is put to the others."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seqtrain.errors import GateError, InputError, Interrupted, RunError, SeqtrainError

RESUME = "Start the job again: it resumes from its last checkpoint."


class WorkersLost(RunError):
    """Workers that are missing, dead or stuck, and so not worth waiting for."""

    def __init__(self, ranks: Sequence[int], what: str, remedy: str = RESUME) -> None:
        super().__init__(f"{name_workers(ranks)} {what}.", remedy)
        self.ranks, self.what = list(ranks), what

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ranks, self.what, self.remedy)


def name_workers(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"the worker of rank {ranks[0]}"
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"the workers of ranks {', '.join(map(str, ranks[:16]))}{more}"


def as_ours(error: BaseException, rank: int) -> SeqtrainError:
    """What the other workers raise for this worker's exception."""
    if isinstance(error, SeqtrainError):
        return error
    if isinstance(error, BrokenPipeError):
        return RunError(f"the reader of the output of {name_workers([rank])} has gone.")
    return SeqtrainError(f"{name_workers([rank])} failed with {type(error).__name__}: {error}")


@dataclass(frozen=True)
class Failure:
    """The error that ends a job. It travels as JSON, so that no peer can make us run code."""

    error: SeqtrainError
    reporter: int

    def encode(self) -> str:
        error = self.error
        fields: dict[str, list[object]]
        if isinstance(error, WorkersLost):
            fields = {"lost": [error.ranks, error.what, error.remedy]}
        else:
            path = None if error.path is None else str(error.path)
            fields = {"words": [error.problem, error.remedy, path, error.line]}
        return json.dumps({"reporter": self.reporter, "status": error.exit_status, **fields})

    @classmethod
    def decode(cls, text: bytes) -> "Failure":
        fields = json.loads(text)
        kinds = {kind.exit_status: kind for kind in (InputError, GateError, RunError)}
        error: SeqtrainError
        if "lost" in fields:
            error = WorkersLost(*fields["lost"])
        elif fields["status"] > 128:
            error = Interrupted(fields["status"] - 128, fields["words"][1])
        else:
            error = kinds.get(fields["status"], SeqtrainError)(*fields["words"])
        return cls(error, fields["reporter"])
