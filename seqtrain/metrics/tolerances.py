"""How far two curves may differ and still be one computation, and how far they do."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass

from seqtrain.config.metrics import ToleranceOptions
from seqtrain.metrics.points import QUANTITIES, Point

RELATIVE = ("gnorm", "lr")
COUNTS = ("ntokens", "nsentences")
# Means of whole numbers are exact but for the division.
_COUNT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Tolerances:
    loss: float
    """In bits per token."""
    gnorm: float
    """As a share of the larger value; lr too."""
    weights: float
    """For checkpoints, as a share of a tensor's norm."""
    lr: float = 1e-6

    @property
    def layers(self) -> float:
        """For a layer's output or gradient. Tight, as an error is smallest where it starts."""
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
    """Those of the coarsest precision."""
    known = [DEFAULTS.get(precision, DEFAULTS["fp32"]) for precision in precisions]
    return max(known, key=lambda tolerances: tolerances.loss)


def tolerances_for(precisions: Iterable[str], options: ToleranceOptions) -> Tolerances:
    """The defaults, except where a flag was given."""
    flags = {
        "loss": options.loss_tolerance,
        "gnorm": options.gnorm_tolerance,
        "lr": options.lr_tolerance,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    return dataclasses.replace(defaults_for(precisions), **given)


@dataclass(frozen=True)
class Gap:
    """The distance between two runs in one quantity, at one place."""

    quantity: str
    place: str
    update: int
    """The first update of that place."""
    a: float
    b: float
    size: float
    """The distance beyond a log's rounding; infinite where a value is not finite."""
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
    """One gap for each quantity that both points have."""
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
