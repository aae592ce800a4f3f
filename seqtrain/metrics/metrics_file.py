"""The metrics file, which holds one strict JSON object on each line, on a disk or at a URL."""

import dataclasses
import itertools
import json
import logging
import math
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from seqtrain.errors import USER_ERRORS, InputError, RunError, cause_of
from seqtrain.io import files
from seqtrain.io.appending import open_for_appending
from seqtrain.io.lock import lock_directory, lock_output
from seqtrain.io.nested import parse_json
from seqtrain.io.text import COMPRESSION_SUFFIXES
from seqtrain.metrics.entries import (
    Entry,
    EpochEntry,
    Reporter,
    ResultEntry,
    RunEntry,
    SaveEntry,
    TrainMetrics,
    UpdateEntry,
    ValidEntry,
)
from seqtrain.urls import redact, redact_bytes

logger = logging.getLogger(__name__)

_FORMAT = 1
FILE_NAME = "metrics.jsonl"
_FLAG = "--metrics-file"
_KINDS = ("run", "train", "epoch", "valid", "result")
_DROPPED, _KEPT, _UNDONE = range(3)

Line = dict[str, Any]


def line_of(entry: Entry) -> Line | None:
    """Return the line that the metrics file holds for an entry, or None if it holds none."""
    if isinstance(entry, RunEntry):
        kind, fields = "run", dataclasses.asdict(entry)
    elif isinstance(entry, UpdateEntry):
        kind, fields = "train", _train_fields(entry.metrics)
        del fields["updates"]
    elif isinstance(entry, EpochEntry):
        kind, fields = "epoch", _train_fields(entry.metrics) | {"complete": entry.complete}
    elif isinstance(entry, ValidEntry):
        kind, fields = "valid", dataclasses.asdict(entry)
        fields["best"] = entry.best or None
        fields.update(fields.pop("scores"))
    elif isinstance(entry, ResultEntry):
        kind, fields = "result", dataclasses.asdict(entry)
        fields["gates"] = fields.pop("verdicts")
        fields["scores"] = [scores.as_stored() for scores in entry.scores] or None
    else:
        return None
    present = {key: value for key, value in fields.items() if value is not None}
    return {
        "kind": kind,
        **(redact(present) if kind in ("run", "result") else present),
        "format": _FORMAT,
    }


def _train_fields(metrics: TrainMetrics) -> Line:
    return {**vars(metrics), "wps": metrics.wps}


