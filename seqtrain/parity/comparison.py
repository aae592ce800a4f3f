"""Finds where the curves of two runs differ, and which of their settings differ."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from seqtrain.config.conditions import flag_of
from seqtrain.config.declarations import names_in
from seqtrain.config.metrics import GateOptions, LogOptions, ToleranceOptions
from seqtrain.errors import RunError, SeqtrainError
from seqtrain.metrics.curves import Curve
from seqtrain.metrics.points import QUANTITIES, Point, merged
from seqtrain.metrics.tolerances import Gap, Tolerances, gaps_between, tolerances_for

_RUN_KEYS = ("data_fingerprint", "backend", "world_size", "precision", "updates made")
_CRASH_STATUSES = (SeqtrainError.exit_status, RunError.exit_status)


@dataclass(frozen=True)
class Difference:
    """A setting or a version that two runs do not share."""

    name: str
    a: Any
    b: Any

    def __str__(self) -> str:
        a, b = (json.dumps(value, ensure_ascii=False) for value in (self.a, self.b))
        return f"{self.name} differs: {a} against {b}"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    a: Curve
    b: Curve
    tolerances: Tolerances
    updates: int
    """The number of updates that were compared."""
    gaps: list[Gap]
    """Each quantity's largest gap and its first gap beyond the tolerance, ordered by update."""
    problems: list[str]
    """Other reasons why the comparison fails, such as missing updates."""
    remarks: list[str]
    differences: list[Difference]

    @property
    def first_failures(self) -> list[Gap]:
        """Return the gaps that exceed their tolerance, at the first update where any does."""
        beyond = [gap for gap in self.gaps if not gap.is_within]
        return [gap for gap in beyond if gap.place == beyond[0].place]

    @property
    def passed(self) -> bool:
        return not self.problems and all(gap.is_within for gap in self.gaps)

    @property
    def summary(self) -> str:
        if self.passed:
            return f"the runs agree over {self.updates} updates"
        return "; ".join([*map(str, self.first_failures), *self.problems])

    def largest(self, quantity: str) -> Gap | None:
        gaps = (gap for gap in self.gaps if gap.quantity == quantity)
        return max(gaps, key=lambda gap: gap.size, default=None)

    def largest_gaps(self) -> list[Gap]:
        quantities = dict.fromkeys([*QUANTITIES, *(gap.quantity for gap in self.gaps)])
        return [gap for quantity in quantities if (gap := self.largest(quantity))]

    def details(self) -> dict[str, Any]:
        """Return the comparison's part of the JSON report."""
        first = self.first_failures
        return {
            "updates": self.updates,
            "first_differing_update": first[0].update if first else None,
            "first_differences": [vars(gap) for gap in first],
            "largest_gaps": {gap.quantity: vars(gap) for gap in self.largest_gaps()},
            "problems": self.problems,
            "differences": [vars(difference) for difference in self.differences],
        }


class _NotableGaps:
    """Keeps each quantity's largest gap and first failure. Add gaps in the order of the updates."""

    def __init__(self) -> None:
        self.largest: dict[str, Gap] = {}
        self._first_failure: dict[str, Gap] = {}

    def add(self, gap: Gap) -> None:
        if gap.size > self.largest.setdefault(gap.quantity, gap).size:
            self.largest[gap.quantity] = gap
        if not gap.is_within:
            self._first_failure.setdefault(gap.quantity, gap)

    def in_order(self) -> list[Gap]:
        quantities = list(dict.fromkeys([*QUANTITIES, *self.largest]))
        gaps = {*self.largest.values(), *self._first_failure.values()}
        return sorted(gaps, key=lambda gap: (gap.update, quantities.index(gap.quantity)))


