"""Reads a run's curve from a save directory, a metrics file or a fairseq JSON log."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from seqtrain.config.metrics import SCORES
from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.io.text import read_lines, uncached
from seqtrain.metrics import metrics_file
from seqtrain.metrics.entries import BUILT_IN_KEYS, logged_name
from seqtrain.metrics.points import QUANTITIES, PackedPoints, Point
from seqtrain.urls import redact

_PLOTTED = ("wps", "wall", *SCORES)
_REQUIRED = {"train": QUANTITIES, "valid": ("loss",)}
"""The keys that each kind of line in a metrics file must have."""

_LOG_DECIMALS = {"loss": 3, "nll_loss": 3, "gnorm": 3, "wpb": 1, "bsz": 1, "lr": math.inf}
_LOG_KEY_TO_QUANTITY = {"wpb": "ntokens", "bsz": "nsentences"}
_LOG_SETTING = re.compile(r"'(fp16|bf16|sentence_avg|log_interval)': (True|False|\d+)")
"""Matches the settings in fairseq's logged configuration that its metrics depend on."""


@dataclass(kw_only=True)
class Curve:
    """The metrics of one run, by update."""

    name: str
    points: Sequence[Point]
    """The points are in rising order and do not overlap."""
    end: int
    """The run's last update. A log's last point may come before it."""
    validations: dict[str, list[Point]] = field(default_factory=dict)
    """The validations on each subset."""
    extra: dict[str, list[Point]] = field(default_factory=dict)
    """The criterion's further sums at those validations, under their keys in the log."""
    run: dict[str, Any] = field(default_factory=dict)
    """The metrics file's `run` line, or the few of its keys that a log reveals."""
    status: int | None = None
    """The exit status, if the run has ended and recorded it."""

    @property
    def precision(self) -> str:
        return str(self.run.get("precision", "fp32"))

    @property
    def settings(self) -> dict[str, Any]:
        return self.run.get("settings", {})

    @property
    def first_subset(self) -> list[Point]:
        """The validations on the first subset."""
        return next(iter(self.validations.values()), [])

    def validated(self, metric: str) -> list[Point]:
        """Return the first subset's validations that measured this metric."""
        by_subset = self.validations if BUILT_IN_KEYS.fullmatch(metric) else self.extra
        return [point for point in next(iter(by_subset.values()), []) if metric in point.values]

    def add_validation(self, subset: str, point: Point, extra: Mapping[str, Any]) -> None:
        values = {key: x for key, x in point.values.items() if key == "wall"}
        for name, value in extra.items():
            with suppress(TypeError, ValueError, OverflowError):  # No verdict depends on these.
                values[name] = float(value)
        self.validations.setdefault(subset, []).append(point)
        self.extra.setdefault(subset, []).append(Point(point.first, point.last, values))


def read_curve(name: str) -> Curve:
    path = _file_of(name)
    with uncached(path) as source:
        texts, ahead = itertools.tee(read_lines(source, path))
        start = next((text.strip() for text in ahead if text.strip()), "")
        del ahead  # Otherwise `tee` would keep every line for it.
        if not start or (start.startswith("{") and '"kind"' in start):
            return _read_metrics_file(texts, path, redact(name))
        return _read_log(texts, redact(path))


def _file_of(name: str) -> str:
    inside = files.join(name, metrics_file.FILE_NAME)
    if files.is_remote(name):
        return inside if files.exists(inside) else name
    if not os.path.isdir(name):
        return name
    if not os.path.exists(inside):
        problem = f"this folder has no {metrics_file.FILE_NAME}."
        remedy = "Name a save directory, a metrics file or a fairseq JSON log."
        raise InputError(problem, remedy, name)
    return inside


def _read_metrics_file(texts: Iterable[str], path: str, name: str) -> Curve:
    points = PackedPoints()
    curve = Curve(name=name, points=points, end=0)
    wall = 0.0
    for number, line in metrics_file.decode(texts, path):
        if line["kind"] == "run":
            if not all(isinstance(line.get(key, {}), dict) for key in ("settings", "versions")):
                raise InputError("settings and versions must be JSON objects.", "", path, number)
            curve.run, curve.status = line, None
        elif line["kind"] == "result":
            curve.status = line.get("status")
        elif line["kind"] == "train":
            point = _metrics_point(line, path, number)
            if point.last <= curve.end:
                problem = f"update {point.last} follows update {curve.end}."
                raise InputError(problem, "Give each run its own metrics file.", path, number)
            wall = point.values.get("wall", wall)
            points.append(point)
            curve.end = point.last
        elif line["kind"] == "valid":
            point = _metrics_point(line, path, number)
            point.values["wall"] = wall
            sums = line["extra"] if isinstance(line.get("extra"), dict) else {}
            extra = {logged_name(key): mean for key, mean in sums.items()}
            curve.add_validation(str(line.get("subset")), point, extra)
    return curve


