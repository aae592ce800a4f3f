"""What each panel of a plot shows, as numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from seqtrain.reporting.comparison import aligned
from seqtrain.reporting.curves import Curve, Point

MAX_POINTS = 1500

Series = list[tuple[float, float]]


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    lines: list[Series]
    """One for each run."""
    dots: list[Series]
    """Likewise, its validations on the first subset."""

    @property
    def is_empty(self) -> bool:
        return not any(self.lines) and not any(self.dots)


def panel_of(metric: str, curves: Sequence[Curve]) -> Panel:
    nothing: list[Series] = [[] for _ in curves]
    if metric == "difference":
        gaps = [_thinned(_loss_gaps(curves[0], curve), max) for curve in curves[1:]]
        return Panel(f"Distance in loss from {curves[0].name}", "update", [[], *gaps], nothing)
    if metric == "bleu":
        scores = [_series(_validations(curve), "bleu") for curve in curves]
        return Panel("Validation BLEU", "update", scores, scores)
    if metric == "bleu-time":
        scores = [_bleu_by_minute(curve) for curve in curves]
        return Panel("Validation BLEU against time", "minutes", scores, scores)
    lines = [_thinned(_series(curve.points, metric), fmean) for curve in curves]
    if metric in ("loss", "nll_loss"):
        dots = [_series(_validations(curve), metric) for curve in curves]
        title = {"loss": "Loss", "nll_loss": "Negative log-likelihood"}[metric]
        key = " (dots: validation)" if any(dots) else ""
        return Panel(f"{title}, bits per token{key}", "update", lines, dots)
    titles = {"lr": "Learning rate", "gnorm": "Gradient norm", "wps": "Target tokens a second"}
    return Panel(titles[metric], "update", lines, nothing)


def _validations(curve: Curve) -> list[Point]:
    return next(iter(curve.validations.values()), [])


def _series(points: Sequence[Point], key: str) -> Series:
    return [(point.last, point.values[key]) for point in points if key in point.values]


def _bleu_by_minute(curve: Curve) -> Series:
    scored = [point.values for point in _validations(curve)]
    return [(v["wall"] / 60, v["bleu"]) for v in scored if "bleu" in v and "wall" in v]


def _loss_gaps(a: Curve, b: Curve) -> Series:
    pairs = [(x.last, x.values.get("loss"), y.values.get("loss")) for x, y in aligned(a, b)]
    return [(update, abs(x - y)) for update, x, y in pairs if x is not None and y is not None]


def _thinned(series: Series, combine: Callable[[list[float]], float]) -> Series:
    """At most MAX_POINTS points. A value that is not finite is never averaged away."""
    size = math.ceil(len(series) / MAX_POINTS) or 1
    thinned = []
    for group in (series[start : start + size] for start in range(0, len(series), size)):
        values = [value for _, value in group]
        is_finite = all(map(math.isfinite, values))
        thinned.append((group[-1][0], combine(values) if is_finite else math.nan))
    return thinned
