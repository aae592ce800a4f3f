"""Reading and writing by path or by fsspec URL.

Reading what is missing or forbidden raises InputError; any other failure raises RunError.
"""

import contextlib
import os
import posixpath
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from seqtrain.errors import InputError, RunError
from seqtrain.io import remote

Location = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
# An upload to one of these shows up whole or not at all.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")


def cache_home() -> Path:
    """Where seqtrain keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "seqtrain")


def is_remote(url: Location) -> bool:
    return remote.protocol_of(os.fspath(url)) != "file"


def local_path(url: Location) -> Path:
    """The path of a location that is not remote."""
    return Path(os.fspath(url).removeprefix("file://"))


def join(base: Location, name: str) -> str:
    return posixpath.join(base, name)


def same_place(first: Location, second: Location) -> bool:
    if is_remote(first) or is_remote(second):
        return os.fspath(first).rstrip("/") == os.fspath(second).rstrip("/")
    return os.path.realpath(local_path(first)) == os.path.realpath(local_path(second))


def exists(url: Location) -> bool:
    with reading(url):
        try:
            if is_remote(url):
                remote.call(os.fspath(url), lambda system, path: system.info(path))
            else:
                local_path(url).lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
    return True


def list_names(directory: Location) -> list[str]:
    """The sorted names in a directory; none if it is missing."""
    with reading(directory):
        try:
            if not is_remote(directory):
                return sorted(os.listdir(local_path(directory)))
            paths = remote.call(os.fspath(directory), lambda s, path: s.ls(path, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
    return sorted(posixpath.basename(path.rstrip("/")) for path in paths)


def read_bytes(url: Location) -> bytes:
    with reading(url):
        if is_remote(url):
            return remote.call(os.fspath(url), lambda system, path: system.cat_file(path))
        return local_path(url).read_bytes()


@contextlib.contextmanager
def open_for_reading(url: Location) -> Iterator[BinaryIO]:
    """A seekable local file. A remote one is fetched first, and gone afterwards."""
    with contextlib.ExitStack() as stack:
        with reading(url):
            if is_remote(url):
                file: Any = stack.enter_context(tempfile.TemporaryFile())
                download(os.fspath(url), file)
            else:
                file = stack.enter_context(local_path(url).open("rb"))
        yield file


def download(url: str, file: BinaryIO) -> None:
    def fetch(system: Any, path: str) -> None:
        file.seek(0)
        file.truncate()
        with system.open(path, "rb") as source:
            shutil.copyfileobj(source, file, 1 << 24)

    remote.call(url, fetch)
    file.seek(0)


@contextlib.contextmanager
def write_atomically(url: Location) -> Iterator[BinaryIO]:
    """A file that appears under its name, whole and synced, when the block ends without error."""
    with writing(url):
        if is_remote(url):
            writer = _uploaded(os.fspath(url))
        elif _is_stream(local_path(url)):
            writer = local_path(url).open("wb")  # type: ignore[assignment]
        else:
            writer = _renamed_into_place(local_path(url))
        with writer as file:
            yield file


def write_bytes(url: Location, content: bytes) -> None:
    with write_atomically(url) as file:
        file.write(content)


def copy(source: Location, target: Location) -> None:
    """Whole or absent, like any write. Never a link, so damage to one file spares the other."""
    origin, url = os.fspath(source), os.fspath(target)
    if remote.protocol_of(origin) == remote.protocol_of(url) in _OBJECT_STORES:
        with writing(url):
            remote.call(url, lambda system, path: system.cp_file(origin, path))
    else:
        with open_for_reading(origin) as reader, write_atomically(url) as writer:
            shutil.copyfileobj(reader, writer, 1 << 24)


def remove(url: Location) -> None:
    """Remove a file, if it is there."""
    with writing(url), contextlib.suppress(FileNotFoundError):
        if is_remote(url):
            remote.call(os.fspath(url), lambda system, path: system.rm_file(path))
        else:
            local_path(url).unlink()


def cause_of(error: OSError) -> str:
    if not error.strerror and isinstance(error, FileNotFoundError):
        return "No such file or directory"
    return (error.strerror or str(error)).rstrip(".")


@contextlib.contextmanager
def reading(url: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = InputError if isinstance(error, remote.USER_MISTAKES) else RunError
        raise kind(f"cannot be read: {cause_of(error)}.", path=url) from error


@contextlib.contextmanager
def writing(url: Location) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        remedy = "Check the path, the permissions and the free space there."
        raise RunError(f"cannot be written: {cause_of(error)}.", remedy, url) from error


def _is_stream(path: Path) -> bool:
    """A rename would replace /dev/stdout or a pipe, where the user means to write into it."""
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (path.exists() and not path.is_file())


def _partial_name(name: str) -> str:
    return f".{name[:60]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"


@contextlib.contextmanager
def _renamed_into_place(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(_partial_name(path.name))
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    # The rename lasts only once the directory is synced. Not every file system can do that.
    with contextlib.suppress(OSError):
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextlib.contextmanager
def _uploaded(url: str) -> Iterator[Any]:
    """Spooled to the local disk, so that a failed upload can start again."""

    def upload(system: Any, path: str) -> None:
        if remote.protocol_of(url) in _OBJECT_STORES:
            system.put_file(spool.name, path)
            return
        directory, name = posixpath.split(path)
        partial = posixpath.join(directory, _partial_name(name))
        system.makedirs(directory, exist_ok=True)
        system.put_file(spool.name, partial)
        system.mv(partial, path)

    with tempfile.NamedTemporaryFile(prefix="seqtrain-") as spool:
        yield spool
        spool.flush()
        remote.call(url, upload)
