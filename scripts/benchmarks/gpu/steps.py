"""Runs steps under time limits, and prints each one's figures as soon as it ends."""

import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Command, Finished

_LINES_OF_A_FAILURE = 12


@dataclass(frozen=True)
class Step:
    name: str
    commands: Callable[[], Sequence[Command]]
    """It is called when the step starts, so it may use the figures of earlier steps."""
    figures: Callable[[Finished], str] = lambda _: ""
    """It reads the commands' output, which may have been cut short."""


@dataclass(frozen=True)
class Stage:
    """Steps that run side by side."""

    share: float
    """Its part of the time, relative to the other stages."""
    steps: Sequence[Step]


class Unmet(Exception):
    """A step lacks what an earlier one should have made, or its figures are wrong."""


class Runner:
    def __init__(self, output: Path) -> None:
        self._output, self._groups = output, set[int]()
        output.mkdir(parents=True, exist_ok=True)
        (output / "report.txt").write_text("")

    def run(self, stages: Sequence[Stage], seconds: float) -> list[str]:
        """Return the steps that failed. A stage has its share, and what the earlier ones left."""
        deadline, total = time.monotonic(), sum(stage.share for stage in stages)
        failed = []
        with ThreadPoolExecutor() as pool:
            try:
                for stage in stages:
                    deadline += seconds * stage.share / total
                    passes = [pool.submit(self._step, step, deadline) for step in stage.steps]
                    outcomes = zip(stage.steps, passes, strict=True)
                    failed += [step.name for step, passed in outcomes if not passed.result()]
            finally:
                for group in list(self._groups):  # Ctrl-C does not reach them.
                    _kill(group)
        return failed

    def report(self, text: str) -> None:
        print(text, flush=True)
        with (self._output / "report.txt").open("a") as report:
            print(text, file=report)

    def _step(self, step: Step, deadline: float) -> bool:
        began, log = time.monotonic(), self._output / f"{step.name}.log"
        lines: list[tuple[float, str]] = []
        problem = figures = ""
        log.write_text("")
        try:
            for command in step.commands():
                if problem := self._command([str(word) for word in command], deadline, log, lines):
                    break
            figures = step.figures(Finished(lines, time.monotonic() - began, megabytes=0.0))
        except Unmet as error:
            problem = problem or str(error)
        except Exception as error:  # No output, however odd, may stop the later steps.
            problem = problem or f"its output cannot be read ({error!r})"
        details = figures.splitlines()
        if problem and not details:
            details = [line for _, line in lines[-_LINES_OF_A_FAILURE:]]
        verdict = f"FAILED: {problem}; see {log}" if problem else "passed"
        heading = f"{step.name} ({time.monotonic() - began:.0f} s) {verdict}"
        self.report("\n    ".join([heading, *details]))
        return not problem

    def _command(
        self, words: list[str], deadline: float, log: Path, lines: list[tuple[float, str]]
    ) -> str:
        """Add the command's output to `log` and `lines`, and return what went wrong."""
        with (
            log.open("a", buffering=1) as file,
            subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            ) as process,
        ):
            assert process.stdout is not None
            self._groups.add(process.pid)
            limit = threading.Timer(deadline - time.monotonic(), _kill, [process.pid])
            limit.daemon = True
            limit.start()
            file.write(f"$ {shlex.join(words)}\n")
            for line in process.stdout:
                lines.append((time.monotonic(), line.rstrip("\n")))
                file.write(line)
        limit.cancel()
        self._groups.remove(process.pid)
        if not process.returncode:
            return ""
        return "out of time" if time.monotonic() >= deadline else f"status {process.returncode}"


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
