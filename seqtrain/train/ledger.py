"""Keeps each step's figures on the device until the host needs them, and then reports them.

Until then the host counts every step as an update. An overflow makes that count too high, never
too low, so whatever falls due by it is checked again after `settle`, and nothing is missed.
"""

import time
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from seqtrain.metrics.entries import EpochEntry, IntervalEntry, TrainMetrics, UpdateEntry
from seqtrain.model.cost import training_operations
from seqtrain.optim.updater import Outcome
from seqtrain.train.divergence import Watchdog
from seqtrain.train.meters import Meter
from seqtrain.train.run import Moment, Run

_MOST_UNREAD_STEPS = 1024


@dataclass
class _Unread:
    row: Tensor
    epoch: int
    share_of_epoch: float
    seconds: float
    wall: float


class Ledger:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._unread: list[_Unread] = []
        self.watchdog = Watchdog(run.settings, run.weights.precision)
        self._cost = training_operations(run.weights.model)
        self._latest: dict[str, Any] = {}
        self._mark = time.monotonic()
        self.capacity = min(run.settings.updates_between_logs, _MOST_UNREAD_STEPS)
        """How many steps may stay unread."""
        if run.updater.loss_scale and not run.backend.traces:
            self.capacity = 1  # the updater has waited for the device anyway

    @property
    def is_full(self) -> bool:
        return len(self._unread) >= self.capacity

    def start_clock(self) -> None:
        """What came before, such as validation, does not count as training time."""
        self._mark = time.monotonic()

    def add(self, row: Tensor, epoch: int, share_of_epoch: float) -> None:
        self._unread.append(_Unread(row, epoch, share_of_epoch, self._lap(), self._run.wall()))
        self._run.progress.steps += 1
        self._run.progress.num_updates += 1

    def settle(self) -> None:
        """Read the device, correct the update count, and report each update."""
        run, unread = self._run, self._unread
        if not unread:
            return
        self._unread = []
        outcomes = [run.updater.read(step.row) for step in unread]
        waited = self._lap() / len(unread)
        run.progress.num_updates -= len(unread)
        for step, outcome in zip(unread, outcomes, strict=True):
            self.watchdog.inspect(outcome, run.progress.num_updates + 1)
            if outcome.finite:
                run.progress.num_updates += 1
                self._report_update(step, outcome, step.seconds + waited)
            else:
                run.meters.skipped += 1
        run.reporter.flush()

    def log(self, moment: Moment) -> None:
        meters = self._run.meters
        if moment.logs and meters.interval.updates:
            figures = self._figures(meters.interval)
            self._run.reporter.report(
                IntervalEntry(figures, moment.step_in_epoch, moment.steps_in_epoch)
            )
            meters.interval = Meter()

    def sum_up_epoch(self, moment: Moment) -> None:
        meters = self._run.meters
        if (moment.ends_epoch or moment.finish) and meters.epoch.updates and self._latest:
            self._run.reporter.report(EpochEntry(self._figures(meters.epoch), moment.ends_epoch))
        if moment.ends_epoch:
            meters.epoch = Meter()

    def _report_update(self, step: _Unread, outcome: Outcome, seconds: float) -> None:
        run = self._run
        scaled = run.updater.loss_scale is not None
        self._latest = {
            "epoch": step.epoch,
            "num_updates": run.progress.num_updates,
            "lr": run.schedule.rate(run.progress.num_updates, step.epoch, step.share_of_epoch),
            "wall": step.wall,
            "loss_scale": outcome.loss_scale if scaled else None,
            "skipped": run.meters.skipped if scaled else None,
            "compiles": run.backend.compilations(),
            "norm_ratios": outcome.norm_ratios,
        }
        operations = self._cost.source * outcome.source_tokens + self._cost.target * outcome.tokens
        single = Meter()
        for meter in (single, run.meters.interval, run.meters.epoch):
            meter.add(outcome, seconds, operations)
        run.reporter.report(UpdateEntry(self._figures(single, **self._latest)))

    def _figures(self, meter: Meter, **now: Any) -> TrainMetrics:
        run = self._run
        now = now or {**self._latest, "wall": run.wall(), "compiles": run.backend.compilations()}
        return meter.figures(run.settings.sentence_avg, run.settings.clip_norm > 0, **now)

    def _lap(self) -> float:
        before, self._mark = self._mark, time.monotonic()
        return self._mark - before
