"""Appends to the metrics file and to TensorBoard's event files, on a disk or in a bucket."""

import math
import os
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor

from seqtrain.errors import InputError, RunError
from seqtrain.io import files, remote

UPLOAD_SECONDS = 5.0
"""Background uploads are at least this far apart. GCS allows one write a second to a name."""
_UPLOAD_GROWTH = 1.1
_CHUNK_BYTES = 1 << 24


class _LocalFile:
    """Readers see each write at once."""

    def __init__(self, url: str, description: str, flag: str) -> None:
        self._path, self._description = files.local_path(url), description
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab", buffering=0)
        except OSError as error:
            problem = f"cannot write {description} here: {error.strerror}."
            raise InputError(problem, f"Choose another {flag}.", url) from None

    def write(self, content: bytes) -> None:
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise self._failure(error) from None

    def flush(self) -> None:
        try:
            if self._path.is_file():
                os.fsync(self._file.fileno())
        except OSError as error:
            raise self._failure(error) from None

    def wait(self) -> None:
        pass

    def close(self) -> None:
        self._file.close()

    def _failure(self, error: OSError) -> RunError:
        problem = f"cannot write {self._description}: {error.strerror}."
        return RunError(problem, "Make room, and run the command again.", self._path)


class _UploadedFile:
    """A bucket cannot append, so a local copy grows, and a thread uploads the whole copy.

    An upload starts when the copy has grown by a tenth, so these uploads add up to at most 11 times
    the file's final size.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        if files.exists(url):
            with files.reading(url):
                remote.download(url, self._copy)
        self._size = self._uploaded_size = self._copy.seek(0, os.SEEK_END)
        self._uploaded_at = -math.inf
        self._uploader = ThreadPoolExecutor(1, "upload")
        self._upload: Future[None] | None = None

    def write(self, content: bytes) -> None:
        with files.writing(self._url):
            self._copy.write(content)
            self._copy.flush()
        self._size += len(content)
        if self._upload is not None and not self._upload.done():
            return
        self._finish_upload()
        has_grown = self._size >= self._uploaded_size * _UPLOAD_GROWTH
        if has_grown and time.monotonic() - self._uploaded_at >= UPLOAD_SECONDS:
            self._start_upload()

    def flush(self) -> None:
        pass

    def wait(self) -> None:
        """Return when the bucket has everything that was written."""
        self._finish_upload()
        if self._size > self._uploaded_size:
            self._start_upload()
            self._finish_upload()

    def close(self) -> None:
        with self._copy, self._uploader:
            self.wait()

    def _start_upload(self) -> None:
        self._uploaded_size, self._uploaded_at = self._size, time.monotonic()
        self._upload = self._uploader.submit(self._upload_prefix, self._size)

    def _finish_upload(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None:
            upload.result()

    def _upload_prefix(self, size: int) -> None:
        with files.write_atomically(self._url) as file:
            for start in range(0, size, _CHUNK_BYTES):
                file.write(os.pread(self._copy.fileno(), min(_CHUNK_BYTES, size - start), start))


GrowingFile = _LocalFile | _UploadedFile


def open_for_appending(url: str, description: str, flag: str) -> GrowingFile:
    """Error messages use the file's `description` and the `flag` that names it."""
    return _UploadedFile(url) if files.is_remote(url) else _LocalFile(url, description, flag)