def _metrics_point(line: metrics_file.Line, path: str, number: int) -> Point:
    key = "num_updates"
    try:
        update = int(line[key])
        values = {}
        for key in (*QUANTITIES, *_PLOTTED):
            if key in line or key in _REQUIRED[line["kind"]]:
                values[key] = float(line[key])
    except (KeyError, TypeError, ValueError, OverflowError):
        problem = f"expected a number under {key!r}, found {line.get(key)!r}."
        raise InputError(problem, "Repair or delete this line.", path, number) from None
    return Point(update, update, values)


def _read_log(texts: Iterable[str], path: str) -> Curve:
    """Read what fairseq or seqtrain logged under --log-format json."""
    settings: dict[str, Any] = {}
    points = PackedPoints()
    # These index `points` by tag and update. If a resumed job logs an update again, that counts.
    indices: dict[str, dict[int, int]] = {}
    extra: dict[int, dict[str, Any]] = {}
    for number, text in enumerate(texts, start=1):
        for name, value in _LOG_SETTING.findall(text) if "'log_format'" in text else ():
            settings.setdefault(name, json.loads(value.lower()))
        if not (found := _tagged_stats(text)):
            continue
        tag, stats = found
        try:
            point = _log_point(stats)
        except (TypeError, ValueError, OverflowError):
            problem = "a metric in this line is not a number."
            raise InputError(problem, "Repair or delete the line.", path, number) from None
        if tag not in ("train_inner", "train"):
            extra[len(points)] = {k: x for k, x in stats.items() if not BUILT_IN_KEYS.fullmatch(k)}
        indices.setdefault(tag, {})[point.last] = len(points)
        points.append(point)
    inner, epochs = indices.pop("train_inner", {}), indices.pop("train", {})
    if not inner and not epochs:
        raise InputError(
            "this is neither a metrics file nor a log with training metrics in JSON.",
            "Name a save directory or its metrics.jsonl, or train with --log-format json.",
            path,
        )
    precision = next((name for name in ("bf16", "fp16") if settings.pop(name, False)), "fp32")
    interval = settings.pop("log_interval", None)
    run = {"precision": precision, "settings": {"sentence_avg": settings.get("sentence_avg")}}
    curve = Curve(
        name=path,
        points=PackedPoints(_as_intervals(points, inner or epochs, interval if inner else None)),
        end=max([*inner, *epochs]),
        run=run if settings else {},
    )
    for subset, by_update in indices.items():
        for update, index in sorted(by_update.items()):
            point, trained = points[index], epochs.get(update, inner.get(update))
            if trained is not None and "wall" in points[trained].values:
                point.values["wall"] = points[trained].values["wall"]
            curve.add_validation(subset, point, extra[index])
    return curve


def _tagged_stats(text: str) -> tuple[str, dict[str, Any]] | None:
    """Return a log line's tag and metrics. The keys give the tag, so any prefix will do."""
    start = text.find('{"epoch"')
    if start < 0:
        return None
    try:
        stats = json.JSONDecoder().raw_decode(text, start)[0]
    except (ValueError, RecursionError):
        return None  # A kill cut the line short. The count of updates shows what is missing.
    if not (counters := [key for key in stats if key.endswith("num_updates")]):
        return None
    prefix = min(counters, key=len).removesuffix("num_updates")  # Longer keys are a criterion's.
    plain = {key.removeprefix(prefix): value for key, value in stats.items()}
    return prefix.removesuffix("_") or "train_inner", plain


def _log_point(stats: dict[str, Any]) -> Point:
    update = int(float(stats["num_updates"]))
    values, rounding = {}, {}
    for key in (*_LOG_DECIMALS, *_PLOTTED):
        if key in stats:
            name = _LOG_KEY_TO_QUANTITY.get(key, key)
            values[name] = float(stats[key])
            if key in _LOG_DECIMALS:
                rounding[name] = _rounding(values[name], _LOG_DECIMALS[key])
    return Point(update, update, values, rounding)


def _rounding(value: float, decimals: float) -> float:
    """Return the largest error of a value that fairseq rounded and then printed with six digits."""
    digits = math.floor(math.log10(abs(value))) + 1 if value and math.isfinite(value) else -math.inf
    printing = 10.0 ** (digits - 6) if digits + decimals > 6 else 0.0
    return (10.0**-decimals + printing) / 2


def _as_intervals(
    points: Sequence[Point], indices: dict[int, int], interval: int | None
) -> Iterator[Point]:
    """Give each point its span of updates, as a log line holds the means since the line before."""
    ends = sorted(indices)
    if interval is None and len(ends) > 1 and ends[0] >= 2 * (ends[1] - ends[0]):
        interval = ends[1] - ends[0]  # This job started from a checkpoint.
    starts = [max(ends[0] - interval, 0) if interval else 0, *ends]
    for start, end in zip(starts, ends, strict=False):
        point = points[indices[end]]
        yield Point(start + 1, end, point.values, point.rounding)
