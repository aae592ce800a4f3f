"""Reads and writes files by path or by fsspec URL.

A path goes straight to the operating system, because fsspec neither syncs a file nor tells a pipe
from one. Reading a missing or forbidden file raises InputError. Any other failure raises RunError.
"""

import contextlib
import errno
import glob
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

from seqtrain.errors import USER_ERRORS, InputError, RunError, SeqtrainError, cause_of
from seqtrain.io import permissions, remote
from seqtrain.urls import redact

T = TypeVar("T")
Location = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
_LONGEST_STEM_BYTES = 200  # File systems allow 255 bytes for the whole name.
# safetensors and tokenizers raise no OSError, but quote the system's error in one of these forms.
_RUST_OS_ERROR = re.compile(r"(?:\(os error|Os \{ code:) (\d+)")


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "seqtrain")


def is_remote(url: Location) -> bool:
    return remote.protocol_of(os.fspath(url)) != "file"


def local_path(url: Location) -> Path:
    """Return the path of a location that is not remote."""
    return Path(os.fspath(url).removeprefix("file://"))


def join(base: Location, name: str) -> str:
    """Return the location of a file in a folder. A web address keeps its query at the end."""
    folder = os.fspath(base)
    if remote.protocol_of(folder) in ("http", "https"):
        folder, mark, query = folder.partition("?")
        return posixpath.join(folder, name) + mark + query
    return posixpath.join(folder, name)


def same_place(first: Location, second: Location) -> bool:
    """A URL's credentials do not count, as they are renewed and never stored."""
    if is_remote(first) or is_remote(second):
        return redact(os.fspath(first)).rstrip("/") == redact(os.fspath(second)).rstrip("/")
    return os.path.realpath(local_path(first)) == os.path.realpath(local_path(second))


def is_stream(url: Location) -> bool:
    """Return whether this is a pipe or a device, which is written into and never replaced."""
    if is_remote(url):
        return False
    path = local_path(url)
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (os.path.exists(path) and not (path.is_file() or path.is_dir()))


def exists(url: Location) -> bool:
    with reading(url), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return bool(remote_info(url) if is_remote(url) else local_path(url).lstat())
    return False


def is_directory(url: Location) -> bool:
    if not is_remote(url):
        return os.path.isdir(local_path(url))
    with reading(url), contextlib.suppress(FileNotFoundError):
        return remote_info(url)["type"] == "directory"
    return False


def remote_info(url: Location) -> dict[str, Any]:
    return remote.call(url, lambda system, path: system.info(path))


def list_names(directory: Location) -> list[str]:
    """Return the sorted names in a directory. A missing directory has none."""
    with reading(directory), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if not is_remote(directory):
            return sorted(os.listdir(local_path(directory)))
        paths = remote.call(directory, lambda system, path: system.ls(path, detail=False))
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)
    return []


def read_bytes(url: Location) -> bytes:
    with reading(url):
        if is_remote(url):
            return remote.call(url, lambda system, path: system.cat_file(path))
        return local_path(url).read_bytes()


@contextlib.contextmanager
def open_for_reading(url: Location) -> Iterator[BinaryIO]:
    """Open a seekable local file. A remote file is first downloaded to a temporary one."""
    with contextlib.ExitStack() as stack:
        with reading(url):
            if is_remote(url):
                file: Any = stack.enter_context(tempfile.TemporaryFile())
                remote.download(os.fspath(url), file)
            else:
                file = stack.enter_context(local_path(url).open("rb"))
        yield file


def read_parts(url: Location, reader: Callable[[BinaryIO], T]) -> T:
    """Return `reader(file)`. Of a remote file, little more is fetched than `reader` reads."""
    with reading(url):
        if is_remote(url):
            return remote.read(os.fspath(url), reader, block_size=1 << 18, cache_type="readahead")
        with local_path(url).open("rb") as file:
            return reader(file)


@contextlib.contextmanager
def write_atomically(url: Location, sources: permissions.Sources = ()) -> Iterator[BinaryIO]:
    """Open a file that appears under its name, whole and synced, if the block raises no error.

    A replaced file keeps its mode. A new one is no more readable than its `sources`.
    """
    path = local_path(url)
    with writing(url):
        if is_remote(url):
            # A local copy lets an upload start again. It has no name, so no kill leaves it behind.
            with tempfile.TemporaryFile() as spool:
                yield spool
                _upload(spool, os.fspath(url))
        elif is_stream(path):
            with path.open("wb") as stream:
                yield stream
        elif path.is_dir():  # The rename would fail too, but only after the work is done.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        else:
            with replacing(path) as new, new.open("xb") as file:
                permissions.restrict(new, sources)
                with permissions.private_meanwhile(new):
                    yield file


