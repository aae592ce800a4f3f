"""Reads the log that fairseq, or seqtrain, prints under --log-format json."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from seqtrain.errors import InputError
from seqtrain.reporting.curves import Curve, Point

OUR_NAMES = {"wpb": "ntokens", "bsz": "nsentences"}
DECIMALS = {"loss": 3, "nll_loss": 3, "gnorm": 3, "wpb": 1, "bsz": 1, "lr": math.inf}
KEYS = (*DECIMALS, "wps", "wall", "bleu")
# From the dump of fairseq's configuration, those that reading its figures depends on.
SETTING = re.compile(r"'(fp16|bf16|sentence_avg|log_interval)': (True|False|\d+)")


def read_fairseq_log(texts: Sequence[str], path: str) -> Curve:
    settings = _settings(texts)
    by_tag: dict[str, dict[int, Point]] = {}
    for number, tag, stats in _figure_lines(texts):
        try:
            point = _point(stats)
        except (TypeError, ValueError, OverflowError):
            problem = "a figure in this line is not a number."
            raise InputError(problem, "Repair or delete the line.", path, number) from None
        # A resumed job logs some updates again; the last time counts.
        by_tag.setdefault(tag, {})[point.last] = point
    inner, epochs = by_tag.pop("train_inner", {}), by_tag.pop("train", {})
    if not inner and not epochs:
        raise InputError(
            "this is neither a record nor a log with training figures in JSON.",
            "Name a save directory or its metrics.jsonl, or train with --log-format json.",
            path,
        )
    precision = next((name for name in ("bf16", "fp16") if settings.pop(name, False)), "fp32")
    interval = settings.pop("log_interval", None)
    walls = {update: p.values.get("wall") for update, p in (inner | epochs).items()}
    for point in (point for points in by_tag.values() for point in points.values()):
        if (wall := walls.get(point.last)) is not None:
            point.values["wall"] = wall
    return Curve(
        name=path,
        points=_as_intervals(inner, interval) if inner else _as_intervals(epochs, None),
        end=max([*inner, *epochs]),
        validations={tag: [points[n] for n in sorted(points)] for tag, points in by_tag.items()},
        run={"precision": precision, "settings": {"sentence_avg": settings.get("sentence_avg")}}
        if settings
        else {},
    )


def _settings(texts: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for text in texts:
        for name, word in SETTING.findall(text) if "'log_format'" in text else ():
            found.setdefault(name, json.loads(word.lower()))
    return found


def _figure_lines(texts: Sequence[str]) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Line number, tag and statistics. The keys give the tag, so any prefix may precede them."""
    for number, text in enumerate(texts, start=1):
        start = text.find('{"epoch"')
        if start < 0:
            continue
        try:
            stats = json.JSONDecoder().raw_decode(text, start)[0]
        except (ValueError, RecursionError):
            continue  # cut short by a kill; the count of updates shows what is missing
        if counter := next((key for key in stats if key.endswith("num_updates")), None):
            prefix = counter.removesuffix("num_updates")
            plain = {key.removeprefix(prefix): value for key, value in stats.items()}
            yield number, prefix.removesuffix("_") or "train_inner", plain


def _point(stats: dict[str, Any]) -> Point:
    update = int(float(stats["num_updates"]))
    values = {key: float(stats[key]) for key in KEYS if key in stats}
    rounding = {key: _rounding(values[key], DECIMALS[key]) for key in values if key in DECIMALS}
    ours = ({OUR_NAMES.get(key, key): x for key, x in part.items()} for part in (values, rounding))
    return Point(update, update, *ours)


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
