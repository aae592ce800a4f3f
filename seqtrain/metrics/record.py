"""The record: one strict JSON object a line, in a local file or at a URL."""

import dataclasses
import itertools
import json
import logging
import math
import os
import posixpath
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from seqtrain.errors import InputError, RunError
from seqtrain.io import files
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

logger = logging.getLogger(__name__)

_FORMAT = 1
FILE_NAME = "metrics.jsonl"
_KINDS = ("run", "train", "epoch", "valid", "result")

Line = dict[str, Any]

# The format.


def line_of(entry: Entry) -> Line | None:
    """What the record holds for an entry, if anything."""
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
    else:
        return None
    present = {key: value for key, value in fields.items() if value is not None}
    return {"kind": kind, **present, "format": _FORMAT}


def _train_fields(metrics: TrainMetrics) -> Line:
    return {**vars(metrics), "wps": metrics.wps}


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings that float() and Number() read.

    Not null: jq sorts null below every number, so a NaN would pass a script's threshold.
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
    """A record's lines with their numbers. Only the last may be cut short, as by a kill."""
    cut_at = None  # the number of a line that is cut short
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
        if line.get("format", _FORMAT) != _FORMAT:
            problem = f"this record has format {line['format']!r}, and seqtrain reads {_FORMAT}."
            raise InputError(problem, "Upgrade seqtrain.", path, number)
        if line["kind"] not in _KINDS:  # skipping it could drop an update of a golden curve
            problem = f"the kind {line['kind']!r} is none of {', '.join(_KINDS)}."
            raise InputError(problem, "Name another file, or repair this line.", path, number)
        yield number, line


def _not_a_record(path: str, number: int) -> InputError:
    problem = 'expected a line of a record: a JSON object with a "kind".'
    return InputError(problem, "Name another file, or repair or delete this line.", path, number)


# Writing.


class Recorder(Reporter):
    """Appends to a record that `start_afresh` or `rewind` has made ready."""

    def __init__(self, path: str) -> None:
        self._file = _RemoteFile(path) if files.is_remote(path) else _LocalFile(path)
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
            self._file.append(content)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._file.close()


class _LocalFile:
    """Unbuffered, and synced after each append."""

    def __init__(self, path: str) -> None:
        self._path = files.local_path(path)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab", buffering=0)
        except OSError as error:
            problem = f"cannot write the record here: {error.strerror}."
            raise InputError(problem, "Choose another --metrics-file.", path) from None

    def append(self, content: bytes) -> None:
        try:
            while content:
                content = content[self._file.write(content) :]
            if self._path.is_file():
                os.fsync(self._file.fileno())
        except OSError as error:
            problem = f"cannot write the record: {error.strerror}."
            raise RunError(problem, "Make room, and run the command again.", self._path) from None

    def wait(self) -> None:
        """An append is on the disk when it returns."""

    def close(self) -> None:
        self._file.close()


class _RemoteFile:
    """Object stores cannot append, so a thread uploads the whole record, newest state only."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._parts = [_content(url)]
        self._uploader = ThreadPoolExecutor(1, "record")
        self._uploads: list[Future[None]] = []

    def append(self, content: bytes) -> None:
        self._parts.append(content)
        earlier = [upload for upload in self._uploads if not upload.cancel()]
        self._uploads = [upload for upload in earlier if not upload.done()]
        finished = [upload for upload in earlier if upload not in self._uploads]
        self._uploads.append(self._uploader.submit(self._upload))
        for upload in finished:
            upload.result()

    def _upload(self) -> None:
        files.write_bytes(self._url, b"".join(self._parts))

    def wait(self) -> None:
        for upload in self._uploads[-1:]:
            upload.result()

    def close(self) -> None:
        self._uploader.shutdown()
        self.wait()


# Preparing an existing record for a new start.


def start_afresh(path: str) -> None:
    """Move an earlier run's record aside, to metrics.1.jsonl or the next free number."""
    content = _content(path)
    if not content:
        return
    _lines(content.lstrip().partition(b"\n")[0], path)  # refuses to move what is no record
    aside = next(name for n in itertools.count(1) if not files.exists(name := _sibling(path, n)))
    files.write_bytes(aside, content)
    files.write_bytes(path, b"")
    logger.info("the record of an earlier run is now %s", aside)


def rewind(path: str, num_updates: int | None) -> None:
    """Drop a half-written last line, and set aside what will be trained again.

    With None, every whole line stays.
    """
    content = _content(path)
    kept: list[bytes] = []
    undone: list[bytes] = []
    for line in _lines(content, path):
        update = line.get("num_updates")
        has_metrics = line["kind"] in ("train", "epoch", "valid") and isinstance(update, int)
        is_undone = has_metrics and num_updates is not None and line["num_updates"] > num_updates
        (undone if is_undone else kept).append(_encode(line))
    if undone:
        aside = _sibling(path, "undone")
        files.write_bytes(aside, _content(aside) + b"".join(undone))
        logger.info("moved %d record lines after update %d to %s", len(undone), num_updates, aside)
    if b"".join(kept) != content:
        files.write_bytes(path, b"".join(kept))


def _content(path: str) -> bytes:
    if files.is_remote(path):
        present = files.exists(path)
    else:  # a pipe or a device, such as /dev/stdout, is only ever written
        present = files.local_path(path).is_file() and not path.startswith(("/dev/std", "/dev/fd/"))
    return files.read_bytes(path) if present else b""


def _lines(content: bytes, path: str) -> list[Line]:
    texts = content.decode("utf-8-sig", errors="replace").split("\n")
    return [line for _, line in decode(texts, path)]


def _sibling(path: str, mark: int | str) -> str:
    stem, extension = posixpath.splitext(path)
    return f"{stem}.{mark}{extension}"
