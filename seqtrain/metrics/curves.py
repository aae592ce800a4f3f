"""A run's curve, read from a save directory, a record or a fairseq JSON log."""

import io
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.io.text import read_lines
from seqtrain.metrics import record

QUANTITIES = ("loss", "nll_loss", "gnorm", "lr", "ntokens", "nsentences")
"""What two curves are compared in."""

_PLOTTED = ("wps", "wall", "bleu")
_REQUIRED = {"train": QUANTITIES, "valid": ("loss",)}
"""By the kind of a record's line."""

_LOG_DECIMALS = {"loss": 3, "nll_loss": 3, "gnorm": 3, "wpb": 1, "bsz": 1, "lr": math.inf}
_LOG_TO_RECORD = {"wpb": "ntokens", "bsz": "nsentences"}
_LOG_SETTING = re.compile(r"'(fp16|bf16|sentence_avg|log_interval)': (True|False|\d+)")
"""In fairseq's dump of its configuration, the settings that reading its metrics depends on."""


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
    """The metrics of one run, by update."""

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


def merged(points: Sequence[Point], *, sentence_avg: bool) -> Point:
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


def read_curve(name: str) -> Curve:
    path = _file_of(name)
    source = io.BytesIO(files.read_bytes(path)) if files.is_remote(path) else path
    texts = list(read_lines(source, path))
    start = next((text.strip() for text in texts if text.strip()), "")
    if not start or (start.startswith("{") and '"kind"' in start):
        return _read_record(texts, path, name)
    return _read_log(texts, path)


def _file_of(name: str) -> str:
    inside = files.join(name, record.FILE_NAME)
    if files.is_remote(name):
        return inside if files.exists(inside) else name
    if not os.path.isdir(name):
        return name
    if not os.path.exists(inside):
        problem = f"this folder has no {record.FILE_NAME}."
        raise InputError(problem, "Name a save directory, a record or a fairseq JSON log.", name)
    return inside


# A record.


def _read_record(texts: Sequence[str], path: str, name: str) -> Curve:
    curve = Curve(name=name, points=[], end=0)
    wall = 0.0
    for number, line in record.decode(texts, path):
        if line["kind"] == "run":
            if not all(isinstance(line.get(key, {}), dict) for key in ("settings", "versions")):
                raise InputError("settings and versions must be JSON objects.", "", path, number)
            curve.run, curve.status = line, None
        elif line["kind"] == "result":
            curve.status = line.get("status")
        elif line["kind"] == "train":
            point = _record_point(line, path, number)
            if point.last <= curve.end:
                problem = f"update {point.last} follows update {curve.end}."
                raise InputError(problem, "Keep each run in a record of its own.", path, number)
            wall = point.values.get("wall", wall)
            curve.points.append(point)
            curve.end = point.last
        elif line["kind"] == "valid":
            point = _record_point(line, path, number)
            point.values["wall"] = wall
            curve.validations.setdefault(str(line.get("subset")), []).append(point)
    return curve


def _record_point(line: record.Line, path: str, number: int) -> Point:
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


# A log under --log-format json, fairseq's or ours.


def _read_log(texts: Sequence[str], path: str) -> Curve:
    settings = _log_settings(texts)
    by_tag: dict[str, dict[int, Point]] = {}
    for number, tag, stats in _metric_lines(texts):
        try:
            point = _log_point(stats)
        except (TypeError, ValueError, OverflowError):
            problem = "a metric in this line is not a number."
            raise InputError(problem, "Repair or delete the line.", path, number) from None
        # A resumed job logs some updates again; the last time counts.
        by_tag.setdefault(tag, {})[point.last] = point
    inner, epochs = by_tag.pop("train_inner", {}), by_tag.pop("train", {})
    if not inner and not epochs:
        raise InputError(
            "this is neither a record nor a log with training metrics in JSON.",
            "Name a save directory or its metrics.jsonl, or train with --log-format json.",
            path,
        )
    precision = next((name for name in ("bf16", "fp16") if settings.pop(name, False)), "fp32")
    interval = settings.pop("log_interval", None)
    walls = {update: p.values.get("wall") for update, p in (inner | epochs).items()}
    for point in (point for points in by_tag.values() for point in points.values()):
        if (wall := walls.get(point.last)) is not None:
            point.values["wall"] = wall
    run = {"precision": precision, "settings": {"sentence_avg": settings.get("sentence_avg")}}
    return Curve(
        name=path,
        points=_as_intervals(inner, interval) if inner else _as_intervals(epochs, None),
        end=max([*inner, *epochs]),
        validations={tag: [points[n] for n in sorted(points)] for tag, points in by_tag.items()},
        run=run if settings else {},
    )


def _log_settings(texts: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for text in texts:
        for name, value in _LOG_SETTING.findall(text) if "'log_format'" in text else ():
            found.setdefault(name, json.loads(value.lower()))
    return found


def _metric_lines(texts: Sequence[str]) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Line number, tag and statistics. The keys give the tag, so any prefix may precede them."""
    for number, text in enumerate(texts, start=1):
        start = text.find('{"epoch"')
        if start < 0:
            continue
        try:
            stats = json.JSONDecoder().raw_decode(text, start)[0]
        except (ValueError, RecursionError):
            continue  # cut short by a kill; the count of updates shows what is missing
        if counters := [key for key in stats if key.endswith("num_updates")]:
            # A longer one is a criterion's sum.
            prefix = min(counters, key=len).removesuffix("num_updates")
            plain = {key.removeprefix(prefix): value for key, value in stats.items()}
            yield number, prefix.removesuffix("_") or "train_inner", plain


def _log_point(stats: dict[str, Any]) -> Point:
    update = int(float(stats["num_updates"]))
    values, rounding = {}, {}
    for key in (*_LOG_DECIMALS, *_PLOTTED):
        if key in stats:
            name = _LOG_TO_RECORD.get(key, key)
            values[name] = float(stats[key])
            if key in _LOG_DECIMALS:
                rounding[name] = _rounding(values[name], _LOG_DECIMALS[key])
    return Point(update, update, values, rounding)


def _rounding(value: float, decimals: float) -> float:
    """fairseq rounds to some decimals, and then prints six significant digits."""
    digits = math.floor(math.log10(abs(value))) + 1 if value and math.isfinite(value) else -math.inf
    printing = 10.0 ** (digits - 6) if digits + decimals > 6 else 0.0
    return (10.0**-decimals + printing) / 2


def _as_intervals(points: dict[int, Point], interval: int | None) -> list[Point]:
    """Each line holds the means since the line before it."""
    ends = sorted(points)
    if interval is None and len(ends) > 1 and ends[0] >= 2 * (ends[1] - ends[0]):
        interval = ends[1] - ends[0]  # the log of a job that started from a checkpoint
    starts = [max(ends[0] - interval, 0) if interval else 0, *ends]
    return [
        Point(start + 1, end, points[end].values, points[end].rounding)
        for start, end in zip(starts, ends, strict=False)
    ]
