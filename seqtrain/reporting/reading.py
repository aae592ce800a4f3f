"""Reads a curve from a save directory, a record or a fairseq JSON log."""

import io
import os
from collections.abc import Sequence

from seqtrain.errors import InputError
from seqtrain.reporting import record
from seqtrain.reporting.curves import QUANTITIES, Curve, Point
from seqtrain.reporting.fairseq_log import read_fairseq_log
from seqtrain.storage import files
from seqtrain.text.lines import read_lines

REQUIRED_KEYS = {"train": QUANTITIES, "valid": ("loss",)}
OTHER_KEYS = ("wps", "wall", "bleu")


def read_curve(name: str) -> Curve:
    path = _file_of(name)
    source = io.BytesIO(files.read_bytes(path)) if files.is_remote(path) else path
    texts = list(read_lines(source, path))
    start = next((text.strip() for text in texts if text.strip()), "")
    if not start or (start.startswith("{") and '"kind"' in start):
        return _read_record(texts, path, name)
    return read_fairseq_log(texts, path)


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
            point = _point(line, path, number)
            if point.last <= curve.end:
                problem = f"update {point.last} follows update {curve.end}."
                raise InputError(problem, "Keep each run in a record of its own.", path, number)
            wall = point.values.get("wall", wall)
            curve.points.append(point)
            curve.end = point.last
        elif line["kind"] == "valid":
            point = _point(line, path, number)
            point.values["wall"] = wall
            curve.validations.setdefault(str(line.get("subset")), []).append(point)
    return curve


def _point(line: record.Line, path: str, number: int) -> Point:
    key = "num_updates"
    try:
        update = int(line[key])
        values = {}
        for key in (*QUANTITIES, *OTHER_KEYS):
            if key in line or key in REQUIRED_KEYS[line["kind"]]:
                values[key] = float(line[key])
    except (KeyError, TypeError, ValueError, OverflowError):
        problem = f"expected a number under {key!r}, found {line.get(key)!r}."
        raise InputError(problem, "Repair or delete this line.", path, number) from None
    return Point(update, update, values)
