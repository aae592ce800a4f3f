"""Writes the files and folders that a user names as a command's output.

An output has one writer at a time, and appears whole or not at all.
"""

import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from seqtrain.io import files, permissions
from seqtrain.io.lock import lock_output
from seqtrain.io.text import COMPRESSION_SUFFIXES


@contextmanager
def exclusive(
    url: files.Location, shown_as: str | None = None, sources: permissions.Sources = ()
) -> Iterator[str]:
    """Lock an output, and yield where to write it. For a symbolic link, that is its target.

    A pipe or a device needs no lock. Nor does a bucket, where an upload leaves no partial file.
    A new output is no more readable than its `sources`.
    """
    name = os.fspath(url)
    if files.is_remote(url) or files.is_stream(url):
        yield name
        return
    target = Path(os.path.realpath(files.local_path(url)))
    with ExitStack() as stack:
        with files.writing(shown_as or name):
            if target.is_file() and not os.access(target, os.W_OK):
                raise PermissionError(errno.EACCES, "it is read-only")
            for parent in reversed(target.parents):
                if not parent.exists():
                    stack.callback(_remove_if_empty, parent)
        stack.enter_context(lock_output(str(target), shown_as=shown_as or name))
        is_new = not target.exists()
        yield str(target) if os.path.islink(files.local_path(url)) else name
        if is_new:
            permissions.restrict(target, sources)


@contextmanager
def open_output(url: files.Location, sources: permissions.Sources = ()) -> Iterator[BinaryIO]:
    """Open an output file, which is compressed if its suffix says so."""
    suffix = os.path.splitext(url)[1]
    with exclusive(url) as target, files.write_atomically(target, sources) as file:
        if suffix not in COMPRESSION_SUFFIXES:
            yield file
            return
        from xopen import xopen

        with xopen(file, "wb", threads=0, format=suffix[1:]) as compressor:
            yield compressor


def write_output(url: files.Location, content: bytes) -> None:
    with open_output(url) as file:
        file.write(content)


@contextmanager
def replace_directory(url: files.Location, is_marker: Callable[[str], bool]) -> Iterator[Path]:
    """Yield an empty local folder, which replaces `url` if the block raises no error.

    Call this within `exclusive`. A marker is a file without which the folder is unusable. A bucket
    cannot rename a folder, so there the old markers are removed first and the new ones arrive last.
    """
    if files.is_remote(url):
        with temporary_directory() as new, files.writing(url):
            yield new
            for name in sorted(files.list_names(url), key=is_marker, reverse=True):
                files.remove(files.join(url, name))
            for name in sorted(os.listdir(new), key=is_marker):
                files.copy(new / name, files.join(url, name))
        return
    with files.writing(url), files.replacing(Path(os.path.realpath(files.local_path(url)))) as new:
        new.mkdir()
        with permissions.private_meanwhile(new):
            yield new


@contextmanager
def add_to_directory(
    path: Path, is_marker: Callable[[str], bool], sources: permissions.Sources = ()
) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `path` if the block raises no error.

    The markers move last. The lock and the folder lie inside `path`, which may be a mount point.
    No file is more readable than the one that it replaces, or than `sources`, which are looked at
    only after the block.
    """
    addition = path / "new-files"
    with exclusive(addition, str(path)), files.writing(path), files.partial_path(addition) as new:
        new.mkdir(mode=0o700)
        yield new
        files.sync(*new.iterdir())
        sources = set(sources)
        for name in sorted(os.listdir(new), key=is_marker):
            permissions.inherit(new / name, path / name)
            permissions.restrict(new / name, sources)
            os.replace(new / name, path / name)


@contextmanager
def temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="seqtrain-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
