"""The points of a curve. Each holds the metrics of one update or of several."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import overload

QUANTITIES = ("loss", "nll_loss", "gnorm", "lr", "ntokens", "nsentences")
"""Two curves are compared in these quantities."""


@dataclass(frozen=True)
class Point:
    """Covers updates `first` to `last`. Counts are means per update, and lr is the last one's."""

    first: int
    last: int
    values: dict[str, float]
    rounding: dict[str, float] = field(default_factory=dict)
    """The largest error that a log's rounding may have added to each value."""

    @property
    def updates(self) -> int:
        return self.last - self.first + 1

    def __str__(self) -> str:
        return f"update {self.last}" if self.updates == 1 else f"updates {self.first}-{self.last}"


_Keys = tuple[tuple[str, ...], tuple[str, ...]]
"""The keys of a point's `values`, and the keys of its `rounding`."""


class PackedPoints(Sequence[Point]):
    """Stores points in arrays, which take an eighth of the memory that their objects would."""

    def __init__(self, points: Iterable[Point] = ()) -> None:
        self._numbers = array("d")  # Each point adds its first, last, values and rounding.
        self._starts = array("q")
        self._keys: list[_Keys] = []
        self._distinct_keys: dict[_Keys, _Keys] = {}
        for point in points:
            self.append(point)

    def append(self, point: Point) -> None:
        keys = tuple(point.values), tuple(point.rounding)
        self._keys.append(self._distinct_keys.setdefault(keys, keys))
        self._starts.append(len(self._numbers))
        self._numbers.extend(
            [point.first, point.last, *point.values.values(), *point.rounding.values()]
        )

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> Point: ...
    @overload
    def __getitem__(self, index: slice) -> list[Point]: ...
    def __getitem__(self, index: int | slice) -> Point | list[Point]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        start, (keys, rounded) = self._starts[index], self._keys[index]
        first, last, *numbers = self._numbers[start : start + 2 + len(keys) + len(rounded)]
        values = dict(zip(keys, numbers, strict=False))
        rounding = dict(zip(rounded, numbers[len(keys) :], strict=True)) if rounded else {}
        return Point(int(first), int(last), values, rounding)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def merged(points: Sequence[Point], *, sentence_avg: bool) -> Point:
    """Average neighbouring points into one, as fairseq averages over --log-interval."""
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
