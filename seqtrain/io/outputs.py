"""What a command writes where the user says, and its scratch folders.

Each has one writer at a time and appears whole or not at all. What a killed command left is
removed by the next one that writes in the same folder.
"""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from seqtrain.io import files
from seqtrain.io.lock import lock_output
from seqtrain.io.text import COMPRESSION_SUFFIXES

_ADDITION = "new-files"


@contextmanager
def exclusive(
    url: files.Location, *, wait: bool = False, shown: str | None = None
) -> Iterator[str]:
    """Be the only writer of a file or folder. Yields where to write: for a link, its target.

    A pipe or a device needs no lock. Nor does a bucket, where an upload leaves no partial file.
    """
    name = os.fspath(url)
    if files.is_remote(url) or files.is_stream(files.local_path(url)):
        yield name
        return
    target = Path(os.path.realpath(files.local_path(url)))
    with ExitStack() as stack:
        with files.writing(shown or name):
            if target.is_file() and not os.access(target, os.W_OK):
                raise PermissionError(errno.EACCES, "it is read-only")
            for parent in reversed(target.parents):
                if not parent.exists():
                    stack.callback(_remove_if_empty, parent)
        stack.callback(lock_output(str(target), wait=wait, shown=shown or name).release)
        yield str(target) if os.path.islink(files.local_path(url)) else name


@contextmanager
def open_output(url: files.Location) -> Iterator[BinaryIO]:
    """A file for text. It is compressed if its name says so."""
    suffix = os.path.splitext(url)[1]
    with exclusive(url) as target, files.write_atomically(target) as file:
        if suffix not in COMPRESSION_SUFFIXES:
            yield file
            return
        from xopen import xopen

        options: dict[str, Any] = {"threads": 0, "format": suffix[1:]}
        with xopen(file, "wb", **options) as compressor:
            yield compressor


def write_output(url: files.Location, content: bytes) -> None:
    with open_output(url) as file:
        file.write(content)


@contextmanager
def replace_directory(
    url: files.Location, is_marker: Callable[[str], bool] = lambda name: False
) -> Iterator[Path]:
    """An empty local folder, whose files replace all at `url` when the block ends without error.

    Call it within `exclusive`. In a bucket, the files that make the folder usable, for whose names
    `is_marker` is true, go first and arrive last.
    """
    if files.is_remote(url):
        with temporary_directory() as spool, files.writing(url):
            yield spool
            for name in sorted(files.list_names(url), key=is_marker, reverse=True):
                files.remove(files.join(url, name))
            for name in sorted(os.listdir(spool), key=is_marker):
                files.copy(spool / name, files.join(url, name))
        return
    target = Path(os.path.realpath(files.local_path(url)))
    with files.writing(url), _partial_folder(target) as new, _partial_folder(target) as old:
        yield new
        _sync_files(new)
        if target.exists():
            target.rename(old / target.name)
        new.rename(target)


@contextmanager
def add_to_directory(path: Path, is_marker: Callable[[str], bool]) -> Iterator[Path]:
    """An empty folder, whose files move into `path` when the block ends without error.

    Those for whose names `is_marker` is true arrive last. The lock and the folder lie in `path`,
    which may be a mount point.
    """
    addition = path / _ADDITION
    with (
        exclusive(addition, shown=str(path)),
        files.writing(path),
        _partial_folder(addition) as new,
    ):
        yield new
        _sync_files(new)
        for name in sorted(os.listdir(new), key=is_marker):
            os.replace(new / name, path / name)


@contextmanager
def temporary_directory() -> Iterator[Path]:
    """A private folder in $TMPDIR."""
    home = tempfile.gettempdir()
    path = Path(home, f"seqtrain-{secrets.token_hex(4)}")
    with exclusive(path, shown=home), _partial_folder(path, mode=0o700) as folder:
        yield folder


@contextmanager
def _partial_folder(target: Path, mode: int = 0o777) -> Iterator[Path]:
    folder = target.with_name(files.partial_name(target.name))
    folder.mkdir(mode)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _sync_files(folder: Path) -> None:
    """A network file system may report a full disk only now."""
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
