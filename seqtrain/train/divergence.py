"""Tells an overflow that the loss scale will cure from a run that has diverged."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from seqtrain.config.train import TrainSettings
from seqtrain.errors import RunError
from seqtrain.optim.precision import Precision
from seqtrain.optim.updater import Outcome
from seqtrain.train.run import Moment, Run

logger = logging.getLogger(__name__)

# Overflows in a row, at a scale that cannot fall, after which none will pass.
_HOPELESS_STREAK = 100


class Watchdog:
    def __init__(self, settings: TrainSettings, precision: Precision) -> None:
        self._settings, self._precision = settings, precision
        self._scale, self._streak = math.nan, 0
        self._loss, self._updates = 0.0, 0

    def inspect(self, outcome: Outcome, update: int) -> None:
        same_scale, self._scale = outcome.loss_scale == self._scale, outcome.loss_scale
        self._streak = self._streak + 1 if same_scale and not outcome.finite else 0
        self._loss, self._updates = outcome.loss, update if outcome.finite else update - 1
        if outcome.finite:
            return
        floor, threshold = self._settings.min_loss_scale, self._settings.threshold_loss_scale
        is_stuck = self._scale <= (threshold or 0) or self._settings.fp16_scale_tolerance == 1
        if not self._precision.scales_loss:
            detail = ""
        elif self._scale <= floor:
            detail = f", and the loss scale is at its floor, {floor:g}"
        elif is_stuck and self._streak >= _HOPELESS_STREAK:
            detail = f", for {self._streak} steps in a row at the loss scale {self._scale:g}"
        else:
            logger.info(
                "update %d overflowed in %s and is skipped; the loss scale is now %g",
                *(update, outcome.first_at_fault or "the gradient norm", self._scale),
            )
            return
        raise _diverged(self._settings, self._precision, update, _fault_in(outcome) + detail)

    def vet(self, moment: Moment) -> None:
        """The hook that keeps a model whose loss is not finite from replacing a checkpoint.

        Its weights may be finite, and in fp16 one batch may be to blame, so the run goes on.
        """
        loss = self._loss if moment.metric is None else moment.metric
        if math.isfinite(loss):
            return
        fault = f"the {'loss' if moment.metric is None else 'validation loss'} is {loss}"
        if moment.finish:
            raise _diverged(self._settings, self._precision, self._updates, fault)
        if moment.saves and not self._settings.no_save:
            logger.warning("not saving at update %d, as %s", self._updates, fault)
            moment.saves = False


def require_in_range(run: Run, values: Mapping[str, Tensor]) -> None:
    """A master can be finite where the fp16 weight that is rounded from it is not."""
    precision = run.weights.precision
    if not precision.scales_loss:
        return
    for name, value in values.items():
        if not torch.stack(value.aminmax()).half().isfinite().all():
            fault = f"{name} has left the range of fp16"
            raise _diverged(run.settings, precision, run.progress.num_updates, fault)


def _fault_in(outcome: Outcome) -> str:
    name = outcome.first_at_fault
    fault = f"the gradient of {name} is not finite" if name else "the gradient norm overflowed"
    return fault if math.isfinite(outcome.loss) else f"the loss is {outcome.loss}, {fault}"


def _diverged(settings: TrainSettings, precision: Precision, update: int, fault: str) -> RunError:
    rates = "--lr and --muon-lr" if settings.optimizer == "muon" else "--lr"
    remedies = [f"a lower {rates}", "more --warmup-updates"]
    if settings.recipe:  # --lr alone would turn off a recipe that was not named
        remedies[0] = f"--recipe {settings.recipe} with {remedies[0]}"
    if not settings.clip_norm:
        remedies.append("--clip-norm 1")
    if precision.scales_loss:
        remedies.append("--bf16 in place of fp16")
    return RunError(
        f"training diverged at update {update}: {fault}.",
        f"Try {', '.join(remedies[:-1])} or {remedies[-1]}. Saved checkpoints are untouched.",
    )
