"""Distinguishes an overflow that a lower loss scale will cure from a run that has diverged."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from seqtrain.config.train import TrainConfig
from seqtrain.errors import RunError
from seqtrain.optim.precision import Precision
from seqtrain.train.metrics import StepMetrics
from seqtrain.train.state import Score

logger = logging.getLogger(__name__)

# After this many consecutive overflows at a loss scale that cannot fall, the run has diverged.
_HOPELESS_STREAK = 100


class DivergenceCheck:
    def __init__(self, cfg: TrainConfig, precision: Precision) -> None:
        self._cfg, self._precision = cfg, precision
        self._scale, self._streak = math.nan, 0
        self._loss, self._updates = 0.0, 0

    def check(self, step: StepMetrics, update: int) -> None:
        """Raise if the step shows divergence. `update` is its number if it did not overflow."""
        same_scale, self._scale = step.loss_scale == self._scale, step.loss_scale
        self._streak = self._streak + 1 if same_scale and not step.is_finite else 0
        self._loss, self._updates = step.sums.loss, update if step.is_finite else update - 1
        if step.is_finite:
            return
        options, scale = self._cfg.optim, step.loss_scale
        is_stuck = scale <= (options.threshold_loss_scale or 0) or options.fp16_scale_tolerance == 1
        if not self._precision.scales_loss:
            detail = ""
        elif scale <= options.min_loss_scale:
            detail = f", and the loss scale is at its floor, {options.min_loss_scale:g}"
        elif is_stuck and self._streak >= _HOPELESS_STREAK:
            detail = f", for {self._streak} steps in a row at the loss scale {scale:g}"
        else:
            where = step.first_nonfinite or "the gradient norm"
            logger.info(
                f"update {update} overflowed in {where} and is skipped; "
                f"the loss scale is now {scale:g}"
            )
            return
        raise self._diverged(update, _describe_overflow(step) + detail)

    def allows_save(self, score: Score, *, wanted: bool, is_final: bool) -> bool:
        """Return whether to save. A model with a non-finite loss is not saved, and is no result.

        Its weights may still be finite, and in fp16 one batch may be to blame, so training
        continues.
        """
        loss = self._loss if score.value is None else score.value
        if math.isfinite(loss):
            return wanted
        problem = f"the {'loss' if score.value is None else 'validation loss'} is {loss}"
        if is_final:
            raise self._diverged(self._updates, problem)
        if wanted and not self._cfg.checkpoint.no_save:
            logger.warning("not saving at update %d, as %s", self._updates, problem)
        return False

    def check_weights(self, values: Mapping[str, Tensor], update: int) -> None:
        """Raise if a weight overflows fp16, which can happen while its fp32 master is finite."""
        if not self._precision.scales_loss:
            return
        for name, value in values.items():
            if not torch.stack(value.aminmax()).half().isfinite().all():
                raise self._diverged(update, f"{name} has left the range of fp16")

    def _diverged(self, update: int, problem: str) -> RunError:
        optim = self._cfg.optim
        lr_flags = "--lr and --muon-lr" if optim.optimizer == "muon" else "--lr"
        remedies = [f"a lower {lr_flags}", "more --warmup-updates"]
        if not optim.clip_norm:
            remedies.append("--clip-norm 1")
        if self._precision.scales_loss:
            remedies.append("--bf16 in place of fp16")
        return RunError(
            f"training diverged at update {update}: {problem}.",
            f"Try {', '.join(remedies[:-1])} or {remedies[-1]}. Saved checkpoints are untouched.",
        )


def _describe_overflow(step: StepMetrics) -> str:
    name, loss = step.first_nonfinite, step.sums.loss
    problem = f"the gradient of {name} is not finite" if name else "the gradient norm overflowed"
    return problem if math.isfinite(loss) else f"the loss is {loss}, {problem}"
