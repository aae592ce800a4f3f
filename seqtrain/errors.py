"""Failures that are not bugs of ours, each with its exit status."""

import os
import signal
from importlib import import_module
from types import ModuleType
from typing import Any


class SeqtrainError(Exception):
    """Reads "FILE, line N: problem", with the remedy on a line of its own."""

    exit_status = 1

    def __init__(
        self,
        problem: str,
        remedy: str = "",
        path: str | os.PathLike[str] | None = None,
        line: int | None = None,
    ) -> None:
        # All four go into args, so that the error survives pickling between workers.
        super().__init__(problem, remedy, path, line)
        self.problem, self.remedy, self.path, self.line = problem, remedy, path, line

    def __str__(self) -> str:
        place = "" if self.path is None else os.fspath(self.path)
        if self.line is not None:
            place += f", line {self.line}"
        text = f"{place}: {self.problem}" if place else self.problem
        return f"{text}\n{self.remedy}" if self.remedy else text


class InputError(SeqtrainError):
    """Bad flags or bad input; nothing was changed."""

    exit_status = 2


class GateError(SeqtrainError):
    """A gate or a comparison failed."""

    exit_status = 3


class RunError(SeqtrainError):
    """The run could not go on: it diverged, or ran out of memory, storage or workers."""

    exit_status = 4


class Interrupted(SeqtrainError):
    """A signal stopped the run."""

    def __init__(self, signal_number: int, remedy: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}.", remedy)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.signal_number, self.remedy)


def import_extra(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"{purpose} needs the package {package} ({error}).",
            f"Install it with: pip install {package}",
        ) from error
