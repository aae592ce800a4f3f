"""One progress bar over a whole run, with the time that is left and the latest validation score."""

import math
import sys
import time
from collections.abc import Callable

from tqdm import tqdm

from seqtrain.config.metrics import as_logged, title_of
from seqtrain.metrics.entries import Entry, Reporter, ResultEntry, RunEntry, StepEntry, ValidEntry

_WITH_END, _WITHOUT_END = "{percentage:3.0f}%|{bar}| {desc}", "update {n}, {desc}"
_SLOW_FIRST_STEPS = 5
_VALIDATIONS_IN_ENDING = 2
"""Scoring the result takes about as long as this many validations."""


class TimeLeft:
    """Times steps and validations apart, because validations are few and long."""

    def __init__(self, steps: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.steps, self._clock, self._latest = steps, clock, clock()
        self._done = self._timed_steps = self._validations = 0
        self._step_seconds = self._validation_seconds = 0.0
        self._validated_at = 0
        """The step after which the latest validation ran."""

    def count_step(self) -> None:
        seconds, self._latest = self._clock() - self._latest, self._clock()
        if self._done == self._validated_at > 0:
            self._validation_seconds = seconds
        elif self._done >= _SLOW_FIRST_STEPS:
            self._step_seconds += seconds
            self._timed_steps += 1
        self._done += 1

    def count_validation(self) -> None:
        """The time until the next step belongs to it, and includes the save that follows."""
        self._validations += self._validated_at != self._done
        self._validated_at = self._done

    def seconds(self) -> float | None:
        if not self._timed_steps:
            return None
        steps = max(0, self.steps - self._done)
        validations = _VALIDATIONS_IN_ENDING
        if self._validations:
            interval = self._validated_at / self._validations
            validations += math.ceil((self.steps - self._validated_at) / interval)
        step_seconds = self._step_seconds / self._timed_steps
        return steps * step_seconds + validations * self._validation_seconds


class RunBar(Reporter):
    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._run: RunEntry | None = None
        self._score = ""

    def report(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry):
            self._run = entry
            self._left = TimeLeft(0)
        elif isinstance(entry, StepEntry):
            self._advance(entry)
        elif isinstance(entry, ValidEntry) and entry.best:
            self._left.count_validation()
            (metric,) = entry.best
            self._score = f", {title_of(metric)} {as_logged(metric, entry.metrics[metric]):g}"
        elif isinstance(entry, ResultEntry):
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _advance(self, step: StepEntry) -> None:
        assert self._run is not None
        total = step.planned_end or self._run.planned_updates
        if self._bar is None:
            self._bar = tqdm(
                initial=self._run.num_updates,
                bar_format=_WITHOUT_END,
                miniters=1,
                mininterval=0.5,
                leave=False,
                dynamic_ncols=True,
                file=sys.stderr,
            )
        if total:
            self._bar.total, self._bar.bar_format = total, _WITH_END
            self._left.steps = total - self._run.num_updates
        self._left.count_step()
        text = f"epoch {step.epoch}{self._score}"
        if total and (seconds := self._left.seconds()) is not None:
            bound = "at most " if self._run.settings["patience"] > 0 else ""
            text = f"{bound}{tqdm.format_interval(seconds)} left, {text}"
        if self._bar.n + 1 == total:
            self._bar.mininterval, text = 0, "scoring the result"
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(int(self._bar.n != total))  # A step that overflowed is no update.
