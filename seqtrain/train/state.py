"""A run's counters, and what they determine: each step's learning rate and what is due next."""

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.backends.base import ProcessGroup
from seqtrain.config.train import TrainConfig
from seqtrain.model.checkpoint import Progress
from seqtrain.optim.precision import DynamicLossScaler, LossScaler
from seqtrain.optim.schedules import Scheduler
from seqtrain.train.loader import TrainBatches
from seqtrain.train.trend import Validated


class Score(NamedTuple):
    """The --best-checkpoint-metric of the first subset, if a validation followed the step."""

    value: float | None = None
    is_best: bool = False


@dataclass
class TrainState(Progress):
    """The counters of a running job.

    The host learns only at the next flush whether a step updated the weights or overflowed. Until
    then the step is `unconfirmed`, and `num_updates` leaves it out.
    """

    run_id: str = ""
    first_score: float | None = None
    """The score of the model before training, under --validate-at-start."""
    history: list[Validated] = field(default_factory=list)
    """The validations so far whose score was finite."""
    prefers_best: bool = False
    """Whether the best checkpoint is the run's result, once there is one."""
    has_best_file: bool = False
    base_digest: str = ""
    """A hash of the weights that the run started from."""
    unconfirmed: int = 0
    skipped: int = 0
    """The number of confirmed steps that overflowed."""
    optimizer_steps: int = 0
    """The number of confirmed updates since the optimiser's state was initialised."""
    started: float = field(default_factory=time.monotonic)

    @property
    def expected_updates(self) -> int:
        """The update count if no unconfirmed step overflowed. It is never too low."""
        return self.num_updates + self.unconfirmed

    def wall(self) -> float:
        """Return the seconds since the run began, including the time before each resume."""
        return self.training_seconds + time.monotonic() - self.started

    def advance(self, batches: TrainBatches) -> None:
        """Count a step that was handed to the device."""
        self.steps += 1
        self.unconfirmed += 1
        self.position, self.update_freq = batches.end, batches.update_freq
        if batches.ends_epoch:
            self.start_next_epoch()

    def start_next_epoch(self) -> None:
        self.epoch, self.position = self.epoch + 1, 0

    def confirm_step(self, *, skipped: bool) -> None:
        self.unconfirmed -= 1
        if skipped:
            self.skipped += 1
        else:
            self.num_updates += 1
            self.optimizer_steps += 1

    def record_score(self, score: float, loss: float, *, maximize: bool) -> Score:
        """Record a validation score. A tie counts as the best so far, and a NaN never does."""
        sign = 1 if maximize else -1
        gain = sign * (score - (-sign * math.inf if self.best is None else self.best))
        self.validations_without_gain = 0 if gain > 0 else self.validations_without_gain + 1
        if math.isfinite(score):
            self.history.append(Validated(self.num_updates, score, loss))
        if gain >= 0:
            self.best, self.has_best_file = score, True
        self.best_is_result = self.prefers_best and self.has_best_file
        return Score(score, is_best=gain >= 0)

    def progress(self) -> Progress:
        """Return the counters that a checkpoint stores."""
        stored = {item.name: getattr(self, item.name) for item in dataclasses.fields(Progress)}
        return Progress(**{**stored, "training_seconds": self.wall()})


class StepSchedule:
    """Gives the device each step's learning rate and number, as a tensor.

    Both depend on how many steps were skipped, which in fp16 only the device knows so far. So the
    host sends the learning rate for every possible count, and the device picks one.
    """

    def __init__(
        self, scheduler: Scheduler, scaler: LossScaler, most_unconfirmed: int, device: torch.device
    ) -> None:
        self._scheduler, self._device = scheduler, device
        # The CPU keeps the learning rate in fp64. Accelerators are slow at fp64, or lack it.
        self._dtype = torch.float64 if device.type == "cpu" else torch.float32
        self._scaler = scaler if isinstance(scaler, DynamicLossScaler) else None
        self._num_lrs = most_unconfirmed + 1 if self._scaler else 1

    def for_next_step(self, state: TrainState, share_of_epoch: float) -> Tensor:
        """Build the schedule tensor on the host, and send it without waiting for the device."""
        number = state.optimizer_steps + state.unconfirmed + 1
        lrs = [
            self._scheduler.learning_rate(
                max(0, state.expected_updates - skips), state.epoch, share_of_epoch
            )
            for skips in range(min(state.unconfirmed + 1, self._num_lrs))
        ]
        lrs += [0.0] * (self._num_lrs - len(lrs))  # These are never picked, but fix the shape.
        schedule = torch.tensor([number, state.skipped, *lrs], dtype=self._dtype)
        return schedule.to(self._device, non_blocking=True)

    def pick(self, schedule: Tensor) -> tuple[Tensor, Tensor]:
        """Pick the learning rate and the step's number from the schedule, on the device."""
        if self._scaler is None:
            return schedule[2], schedule[0]
        number, known_skips, lrs = schedule[0], schedule[1], schedule[2:]
        unknown_skips = self._scaler.skipped - known_skips
        choices = torch.arange(len(lrs), dtype=torch.float32, device=lrs.device)
        return (lrs * (choices == unknown_skips).float()).sum(), number - unknown_skips