def compare_curves(
    a: Curve,
    b: Curve,
    options: ToleranceOptions,
    *,
    first: int | None = None,
    last: int | None = None,
) -> Comparison:
    """Compare the updates from `first` to `last`, or by default all that either run made."""
    tolerances = tolerances_for([a.precision, b.precision], options)
    start = first or min((curve.points[0].first for curve in (a, b) if curve.points), default=1)
    end = last or max(a.end, b.end)
    gaps, updates = _NotableGaps(), 0
    for x, y in align(a, b):
        if start <= x.first and x.last <= end:
            updates += x.updates
            for gap in gaps_between(x, y, tolerances):
                gaps.add(gap)
    problems = [problem for curve in (a, b) for problem in _missing_updates(curve, start, end)]
    if not updates:
        problems.append("the runs have no update in common")
    elif "loss" not in gaps.largest:
        problems.append("the runs have no loss in common")
    problems += [
        f"{curve.name} failed with exit status {curve.status}"
        for curve in (a, b)
        if curve.status in _CRASH_STATUSES and last is None
    ]
    for gap in _validation_gaps(a, b, tolerances):
        if start <= gap.update <= end:
            gaps.add(gap)
    remarks = [
        f"{curve.name} used a fused kernel for attention dropout, so its masks are its own."
        for curve in (a, b)
        if curve.run.get("portable_randomness") is False
    ]
    if not problems and (unseen := end - start + 1 - updates):
        remarks.append(f"{unseen} updates lie outside the intervals that both runs logged.")
    return Comparison(
        a=a,
        b=b,
        tolerances=tolerances,
        updates=updates,
        gaps=gaps.in_order(),
        problems=problems,
        remarks=remarks,
        differences=differences_between(a.run, b.run),
    )


def align(a: Curve, b: Curve) -> Iterator[tuple[Point, Point]]:
    """Yield pairs of points that cover the same updates, averaging the finer curve as needed."""
    sentence_avg = any(curve.settings.get("sentence_avg") for curve in (a, b))
    streams = iter(a.points), iter(b.points)
    spans: tuple[list[Point], list[Point]] = [], []  # Each holds consecutive points of a curve.
    while True:
        ours, theirs = spans
        if ours and theirs and ours[0].first != theirs[0].first:
            behind = int(theirs[0].first < ours[0].first)
            del spans[behind][0]
            continue
        if ours and theirs and ours[-1].last == theirs[-1].last:
            yield merged(ours, sentence_avg=sentence_avg), merged(theirs, sentence_avg=sentence_avg)
            spans = [], []
            continue
        behind = int(bool(ours) and (not theirs or theirs[-1].last < ours[-1].last))
        if (point := next(streams[behind], None)) is None:
            return
        if spans[behind] and spans[behind][-1].last + 1 != point.first:
            spans[behind].clear()
        spans[behind].append(point)


def _missing_updates(curve: Curve, start: int, end: int) -> list[str]:
    """Describe the first updates between `start` and `end` that a run has no metrics for."""
    # A log may end some updates after its last line.
    after_last_line = (curve.points[-1].last + 1 if curve.points else 1, curve.end)
    spans = itertools.chain(((p.first, p.last) for p in curve.points), [after_last_line])
    expected = start
    for first, last in spans:
        if first > expected and expected <= end and first <= last:
            return [f"{curve.name} lacks {Point(expected, min(first - 1, end), {})}"]
        expected = max(expected, last + 1)
    return [f"{curve.name} ends at update {curve.end}, not {end}"] if expected <= end else []


def _validation_gaps(a: Curve, b: Curve, tolerances: Tolerances) -> Iterator[Gap]:
    for subset, points in a.validations.items():
        theirs = {point.last: point for point in b.validations.get(subset, [])}
        for point in (point for point in points if point.last in theirs):
            for gap in gaps_between(point, theirs[point.last], tolerances):
                if gap.quantity == "loss":
                    yield dataclasses.replace(gap, quantity=f"loss on {subset}")


def differences_between(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    """Compare two `run` lines of metrics files. An entry that only one of them has is ignored."""
    ours, theirs = _labelled(a), _labelled(b)
    return [
        Difference(name, value, theirs[name])
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]


def _labelled(run: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that may change a curve, under the names that messages use for them."""
    outputs = names_in(LogOptions, GateOptions) | {"save_dir"}
    settings = {k: v for k, v in run.get("settings", {}).items() if k not in outputs}
    return {
        **{name.replace("_", " "): run[name] for name in _RUN_KEYS if run.get(name) is not None},
        **{f"the version of {name}": value for name, value in run.get("versions", {}).items()},
        **{"DATA" if name == "data" else flag_of(name): value for name, value in settings.items()},
    }
