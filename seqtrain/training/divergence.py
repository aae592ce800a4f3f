"""Tells an overflow that the loss scale will cure from a run that has diverged."""

import logging
import math

from seqtrain.config.train import TrainSettings
from seqtrain.errors import RunError
from seqtrain.optim.precision import Precision
from seqtrain.optim.updater import Outcome

logger = logging.getLogger(__name__)

# Overflows in a row at one scale, as under --threshold-loss-scale, after which none will pass.
_HOPELESS_STREAK = 100


class Watchdog:
    def __init__(self, settings: TrainSettings, precision: Precision) -> None:
        self._settings, self._precision = settings, precision
        self._scale, self._streak = math.nan, 0

    def inspect(self, outcome: Outcome, update: int) -> None:
        same_scale, self._scale = outcome.loss_scale == self._scale, outcome.loss_scale
        self._streak = self._streak + 1 if same_scale and not outcome.finite else 0
        if outcome.finite:
            return
        if not self._precision.scales_loss:
            raise self._diverged(outcome, update, "")
        if self._scale <= self._settings.min_loss_scale:
            floor = self._settings.min_loss_scale
            raise self._diverged(
                outcome, update, f", and the loss scale is at its floor, {floor:g}"
            )
        if self._streak >= _HOPELESS_STREAK:
            stuck = f", for {self._streak} steps in a row at the loss scale {self._scale:g}"
            raise self._diverged(outcome, update, stuck)
        logger.info(
            "update %d overflowed in %s and is skipped; the loss scale is now %g",
            *(update, outcome.first_at_fault or "the gradient norm", self._scale),
        )

    def _diverged(self, outcome: Outcome, update: int, detail: str) -> RunError:
        name = outcome.first_at_fault
        fault = f"the gradient of {name} is not finite" if name else "the gradient norm overflowed"
        if not math.isfinite(outcome.loss):
            fault = f"the loss is {outcome.loss}, {fault}"
        remedies = ["a lower --lr", "more --warmup-updates"]
        if not self._settings.clip_norm:
            remedies.append("--clip-norm 1")
        if self._precision.scales_loss:
            remedies.append("--bf16 or fp32 in place of fp16")
        return RunError(
            f"training diverged at update {update}: {fault}{detail}.",
            f"Try {', '.join(remedies[:-1])} or {remedies[-1]}. Saved checkpoints are untouched.",
        )