class Due(NamedTuple):
    """The actions that are due after a step."""

    log: bool
    validate: bool
    save: bool
    is_precaution: bool
    """Whether a signal or --save-interval-minutes asks for the save."""
    stop: str | None
    """The reason that training ends here, if it does."""
    pause: str | None
    """The reason to pause, for --stop-at-update, which saves but does not validate."""
    signal: int


class _Requests(NamedTuple):
    """Clocks and signals differ between workers, so a request by any worker applies to all."""

    signal: int = 0
    is_out_of_time: bool = False
    save_is_old: bool = False


class Triggers:
    """Decides what is due after each step. Every worker gets the same answer."""

    def __init__(
        self, cfg: TrainConfig, state: TrainState, scheduler: Scheduler, group: ProcessGroup
    ) -> None:
        self._cfg, self._state, self._scheduler, self._group = cfg, state, scheduler, group
        self._last_save = time.monotonic()

    def due(self, batches: TrainBatches, flush: Callable[[], None], *, must_flush: bool) -> Due:
        """Return what is due. If anything is, `flush` first, as the count may be too high."""
        requests, confirmed_before = self._poll(), self._state.num_updates
        due = self._due(batches, requests, confirmed_before)
        if any(due) or batches.ends_epoch or must_flush:
            flush()
            due = self._due(batches, requests, confirmed_before)
        if due.save:
            self._last_save = time.monotonic()
        return due

    def reason_to_stop(self, *, is_out_of_time: bool = False) -> str | None:
        options, state = self._cfg.optim, self._state
        updates = state.expected_updates
        if 0 < options.max_update <= updates:
            return f"--max-update {options.max_update} is reached"
        if 0 < options.max_epoch < state.epoch:
            return f"--max-epoch {options.max_epoch} is reached"
        if 0 < self._scheduler.end <= updates:
            return "the time budget is spent" if options.is_timed else "validation has levelled off"
        if 0 < options.patience <= state.validations_without_gain:
            return f"{options.patience} validations in a row brought no gain (--patience)"
        if is_out_of_time:
            return f"--stop-time-hours {options.stop_time_hours:g} is reached"
        if state.position == 0 and updates >= options.warmup:
            lr = self._scheduler.learning_rate(updates, max(1, state.epoch - 1), float(updates > 0))
            if lr <= options.stopping_lr:
                return f"the learning rate, {lr:g}, is down to {options.stopping_lr:g}"
        return None

    def reason_finished_before(self) -> str | None:
        """Return the reason that the job had finished before this start, if it had."""
        return self.reason_to_stop(
            is_out_of_time=self._exceeds_time_limit(self._state.training_seconds)
        )

    def reason_to_pause(self) -> str | None:
        update = self._cfg.probe.stop_at_update
        if update is None or self._state.expected_updates < update:
            return None
        return f"--stop-at-update {update} is reached"

    def _exceeds_time_limit(self, seconds: float) -> bool:
        return 0 < self._cfg.optim.stop_time_hours * 3600 < seconds

    def _poll(self) -> _Requests:
        age = time.monotonic() - self._last_save
        local = _Requests(
            signal=self._group.received_signal(),
            is_out_of_time=self._exceeds_time_limit(self._state.wall()),
            save_is_old=0 < self._cfg.checkpoint.save_interval_minutes * 60 < age,
        )
        agreed = self._group.poll(local if any(local) else None)
        return _Requests(*map(max, zip(*agreed, strict=True)))

    def _due(self, batches: TrainBatches, requests: _Requests, confirmed_before: int) -> Due:
        saving, validation = self._cfg.checkpoint, self._cfg.validation
        updates = self._state.expected_updates
        has_updated = updates > confirmed_before

        def every_update(interval: int) -> bool:
            return has_updated and interval > 0 and updates % interval == 0

        def every_epoch(interval: int) -> bool:
            return batches.ends_epoch and batches.epoch % interval == 0

        stop = self.reason_to_stop(is_out_of_time=requests.is_out_of_time)
        may_validate = updates >= validation.validate_after_updates
        validates_and_saves = bool(stop) or (
            may_validate and every_update(saving.save_interval_updates)
        )
        validates = (
            validates_and_saves
            or every_epoch(validation.validate_interval)
            or every_update(validation.validate_interval_updates)
        )
        # A signal or the clock asks only for a save. A validation would change the run's course.
        is_precaution = bool(requests.save_is_old or requests.signal)
        return Due(
            log=has_updated and self._cfg.log.line_is_due(updates, batches.step),
            validate=validates and may_validate and not validation.disable_validation,
            save=validates_and_saves or every_epoch(saving.save_interval) or is_precaution,
            is_precaution=is_precaution,
            stop=stop,
            pause=self.reason_to_pause(),
            signal=requests.signal,
        )
