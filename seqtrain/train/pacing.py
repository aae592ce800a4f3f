"""Decides at which update a run ends, where its flags do not: by validation, or by the clock.

The decision goes to the scheduler, which lowers the learning rate to zero at that update.
"""

import logging
from functools import cached_property

from seqtrain.backends.base import ProcessGroup
from seqtrain.config.train import TrainConfig
from seqtrain.data.layout import TEST_SUBSET
from seqtrain.data.tasks import Task
from seqtrain.metrics.log import HEADLINE
from seqtrain.optim.schedules import Scheduler
from seqtrain.train.state import TrainState
from seqtrain.train.trend import has_levelled_off

logger = logging.getLogger(__name__)

_SLOW_FIRST_STEPS, _FIRST_TIMED_STEPS = 5, 15
_FEWEST_VALIDATIONS, _FEWEST_WARMUPS = 5, 6
"""A young model may stand still for a while, so a run first lasts this many warm-ups."""
_REPLANS = 6
"""The end is planned again once a sixth of the remaining updates is done."""
_VALIDATIONS_IN_ENDING = 2.5
"""The last validation, its save and the scoring of the result take about as long as this many."""
_COST_OF_A_TEST_PAIR = 3
"""Test text gets a beam search, which takes about this many times as long as a validation."""
_TOLERANCE = 0.01
"""The end is moved only if it would miss the budget by this share."""


class Pacer:
    def __init__(
        self,
        cfg: TrainConfig,
        state: TrainState,
        scheduler: Scheduler,
        group: ProcessGroup,
        task: Task,
        validation_pairs: int,
    ) -> None:
        self._cfg, self._state, self._scheduler, self._group = cfg, state, scheduler, group
        self._task, self._validation_pairs = task, validation_pairs
        self._marks: list[tuple[int, float]] = []
        """The update count and the wall time at each look at the clock since this process began."""
        self._steps_to_mark, self._validation_seconds = _SLOW_FIRST_STEPS, 0.0

    def reopen_end(self) -> None:
        """Open the end again, after the budget has grown. The next steps plan a new one."""
        if self._scheduler.end and self._state.training_seconds < self._cfg.optim.time_budget:
            self._scheduler.plan_end(self._state.num_updates, 0)

    def count_step(self) -> None:
        """With a budget, workers compare their clocks here, a few dozen times in a run."""
        self._steps_to_mark -= 1
        if not self._cfg.optim.time_budget or self._steps_to_mark:
            return
        clocks = self._group.gather([self._state.wall(), self._validation_seconds])
        now, validation = map(max, zip(*clocks, strict=True))
        updates, self._steps_to_mark = self._state.expected_updates, _FIRST_TIMED_STEPS
        if self._marks:
            self._fit_end(updates, now, reserve=self._validations_in_ending * validation)
            left = self._scheduler.end - updates
            self._steps_to_mark = max(_FIRST_TIMED_STEPS, min(left // _REPLANS, updates))
        self._marks.append((updates, now))

    def count_validation(self, seconds: float) -> None:
        """Without a budget, start to cool down once validation has levelled off."""
        self._validation_seconds, options = seconds, self._cfg.optim
        waits = options.has_open_end and not (options.time_budget or self._scheduler.end)
        history = self._state.history
        is_past_start = self._state.num_updates >= _FEWEST_WARMUPS * options.warmup
        can_tell = is_past_start and len(history) >= _FEWEST_VALIDATIONS
        if waits and can_tell and has_levelled_off(history, self._cfg.checkpoint):
            self._scheduler.cool_down_from(self._state.num_updates)
            end = self._scheduler.end
            logger.info(
                f"validation has levelled off, so the run cools down until update {end:,}",
                extra=HEADLINE,
            )

    @cached_property
    def _validations_in_ending(self) -> float:
        """The time from the last update to the end of the command, counted in validations."""
        directory = self._task.data.directory
        directions = directory.directions_with(TEST_SUBSET)
        tests = (directory.subset(TEST_SUBSET, direction) for direction in directions)
        test_share = sum(map(len, tests)) / max(1, self._validation_pairs)
        return _VALIDATIONS_IN_ENDING + _COST_OF_A_TEST_PAIR * test_share

    def _fit_end(self, updates: int, now: float, reserve: float) -> None:
        """Move the end to fit the budget, at the speed of the second half of the time so far."""
        budget, middle = self._cfg.optim.time_budget, (self._marks[0][1] + now) / 2
        since, then = max(mark for mark in self._marks if mark[1] <= middle)
        speed = max(1, updates - since) / (now - then)
        end = updates + max(1, round((budget - reserve - now) * speed))
        planned = self._scheduler.end
        if not planned or abs(end - planned) > _TOLERANCE * budget * speed:
            self._scheduler.plan_end(updates, end)
        if not planned and end <= self._cfg.optim.warmup:
            warn_of_end_in_warmup(end, self._cfg.optim.warmup)


def warn_of_end_in_warmup(end: int, warmup: int) -> None:
    logger.warning(
        f"this run ends after {end:,} updates, within its warm-up of {warmup:,}, "
        "so it never trains at the full learning rate. Shorten the warm-up, train for "
        "longer, or use a smaller effective batch size"
    )
