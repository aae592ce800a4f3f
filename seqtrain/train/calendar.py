"""Decides what is due after each step, alike on every worker."""

import time

from seqtrain.metrics.entries import StepEntry
from seqtrain.train.feed import Epoch
from seqtrain.train.ledger import Ledger
from seqtrain.train.run import Moment, Run


class Calendar:
    def __init__(self, run: Run, ledger: Ledger) -> None:
        self._run, self._ledger = run, ledger
        self._last_update = run.progress.num_updates
        self._last_save = time.monotonic()

    def advance(self, epoch: Epoch, position: int) -> Moment:
        """Move on to `position` in the epoch."""
        run, progress = self._run, self._run.progress
        done = epoch.steps_before(position)
        place = epoch.number, done, done + epoch.steps_after(position)
        run.reporter.report(StepEntry(*place))
        progress.position, progress.update_freq = position, epoch.update_freq
        if not epoch.steps_after(position):
            progress.epoch, progress.position = epoch.number + 1, 0

        # Clocks and signals differ between workers, so any one of them decides for all.
        wishes = run.backend.group.gather(self._wishes())
        signal, out_of_time, save_is_old = map(max, zip(*wishes, strict=True))
        moment = self._moment(place, signal, out_of_time, save_is_old)
        due = moment.logs or moment.validates or moment.saves or moment.ends_epoch
        if due or self._ledger.is_full:
            self._ledger.settle()
            moment = self._moment(place, signal, out_of_time, save_is_old)
            self._last_update = progress.num_updates
        if moment.saves:
            self._last_save = time.monotonic()
        return moment

    def reason_to_finish(self, out_of_time: bool) -> str | None:
        settings, progress = self._run.settings, self._run.progress
        updates = progress.num_updates
        if 0 < settings.max_update <= updates:
            return f"--max-update {settings.max_update} is reached"
        if 0 < settings.max_epoch < progress.epoch:
            return f"--max-epoch {settings.max_epoch} is reached"
        if 0 < settings.patience <= progress.validations_without_gain:
            return f"{settings.patience} validations in a row brought no gain (--patience)"
        if out_of_time:
            return f"--stop-time-hours {settings.stop_time_hours:g} is reached"
        if progress.position == 0 and updates >= settings.warmup:
            rate = self._run.schedule.rate(updates, max(1, progress.epoch - 1), float(updates > 0))
            if rate <= settings.stopping_rate:
                return f"the learning rate, {rate:g}, is down to {settings.stopping_rate:g}"
        return None

    def is_out_of_time(self, seconds: float) -> bool:
        return 0 < self._run.settings.stop_time_hours * 3600 < seconds

    def _wishes(self) -> list[int]:
        run = self._run
        save_is_old = (
            0 < run.settings.save_interval_minutes * 60 < time.monotonic() - self._last_save
        )
        return [run.backend.group.received_signal(), self.is_out_of_time(run.wall()), save_is_old]

    def _moment(
        self, place: tuple[int, int, int], signal: int, out_of_time: bool, save_is_old: bool
    ) -> Moment:
        settings, updates = self._run.settings, self._run.progress.num_updates
        moment = Moment(*place, finish=self.reason_to_finish(out_of_time), signal=signal)
        updated = updates > self._last_update

        def every_update(interval: int) -> bool:
            return updated and interval > 0 and updates % interval == 0

        def every_epoch(interval: int) -> bool:
            return moment.ends_epoch and moment.epoch % interval == 0

        past_warm_start = updates >= settings.validate_after_updates
        milestone = bool(moment.finish) or (
            every_update(settings.save_interval_updates) and past_warm_start
        )
        moment.logs = updated and settings.line_is_due(updates, moment.step_in_epoch)
        # A signal or the clock asks for a save only: a validation would change the run's course.
        moment.is_precaution = bool(save_is_old or signal)
        moment.saves = milestone or every_epoch(settings.save_interval) or moment.is_precaution
        moment.validates = (
            past_warm_start
            and not settings.disable_validation
            and (
                milestone
                or every_epoch(settings.validate_interval)
                or every_update(settings.validate_interval_updates)
            )
        )
        return moment

    def reconsider(self, moment: Moment) -> None:
        """A validation may have used up the patience, or lowered the rate to its end."""
        if moment.validates and not moment.finish:
            moment.finish = self.reason_to_finish(out_of_time=False)
            moment.saves = moment.saves or moment.stops
