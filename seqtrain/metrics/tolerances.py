"""Measures how far two curves differ, and says how much of that rounding can explain."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass

from seqtrain.config.metrics import ToleranceOptions
from seqtrain.metrics.points import QUANTITIES, Point

RELATIVE = ("gnorm", "lr")
COUNTS = ("ntokens", "nsentences")
# Means of whole numbers are exact except for the division's rounding.
_COUNT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Tolerances:
    loss: float
    """This tolerance is in bits per token."""
    gnorm: float
    """This tolerance, like that of lr, is a share of the larger value."""
    weights: float
    """This tolerance compares checkpoints, and is a share of a tensor's norm."""
    lr: float = 1e-6

    @property
    def layers(self) -> float:
        """The tolerance of a layer's output or gradient. It is tight, as an error starts small."""
        return self.gnorm / 10

    def of(self, quantity: str) -> float:
        limits = {"loss": self.loss, "nll_loss": self.loss, "gnorm": self.gnorm, "lr": self.lr}
        return limits.get(quantity, _COUNT_TOLERANCE)


DEFAULTS = {
    "fp32": Tolerances(loss=1e-3, gnorm=1e-2, weights=1e-2),
    "fp16": Tolerances(loss=2e-2, gnorm=0.1, weights=0.1),
    "bf16": Tolerances(loss=5e-2, gnorm=0.25, weights=0.25),
}


def defaults_for(precisions: Iterable[str]) -> Tolerances:
    """Return the default tolerances of the coarsest of these precisions."""
    known = [DEFAULTS.get(precision, DEFAULTS["fp32"]) for precision in precisions]
    return max(known, key=lambda tolerances: tolerances.loss)


def tolerances_for(precisions: Iterable[str], options: ToleranceOptions) -> Tolerances:
    """Return the default tolerances, except where a flag sets one."""
    flags = {
        "loss": options.loss_tolerance,
        "gnorm": options.gnorm_tolerance,
        "lr": options.lr_tolerance,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    return dataclasses.replace(defaults_for(precisions), **given)


@dataclass(frozen=True)
class Gap:
    """The distance between two runs in one quantity, at one point of their curves."""

    quantity: str
    place: str
    update: int
    """The first update of that point."""
    a: float
    b: float
    size: float
    """The distance beyond a log's rounding. It is infinite if either value is not finite."""
    tolerance: float

    @property
    def is_within(self) -> bool:
        return math.isfinite(self.size) and self.size <= self.tolerance

    def __str__(self) -> str:
        values = f"{self.quantity} is {self.a:.7g} against {self.b:.7g} at {self.place}"
        if self.quantity in COUNTS or not math.isfinite(self.size):
            return values
        kind = "relative gap" if self.quantity in RELATIVE else "gap"
        return f"{values} ({kind} {self.size:.2g}, tolerance {self.tolerance:g})"


def gaps_between(a: Point, b: Point, tolerances: Tolerances) -> list[Gap]:
    """Return one gap for each quantity that both points have."""
    gaps = []
    for key in (key for key in QUANTITIES if key in a.values and key in b.values):
        x, y = a.values[key], b.values[key]
        size = math.inf
        if math.isfinite(x) and math.isfinite(y):
            size = max(abs(x - y) - a.rounding.get(key, 0.0) - b.rounding.get(key, 0.0), 0.0)
            if size and key in RELATIVE:
                size /= max(abs(x), abs(y))
        gap = Gap(
            quantity=key,
            place=str(a),
            update=a.first,
            a=x,
            b=y,
            size=size,
            tolerance=tolerances.of(key),
        )
        gaps.append(gap)
    return gaps
