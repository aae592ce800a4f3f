"""The record's format: one strict JSON object a line."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from seqtrain.errors import InputError
from seqtrain.reporting.entries import (
    Entry,
    EpochEntry,
    Figures,
    ResultEntry,
    RunEntry,
    UpdateEntry,
    ValidEntry,
)

FORMAT = 1
FILE_NAME = "metrics.jsonl"
KINDS = ("run", "train", "epoch", "valid", "result")

Line = dict[str, Any]


def line_of(entry: Entry) -> Line | None:
    """What the record holds for an entry, if anything."""
    if isinstance(entry, RunEntry):
        kind, fields = "run", dataclasses.asdict(entry)
    elif isinstance(entry, UpdateEntry):
        kind, fields = "train", _figures(entry.figures)
        del fields["updates"]
    elif isinstance(entry, EpochEntry):
        kind, fields = "epoch", _figures(entry.figures) | {"complete": entry.complete}
    elif isinstance(entry, ValidEntry):
        kind, fields = "valid", dataclasses.asdict(entry)
        fields["best"] = entry.best or None
    elif isinstance(entry, ResultEntry):
        kind, fields = "result", dataclasses.asdict(entry)
        fields["gates"] = fields.pop("verdicts")
    else:
        return None
    present = {key: value for key, value in fields.items() if value is not None}
    return {"kind": kind, **present, "format": FORMAT}


def _figures(figures: Figures) -> Line:
    return {**vars(figures), "wps": figures.wps}


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings that float() and Number() read.

    Not null: jq holds that null is below every number, so a NaN would pass a script's threshold.
    """
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def encode(line: Line) -> bytes:
    return json.dumps(strict(line), allow_nan=False).encode() + b"\n"


def decode(texts: Iterable[str], path: str) -> Iterator[tuple[int, Line]]:
    """A record's lines with their numbers. Only the last may be cut short, as by a kill."""
    cut_at = None
    for number, text in enumerate(texts, start=1):
        if not text.strip(" \t\r\n\0"):
            continue
        if cut_at is not None:
            raise _not_a_record(path, cut_at)
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            if not text.startswith('{"kind": '[: len(text.rstrip("\0"))]):
                raise _not_a_record(path, number) from None
            cut_at = number
            continue
        if not isinstance(line, dict) or not isinstance(line.get("kind"), str):
            raise _not_a_record(path, number)
        if line.get("format", FORMAT) != FORMAT:
            problem = f"this record has format {line['format']!r}, and seqtrain reads {FORMAT}."
            raise InputError(problem, "Upgrade seqtrain.", path, number)
        if line["kind"] not in KINDS:  # skipping it would leave a hole in a golden curve
            problem = f"the kind {line['kind']!r} is none of {', '.join(KINDS)}."
            raise InputError(problem, "Name another file, or repair this line.", path, number)
        yield number, line


def _not_a_record(path: str, number: int) -> InputError:
    problem = 'expected a line of a record: a JSON object with a "kind".'
    return InputError(problem, "Name another file, or repair or delete this line.", path, number)
