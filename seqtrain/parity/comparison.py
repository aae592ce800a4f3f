"""Compares two runs: where their curves differ, and which of their settings do."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seqtrain.config.metrics import GateOptions, LogOptions, ToleranceOptions
from seqtrain.config.options import flag_of, names_in
from seqtrain.errors import RunError, SeqtrainError
from seqtrain.metrics.curves import QUANTITIES, Curve, Point, merged
from seqtrain.metrics.tolerances import (
    Gap,
    Tolerances,
    gaps_between,
    tolerances_for,
)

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
    """How many were compared."""
    gaps: list[Gap]
    """In the order of the updates."""
    problems: list[str]
    """Reasons to fail other than a gap."""
    remarks: list[str]
    differences: list[Difference]

    @property
    def first_beyond(self) -> list[Gap]:
        """The gaps beyond their tolerance at the first place that has one."""
        beyond = [gap for gap in self.gaps if not gap.is_within]
        return [gap for gap in beyond if gap.place == beyond[0].place]

    @property
    def passed(self) -> bool:
        return not self.problems and all(gap.is_within for gap in self.gaps)

    @property
    def summary(self) -> str:
        if self.passed:
            return f"the runs agree over {self.updates} updates"
        return "; ".join([*map(str, self.first_beyond), *self.problems])

    def largest(self, quantity: str) -> Gap | None:
        gaps = (gap for gap in self.gaps if gap.quantity == quantity)
        return max(gaps, key=lambda gap: gap.size, default=None)

    def largest_gaps(self) -> list[Gap]:
        quantities = dict.fromkeys([*QUANTITIES, *(gap.quantity for gap in self.gaps)])
        return [gap for quantity in quantities if (gap := self.largest(quantity))]

    def details(self) -> dict[str, Any]:
        """For the JSON report."""
        first = self.first_beyond
        return {
            "updates": self.updates,
            "first_differing_update": first[0].update if first else None,
            "first_differences": [vars(gap) for gap in first],
            "largest_gaps": {gap.quantity: vars(gap) for gap in self.largest_gaps()},
            "problems": self.problems,
            "differences": [vars(difference) for difference in self.differences],
        }


def compare_curves(
    a: Curve,
    b: Curve,
    options: ToleranceOptions,
    *,
    first: int | None = None,
    last: int | None = None,
) -> Comparison:
    """Over the updates from `first` to `last`, or by default all that either run made."""
    tolerances = tolerances_for([a.precision, b.precision], options)
    start = first or min((curve.points[0].first for curve in (a, b) if curve.points), default=1)
    end = last or max(a.end, b.end)
    pairs = [(x, y) for x, y in aligned(a, b) if start <= x.first and x.last <= end]
    gaps = [gap for x, y in pairs for gap in gaps_between(x, y, tolerances)]
    problems = [problem for curve in (a, b) for problem in _missing_updates(curve, start, end)]
    if not pairs:
        problems.append("the runs have no update in common")
    elif not any(gap.quantity == "loss" for gap in gaps):
        problems.append("the runs have no loss in common")
    problems += [
        f"{curve.name} failed with exit status {curve.status}"
        for curve in (a, b)
        if curve.status in _CRASH_STATUSES and last is None
    ]
    gaps += [gap for gap in _validation_gaps(a, b, tolerances) if start <= gap.update <= end]
    updates = sum(x.updates for x, _ in pairs)
    remarks = [
        f"{curve.name} left attention dropout to a fused kernel, whose masks no other run shares."
        for curve in (a, b)
        if curve.run.get("portable_randomness") is False
    ]
    if not problems and (unseen := end - start + 1 - updates):
        remarks.append(f"{unseen} updates lie outside the logs' common intervals: not compared.")
    return Comparison(
        a=a,
        b=b,
        tolerances=tolerances,
        updates=updates,
        gaps=sorted(gaps, key=lambda gap: gap.update),
        problems=problems,
        remarks=remarks,
        differences=differences_between(a.run, b.run),
    )


def aligned(a: Curve, b: Curve) -> Iterator[tuple[Point, Point]]:
    """Pairs of points over the same updates; the finer curve is averaged to the coarser one."""
    sentence_avg = any(curve.settings.get("sentence_avg") for curve in (a, b))
    starts = {point.first for point in a.points} & {point.first for point in b.points}
    ours, theirs = _spans_from(a.points, starts), _spans_from(b.points, starts)
    for start in sorted(starts):
        ends = {point.last for point in ours[start]} & {point.last for point in theirs[start]}
        if ends:
            end = min(ends)
            yield (
                merged([p for p in ours[start] if p.last <= end], sentence_avg=sentence_avg),
                merged([p for p in theirs[start] if p.last <= end], sentence_avg=sentence_avg),
            )


def _spans_from(points: Sequence[Point], starts: set[int]) -> dict[int, list[Point]]:
    """From each of `starts`, the points that follow consecutively, up to the next start."""
    spans: dict[int, list[Point]] = {}
    current: list[Point] = []
    for point in points:
        if point.first in starts:
            current = spans[point.first] = [point]
        elif current and current[-1].last + 1 == point.first:
            current.append(point)
    return spans


def _missing_updates(curve: Curve, start: int, end: int) -> list[str]:
    """The first span between `start` and `end` that a run has no metrics for, as a message."""
    spans = [(point.first, point.last) for point in curve.points]
    spans.append((spans[-1][1] + 1 if spans else 1, curve.end))  # after a log's last line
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
    """Of two `run` lines. What only one of them has, as with a fairseq log, is left out."""
    ours, theirs = _labelled(a), _labelled(b)
    return [
        Difference(name, value, theirs[name])
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]


def _labelled(run: Mapping[str, Any]) -> dict[str, Any]:
    """What may change a curve, under the names that a message gives it."""
    outputs = names_in(LogOptions, GateOptions) | {"save_dir"}
    settings = {k: v for k, v in run.get("settings", {}).items() if k not in outputs}
    return {
        **{name.replace("_", " "): run[name] for name in _RUN_KEYS if run.get(name) is not None},
        **{f"the version of {name}": value for name, value in run.get("versions", {}).items()},
        **{"DATA" if name == "data" else flag_of(name): value for name, value in settings.items()},
    }
