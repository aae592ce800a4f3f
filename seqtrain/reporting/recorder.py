"""Writes the record, to a local file or a URL."""

import itertools
import logging
import os
import posixpath
from concurrent.futures import Future, ThreadPoolExecutor

from seqtrain.errors import InputError, RunError
from seqtrain.reporting import record
from seqtrain.reporting.entries import Entry, SaveEntry
from seqtrain.storage import files

logger = logging.getLogger(__name__)


class Recorder:
    """Appends to a record that `start_afresh` or `rewind` has made ready."""

    def __init__(self, path: str) -> None:
        self._file = _RemoteFile(path) if files.is_remote(path) else _LocalFile(path)
        self._pending: list[bytes] = []

    def report(self, entry: Entry) -> None:
        if line := record.line_of(entry):
            self._pending.append(record.encode(line))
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
        measures = line["kind"] in ("train", "epoch", "valid") and isinstance(update, int)
        is_undone = measures and num_updates is not None and line["num_updates"] > num_updates
        (undone if is_undone else kept).append(record.encode(line))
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


def _lines(content: bytes, path: str) -> list[record.Line]:
    texts = content.decode("utf-8-sig", errors="replace").split("\n")
    return [line for _, line in record.decode(texts, path)]


def _sibling(path: str, mark: int | str) -> str:
    stem, extension = posixpath.splitext(path)
    return f"{stem}.{mark}{extension}"


class _LocalFile:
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
