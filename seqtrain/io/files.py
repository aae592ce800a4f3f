"""Reading and writing by path or by fsspec URL.

A path goes straight to the operating system, since fsspec neither syncs a file nor tells a pipe
from one.

Reading what is missing or forbidden raises InputError; any other failure raises RunError.
"""

import contextlib
import errno
import hashlib
import os
import posixpath
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from seqtrain.errors import USER_ERRORS, InputError, RunError, cause_of
from seqtrain.io import remote

T = TypeVar("T")
Location = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
_LONGEST_STEM = 200  # bytes; file systems allow 255 for a name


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


def is_directory(url: Location) -> bool:
    if not is_remote(url):
        return os.path.isdir(local_path(url))
    with reading(url):
        try:
            entry = remote.call(os.fspath(url), lambda system, path: system.info(path))
        except FileNotFoundError:
            return False
    return entry["type"] == "directory"


def list_names(directory: Location) -> list[str]:
    """The sorted names in a directory; none if it is missing."""
    with reading(directory):
        try:
            if not is_remote(directory):
                return sorted(os.listdir(local_path(directory)))
            paths = remote.call(
                os.fspath(directory), lambda system, path: system.ls(path, detail=False)
            )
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
                remote.download(os.fspath(url), file)
            else:
                file = stack.enter_context(local_path(url).open("rb"))
        yield file


def read_parts(url: Location, reader: Callable[[BinaryIO], T]) -> T:
    """`reader(file)`. Of a remote file, little more is fetched than what it reads."""
    with reading(url):
        if is_remote(url):
            return remote.read(os.fspath(url), reader, block_size=1 << 18, cache_type="readahead")
        with local_path(url).open("rb") as file:
            return reader(file)


@contextlib.contextmanager
def write_atomically(url: Location) -> Iterator[BinaryIO]:
    """A file that appears under its name, whole and synced, when the block ends without error."""
    with writing(url):
        if is_remote(url):
            writer = _uploaded_file(os.fspath(url))
        elif is_stream(local_path(url)):
            writer = local_path(url).open("wb")  # type: ignore[assignment]
        else:
            writer = _renamed_file(local_path(url))
        with writer as file:
            yield file


def write_bytes(url: Location, content: bytes) -> None:
    with write_atomically(url) as file:
        file.write(content)


def create(url: Location, content: bytes) -> bool:
    """Write a small file, unless it exists. Of two calls at once, only one gives True."""
    with writing(url):
        if not is_remote(url):
            local_path(url).parent.mkdir(parents=True, exist_ok=True)
        try:
            if is_remote(url):
                remote.create(os.fspath(url), content)
            else:
                with local_path(url).open("xb") as file:
                    file.write(content)
        except FileExistsError:
            return False
    return True


def copy(source: Location, target: Location) -> None:
    """Whole or absent, like any write. Never a link, so damage to one file spares the other."""
    origin, url = os.fspath(source), os.fspath(target)
    if remote.protocol_of(origin) == remote.protocol_of(url) in remote.OBJECT_STORES:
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


def is_stream(path: Path) -> bool:
    """A rename would replace /dev/stdout or a pipe, where the user means to write into it."""
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (os.path.exists(path) and not (path.is_file() or path.is_dir()))


def hidden_name(name: str) -> str:
    """How the names of the scratch files for `name` start."""
    encoded = os.fsencode(name)
    return "." + (name if len(encoded) <= _LONGEST_STEM else hashlib.sha256(encoded).hexdigest())


def partial_name(name: str) -> str:
    """For a file or folder that is to get `name` when it is whole."""
    return f"{hidden_name(name)}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"


def remove_partials(folder: Path, hidden: str) -> None:
    """Those of one `hidden_name`. The caller holds a lock that shows their writer to be dead."""
    pattern = re.escape(hidden) + r"\.[0-9a-f]{8}" + re.escape(PARTIAL_SUFFIX)
    for path in folder.iterdir():
        if re.fullmatch(pattern, path.name):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)


@contextlib.contextmanager
def _renamed_file(path: Path) -> Iterator[BinaryIO]:
    if path.is_dir():  # The rename would say so too, but only after the work.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(partial_name(path.name))
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # A private file stays private.
                shutil.copymode(path, partial)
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
    """Spooled to the local disk, so that a failed upload can start again.

    The spool has no name, so a killed process leaves none behind.
    """

    def upload(system: Any, path: str) -> None:
        spool.seek(0)
        source = f"/dev/fd/{spool.fileno()}"
        if remote.protocol_of(url) in remote.OBJECT_STORES:
            system.put_file(source, path)
            return
        directory, name = posixpath.split(path)
        partial = posixpath.join(directory, partial_name(name))
        system.makedirs(directory, exist_ok=True)
        system.put_file(source, partial)
        system.mv(partial, path)

    with tempfile.TemporaryFile() as spool:
        yield spool
        spool.flush()
        remote.call(url, upload)