def write_bytes(url: Location, content: bytes) -> None:
    with write_atomically(url) as file:
        file.write(content)


def copy(source: Location, target: Location) -> None:
    """Copy atomically. The copy is never a link, so damage to one file spares the other."""
    origin, url = os.fspath(source), os.fspath(target)
    if remote.protocol_of(origin) == remote.protocol_of(url) in remote.OBJECT_STORES:
        with writing(url):
            remote.call(url, lambda system, path: system.cp_file(origin, path))
    else:
        with open_for_reading(origin) as reader, write_atomically(url, [origin]) as writer:
            shutil.copyfileobj(reader, writer, 1 << 24)


def move(source: Location, target: Location) -> None:
    """Move a file within one disk or one store."""
    if is_remote(source):
        copy(source, target)
        remove(source)
        return
    with writing(target):
        local_path(target).parent.mkdir(parents=True, exist_ok=True)
        local_path(source).replace(local_path(target))


def remove(url: Location) -> None:
    """Remove a file, if it exists."""
    with writing(url), contextlib.suppress(FileNotFoundError):
        if is_remote(url):
            remote.call(url, lambda system, path: system.rm_file(path))
        else:
            local_path(url).unlink()


@contextlib.contextmanager
def reading(url: Location) -> Iterator[None]:
    """Turn an OSError into an error that says that `url` cannot be read."""
    try:
        yield
    except OSError as error:
        kind = InputError if isinstance(error, USER_ERRORS) else RunError
        raise kind(f"cannot be read: {cause_of(error)}.", path=url) from error


@contextlib.contextmanager
def writing(url: Location) -> Iterator[None]:
    """Turn an OSError into an error that says that `url` cannot be written."""
    remedy = "Check the path, the permissions and the free space there."
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"cannot be written: {cause_of(error)}.", remedy, url) from error
    except Exception as error:
        if isinstance(error, SeqtrainError) or not (code := _RUST_OS_ERROR.search(str(error))):
            raise
        raise RunError(f"cannot be written: {os.strerror(int(code[1]))}.", remedy, url) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a partial name. The file or folder made there replaces `path` if no error is raised."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial_path(path) as new, partial_path(path) as old:
        yield new
        sync(*(new.iterdir() if new.is_dir() else [new]))
        permissions.inherit(new, path)
        if new.is_dir() and path.exists():  # A rename cannot replace a folder that holds files.
            path.rename(old)
        os.replace(new, path)
    with contextlib.suppress(OSError):  # Not every file system can sync a directory.
        sync(path.parent)


@contextlib.contextmanager
def partial_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden name beside `path`, and remove whatever has that name at the end."""
    partial = path.with_name(_partial_name(path.name))
    try:
        yield partial
    finally:
        _discard(partial)


def remove_partials(path: Path) -> None:
    """Remove what killed writers of `path` left beside it. The caller must hold its lock."""
    pattern = f"{glob.escape(hidden_name(path.name))}.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"
    for partial in path.parent.glob(pattern):
        _discard(partial)


def hidden_name(name: str) -> str:
    """Return the prefix of the partial files and of the lock file that belong to `name`."""
    encoded = os.fsencode(name)
    is_short = len(encoded) <= _LONGEST_STEM_BYTES
    return "." + (name if is_short else hashlib.sha256(encoded).hexdigest())


def sync(*paths: Path) -> None:
    """Flush files to their disk. A network file system may report a full disk only now."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _partial_name(name: str) -> str:
    return f"{hidden_name(name)}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"


def _discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def _upload(file: BinaryIO, url: str) -> None:
    def put(system: Any, path: str) -> None:
        file.seek(0)
        source = f"/dev/fd/{file.fileno()}"
        if remote.protocol_of(url) in remote.OBJECT_STORES:
            system.put_file(source, path)
            return
        directory, name = posixpath.split(path)
        partial = join(directory, _partial_name(name))
        system.makedirs(directory, exist_ok=True)
        system.put_file(source, partial)
        system.mv(partial, path)

    file.flush()
    remote.transfer(url, put)
