"""Reading and writing by path or by fsspec URL.

A path goes straight to the operating system, since fsspec neither syncs a file nor tells a pipe
from one. A call to a remote store is retried while its failure may be transient.

Reading what is missing or forbidden raises InputError; any other failure raises RunError.
"""

import contextlib
import logging
import os
import posixpath
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from seqtrain.errors import InputError, RunError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Location = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
RETRY_PAUSES = (0.5, 1, 2, 4, 8, 16, 30)
"""Seconds between attempts, on top of the quick retries of the store's own client."""
USER_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
)
# By name, because each store's client is optional.
_MISCONFIGURED = ("NoCredentialsError", "DefaultCredentialsError", "ParamValidationError")
_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# An upload to one of these shows up whole or not at all.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")


def cache_home() -> Path:
    """Where seqtrain keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "seqtrain")


def _protocol_of(url: str) -> str:
    """Such as "s3"; "file" for a path."""
    match = re.match(r"([a-z][a-z0-9+]+)://", url)
    return match[1] if match else "file"


def is_remote(url: Location) -> bool:
    return _protocol_of(os.fspath(url)) != "file"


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
                call_remote(os.fspath(url), lambda system, path: system.info(path))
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
            paths = call_remote(
                os.fspath(directory), lambda system, path: system.ls(path, detail=False)
            )
        except (FileNotFoundError, NotADirectoryError):
            return []
    return sorted(posixpath.basename(path.rstrip("/")) for path in paths)


def read_bytes(url: Location) -> bytes:
    with reading(url):
        if is_remote(url):
            return call_remote(os.fspath(url), lambda system, path: system.cat_file(path))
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

    call_remote(url, fetch)
    file.seek(0)


@contextlib.contextmanager
def write_atomically(url: Location) -> Iterator[BinaryIO]:
    """A file that appears under its name, whole and synced, when the block ends without error."""
    with writing(url):
        if is_remote(url):
            writer = _uploaded_file(os.fspath(url))
        elif _is_stream(local_path(url)):
            writer = local_path(url).open("wb")  # type: ignore[assignment]
        else:
            writer = _renamed_file(local_path(url))
        with writer as file:
            yield file


@contextlib.contextmanager
def write_directory_atomically(
    url: Location, is_marker: Callable[[str], bool], *, merge: bool = False
) -> Iterator[Path]:
    """An empty local folder whose files appear at `url` when the block ends without error.

    They replace all that is there, or with `merge` only the files of the same names. That takes
    more than one rename in a bucket and in a merge. There the files that make the folder usable,
    for whose names `is_marker` is true, arrive last.
    """
    with writing(url):
        writer = _uploaded_directory if is_remote(url) else _renamed_directory
        with writer(url, is_marker, merge) as folder:
            yield folder


def write_bytes(url: Location, content: bytes) -> None:
    with write_atomically(url) as file:
        file.write(content)


def copy(source: Location, target: Location) -> None:
    """Whole or absent, like any write. Never a link, so damage to one file spares the other."""
    origin, url = os.fspath(source), os.fspath(target)
    if _protocol_of(origin) == _protocol_of(url) in _OBJECT_STORES:
        with writing(url):
            call_remote(url, lambda system, path: system.cp_file(origin, path))
    else:
        with open_for_reading(origin) as reader, write_atomically(url) as writer:
            shutil.copyfileobj(reader, writer, 1 << 24)


def remove(url: Location) -> None:
    """Remove a file, if it is there."""
    with writing(url), contextlib.suppress(FileNotFoundError):
        if is_remote(url):
            call_remote(os.fspath(url), lambda system, path: system.rm_file(path))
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
        kind = InputError if isinstance(error, USER_ERRORS) else RunError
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


def call_remote(url: str, action: Callable[[Any, str], T]) -> T:
    """`action(file system, path)`. Whatever goes wrong in the store comes out as OSError."""
    for pause in RETRY_PAUSES:
        try:
            return _attempt(url, action)
        except USER_ERRORS:
            raise
        except OSError as error:
            logger.warning("%s: %s; trying again in %g s", url, error, pause)
            time.sleep(pause)
    return _attempt(url, action)


def _attempt(url: str, action: Callable[[Any, str], T]) -> T:
    import fsspec

    protocol = _protocol_of(url)
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = f"pip install {_EXTRAS[protocol]}" if protocol in _EXTRAS else str(error)
        raise InputError(f"{protocol}:// needs a package that is missing.", remedy, url) from error
    except ValueError as error:
        raise InputError(f"there is no storage protocol {protocol}://.", path=url) from error
    try:
        system, path = fsspec.core.url_to_fs(url)
        system.invalidate_cache()  # Other hosts write here too.
        return action(system, path)
    except OSError:
        raise
    except Exception as error:  # Each client has its own family of errors.
        if type(error).__name__ in _MISCONFIGURED or isinstance(error, ValueError):
            raise PermissionError(str(error)) from error
        raise OSError(f"{type(error).__name__}: {error}") from error


def _is_stream(path: Path) -> bool:
    """A rename would replace /dev/stdout or a pipe, where the user means to write into it."""
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (path.exists() and not path.is_file())


def _partial_name(name: str) -> str:
    return f".{name[:60]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"


@contextlib.contextmanager
def _renamed_file(path: Path) -> Iterator[BinaryIO]:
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
def _uploaded_file(url: str) -> Iterator[Any]:
    """Spooled to the local disk, so that a failed upload can start again."""

    def upload(system: Any, path: str) -> None:
        if _protocol_of(url) in _OBJECT_STORES:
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
        call_remote(url, upload)


@contextlib.contextmanager
def _renamed_directory(
    url: Location, is_marker: Callable[[str], bool], merge: bool
) -> Iterator[Path]:
    target = Path(os.path.realpath(local_path(url)))
    new_parents = [parent for parent in target.parents if not parent.exists()]
    # The folder of a merge may be a mount point, or lie in a folder that cannot be written.
    home = target if merge and target.exists() else target.parent
    partial, old = home / _partial_name(target.name), home / _partial_name(target.name)
    try:
        partial.mkdir(parents=True)
        yield partial
        if merge and target.exists():
            for name in sorted(os.listdir(partial), key=is_marker):
                os.replace(partial / name, target / name)
        else:
            if target.exists():
                target.rename(old)
            partial.rename(target)
            shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        for parent in new_parents:
            with contextlib.suppress(OSError):  # After a success, it is not empty.
                parent.rmdir()


@contextlib.contextmanager
def _uploaded_directory(
    url: Location, is_marker: Callable[[str], bool], merge: bool
) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="seqtrain-") as spool:
        yield Path(spool)
        if not merge:
            for name in sorted(list_names(url), key=is_marker, reverse=True):
                remove(join(url, name))
        for name in sorted(os.listdir(spool), key=is_marker):
            copy(join(spool, name), join(url, name))
