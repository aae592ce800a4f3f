"""A run's curve, whatever it was read from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

QUANTITIES = ("loss", "nll_loss", "gnorm", "lr", "ntokens", "nsentences")


@dataclass(frozen=True)
class Point:
    """The updates from `first` to `last`. Counts are means per update; lr is the last one's."""

    first: int
    last: int
    values: dict[str, float]
    rounding: dict[str, float] = field(default_factory=dict)
    """How far printing may have moved each value."""

    @property
    def updates(self) -> int:
        return self.last - self.first + 1

    def __str__(self) -> str:
        return f"update {self.last}" if self.updates == 1 else f"updates {self.first}-{self.last}"


@dataclass(kw_only=True)
class Curve:
    name: str
    points: list[Point]
    """In rising order, without overlap."""
    end: int
    """The run's last update. A log's last point may come before it."""
    validations: dict[str, list[Point]] = field(default_factory=dict)
    """By subset."""
    run: dict[str, Any] = field(default_factory=dict)
    """What is known of the keys of the record's `run` line."""
    status: int | None = None

    @property
    def precision(self) -> str:
        return str(self.run.get("precision", "fp32"))

    @property
    def settings(self) -> dict[str, Any]:
        return self.run.get("settings", {})


def merged(points: Sequence[Point], sentence_avg: bool = False) -> Point:
    """Neighbouring points as one, averaged the way fairseq averages over --log-interval."""
    if len(points) == 1:
        return points[0]
    weigh_by = {"loss": "nsentences" if sentence_avg else "ntokens", "nll_loss": "ntokens"}
    values, rounding = {}, {}
    for key in (key for key in QUANTITIES if all(key in point.values for point in points)):
        used = points[-1:] if key == "lr" else points
        weights = [p.updates * (p.values.get(weigh_by.get(key, ""), 1) or 1) for p in used]
        total = sum(w * p.values[key] for w, p in zip(weights, used, strict=True))
        values[key] = total / sum(weights)
        rounding[key] = max(point.rounding.get(key, 0.0) for point in used)
    return Point(points[0].first, points[-1].last, values, rounding)