def strict(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by strings that float() and Number() read.

    null would not do: jq sorts it below every number, so a NaN would pass a script's threshold.
    """
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def _encode(line: Line) -> bytes:
    return json.dumps(strict(line), allow_nan=False).encode() + b"\n"


def decode(texts: Iterable[str], path: str) -> Iterator[tuple[int, Line]]:
    """Yield each line's number and content. Only the last line may be cut short, as by a kill."""
    cut_at = None  # This is the number of a line that was cut short.
    for number, text in enumerate(texts, start=1):
        if not text.strip(" \t\r\n\0"):
            continue
        if cut_at is not None:
            raise _malformed_line_error(path, cut_at)
        try:
            line = parse_json(redact(text))  # An earlier release stored credentials.
        except ValueError:
            if not text.startswith('{"kind": '[: len(text.rstrip("\0"))]):
                raise _malformed_line_error(path, number) from None
            cut_at = number
            continue
        if not isinstance(line, dict) or not isinstance(line.get("kind"), str):
            raise _malformed_line_error(path, number)
        if line.get("format", _FORMAT) != _FORMAT:
            problem = f"this file has format {line['format']!r}, and seqtrain reads {_FORMAT}."
            raise InputError(problem, "Upgrade seqtrain.", path, number)
        if line["kind"] not in _KINDS:  # Skipping it could drop an update of a golden curve.
            problem = f"the kind {line['kind']!r} is none of {', '.join(_KINDS)}."
            raise InputError(problem, "Name another file, or repair this line.", path, number)
        yield number, line


def _malformed_line_error(path: str, number: int) -> InputError:
    problem = 'expected a line of a metrics file: a JSON object with a "kind".'
    return InputError(problem, "Name another file, or repair or delete this line.", path, number)


class MetricsFileWriter(Reporter):
    """Appends to a metrics file that `start_afresh` or `rewind` has prepared."""

    def __init__(self, path: str) -> None:
        self._file = open_for_appending(path, "the metrics file", _FLAG)
        self._pending: list[bytes] = []

    def report(self, entry: Entry) -> None:
        if line := line_of(entry):
            self._pending.append(_encode(line))
        elif isinstance(entry, SaveEntry):
            self.flush()
            self._file.wait()

    def flush(self) -> None:
        content, self._pending = b"".join(self._pending), []
        if content:
            self._file.write(content)
            self._file.flush()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._file.close()


@contextmanager
def locked(path: str, held_directory: str | None = None) -> Iterator[str]:
    """Lock the metrics file, and yield where to write it. For a symbolic link, that is its target.

    Under its usual name, the file shares the lock of its save directory, which the caller may hold.
    """
    if path.endswith(COMPRESSION_SUFFIXES) and not files.exists(path):  # A stopped run has its own.
        problem = "a metrics file cannot be compressed, because it grows line by line."
        raise InputError(problem, f"Give {_FLAG} a name that ends in .jsonl.", path)
    if files.is_stream(path):
        yield path
        return
    path = os.path.realpath(path) if os.path.islink(path) else path
    directory, name = posixpath.split(path)
    with ExitStack() as stack:
        try:
            if name != FILE_NAME:
                stack.enter_context(lock_output(path))
            elif held_directory is None or not files.same_place(directory, held_directory):
                stack.callback(lock_directory(directory or ".", _FLAG).release)
        except RunError as error:
            if not isinstance(error.__cause__, USER_ERRORS):
                raise
            problem = f"cannot write the metrics file here: {cause_of(error.__cause__)}."
            raise InputError(problem, f"Choose another {_FLAG}.", path) from None
        yield path


class LastStart(NamedTuple):
    run_id: str
    status: int | None
    """The exit status, or None if the job was killed."""


def last_start(path: str) -> LastStart | None:
    """Describe the last job that wrote to this metrics file, if there was one."""
    if not _can_be_read(path):
        return None
    last = None
    with files.open_for_reading(path) as file:
        prefixes = (b'{"kind": "run', b'{"kind": "result')
        for _, line in _decoded((text for text in file if text.startswith(prefixes)), path):
            if line["kind"] == "run":
                last = LastStart(line.get("run_id", ""), status=None)
            elif last is not None:
                last = last._replace(status=line.get("status"))
    return last


def start_afresh(path: str) -> None:
    """Move an earlier run's metrics aside, to metrics.1.jsonl or the next free number."""
    if not _can_be_read(path):
        return
    with files.open_for_reading(path) as file:
        first = next((text for text in file if text.strip()), None)
    if first is None:
        return
    list(_decoded([first], path))  # This refuses to move a file of another kind.
    aside = next(name for n in itertools.count(1) if not files.exists(name := _sibling(path, n)))
    with files.open_for_reading(path) as file, files.write_atomically(aside, [path]) as output:
        output.writelines(map(redact_bytes, file))
    files.write_bytes(path, b"")
    logger.info("the metrics file of an earlier run is now %s", aside)


def rewind(path: str, num_updates: int | None) -> None:
    """Drop a half-written last line, and move the lines after update `num_updates` aside.

    If `num_updates` is None, every whole line stays.
    """
    if not _can_be_read(path):
        return
    with files.open_for_reading(path) as file:
        outcomes = bytearray()  # One byte for each line keeps a long file out of memory.
        for number, line in _decoded(file, path):
            outcomes.extend([_DROPPED] * (number - 1 - len(outcomes)))
            outcomes.append(_UNDONE if _comes_after(line, num_updates) else _KEPT)
        size = file.tell()

        def lines(wanted: int) -> Iterator[bytes]:
            file.seek(0)
            chosen = itertools.compress(file, (outcome == wanted for outcome in outcomes))
            return (redact_bytes(text).removesuffix(b"\n") + b"\n" for text in chosen)

        if undone := outcomes.count(_UNDONE):
            aside = _sibling(path, "undone")
            with files.write_atomically(aside, [path]) as output:
                if files.exists(aside):
                    with files.open_for_reading(aside) as earlier:
                        output.writelines(earlier)
                output.writelines(lines(_UNDONE))
            logger.info("moved %d metrics lines after update %d to %s", undone, num_updates, aside)
        if undone or _DROPPED in outcomes or sum(map(len, lines(_KEPT))) != size:
            with files.write_atomically(path) as output:
                output.writelines(lines(_KEPT))


def _comes_after(line: Line, num_updates: int | None) -> bool:
    update = line.get("num_updates")
    has_metrics = line["kind"] in ("train", "epoch", "valid")
    return (
        has_metrics and isinstance(update, int) and num_updates is not None and update > num_updates
    )


def _can_be_read(path: str) -> bool:
    """A pipe or a device, such as /dev/stdout, is only ever written."""
    if files.is_remote(path):
        return files.exists(path)
    return files.local_path(path).is_file() and not files.is_stream(path)


def _decoded(texts: Iterable[bytes], path: str) -> Iterator[tuple[int, Line]]:
    return decode((text.decode("utf-8-sig", errors="replace") for text in texts), path)


def _sibling(path: str, infix: int | str) -> str:
    stem, extension = posixpath.splitext(path)
    return f"{stem}.{infix}{extension}"
