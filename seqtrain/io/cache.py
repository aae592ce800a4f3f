"""Caches: folders that can be built again, and local copies of remote data.

One process fills a cache while the others wait. Its files are compared with their checksums
before they are used, and are built or fetched again if they differ.

A cache is private. Only in a folder that the user names, and that its group may write to, does the
group get the entries whose files it may read. Copies of remote data are never shared.
"""

import hashlib
import json
import logging
import os
import posixpath
import re
import shutil
import stat
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from seqtrain import urls
from seqtrain.errors import InputError
from seqtrain.io import files, permissions, remote
from seqtrain.io.lock import lock_output
from seqtrain.io.nested import parse_json

logger = logging.getLogger(__name__)

# Each store has some of these keys, which tell one version of an object from the next.
_VERSION_KEYS = (
    "size",
    "ETag",
    "etag",
    "generation",
    "LastModified",
    "Last-Modified",
    "mtime",
    "created",
)
_CHECKSUMS = "checksums.json"
_ENTRY = re.compile(r"\.?(size-)?[0-9a-f]{20}([-.].*)?")
"""Matches the names of entries, and of their locks and partial folders."""


def cache_root(named: str | None = None) -> Path:
    """Return the data cache's folder, and close what an earlier release left open in it."""
    named = named or os.environ.get("SEQTRAIN_DATA_CACHE")
    if named and files.is_remote(named):
        raise InputError("the data cache must be a local folder.", "Name one.", named)
    root = files.local_path(named) if named else files.cache_home() / "data"
    with suppress(OSError):  # Writing an entry reports the error, and reading needs no more.
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = os.listdir(root)
        entries = list(filter(_ENTRY.fullmatch, names))
        is_common = root.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if not named or (entries == names and not is_common):  # Otherwise it has other uses.
            permissions.withdraw(root)
        for name in entries:
            _close(root / name)
    return root


def usable_entry(folder: Path) -> Path:
    """Return `folder`, or a name of this user's if another's entry there is private or damaged."""
    return _own_entry(folder) if _is_foreign(folder) and not is_intact(folder) else folder


def _own_entry(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-{os.geteuid()}") if _is_foreign(folder) else folder


def _is_foreign(folder: Path) -> bool:
    """Whether another user made this entry in a cache that several can write to."""
    with suppress(OSError):
        is_common = folder.parent.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return bool(is_common) and folder.stat().st_uid != os.geteuid()
    return False


def _close(entry: Path) -> None:
    """Close an entry and its files to all but a group that shares the cache and may read them."""
    with suppress(OSError):
        if entry.is_symlink() or not entry.is_dir() or not entry.stat().st_mode & 0o077:
            return
        root, paths = entry.parent.stat(), list(entry.rglob("*"))
        is_shared = (
            root.st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP
            and (entry / _CHECKSUMS).exists()
            and all(path.stat().st_mode & stat.S_IRGRP for path in paths)
        )
        for path in (*paths, entry):
            if not path.is_symlink():
                permissions.withdraw(
                    path, permissions.OTHERS | (0 if is_shared else permissions.GROUP)
                )


def built_folder(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return `usable_entry(folder)`. Unless that is intact, `build` first fills an empty folder."""
    folder = usable_entry(folder)
    if is_intact(folder):
        return folder
    with lock_output(str(folder), wait=True):
        if usable_entry(folder) != folder:  # Another user has just built a private one.
            return built_folder(folder, build)
        if not is_intact(folder):  # Another process may have built it while this one waited.
            if (folder / _CHECKSUMS).exists():
                logger.warning("the cache %s is damaged; building it again", folder)
            with files.writing(folder), files.replacing(folder) as new:
                new.mkdir()
                with permissions.private_meanwhile(new):
                    build(new)
                    checksums = {path.name: _checksum(path) for path in new.iterdir()}
                    (new / _CHECKSUMS).write_text(json.dumps(checksums))
                _close(new)
                shutil.rmtree(folder, ignore_errors=True)  # Its modes must not be inherited.
    return folder


def local_directory(url: files.Location) -> Path:
    """Return a local copy of the files directly in a remote folder, or a local folder itself."""
    if not files.is_remote(url):
        return files.local_path(url)
    base = os.fspath(url).rstrip("/")

    def list_files(system: Any, path: str) -> dict[str, Any]:
        entries = [e for e in system.ls(path, detail=True) if e["type"] == "file"]
        return {posixpath.basename(e["name"]): e for e in entries if e["name"] != path}

    with files.reading(base):
        listing = remote.call(base, list_files)
    listing.pop("", None)  # Cloud consoles mark a folder with an empty object.
    if not listing:
        raise InputError("there is no directory with files here.", path=base)
    return _mirror(base, {name: (files.join(base, name), e) for name, e in listing.items()})


def local_file(url: files.Location) -> Path:
    """Return a local copy of a remote file, or a local file itself."""
    if not files.is_remote(url):
        return files.local_path(url)
    address = os.fspath(url)
    with files.reading(address):
        entry = files.remote_info(address)
    if entry["type"] != "file":
        raise InputError("this is a folder, not a file.", "Name a file in it.", address)
    name = posixpath.basename(urls.redact(address).partition("?")[0]) or "file"
    return _mirror(address, {name: (address, entry)}) / name


def _mirror(origin: str, listing: Mapping[str, tuple[str, Mapping[str, Any]]]) -> Path:
    """Bring the local copy of `origin` up to date. `listing` has each file's URL and details.

    fsspec's own cache does not notice a damaged copy, and it overwrites a changed file in place,
    while a running job may have that file mapped into memory.
    """
    key = hashlib.sha256(os.fsencode(urls.unsigned(origin))).hexdigest()[:20]
    home = _own_entry(cache_root() / key)
    with files.writing(home):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder, index = home / "files", home / "versions.json"
    with lock_output(str(index), wait=True), files.writing(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
        versions = _read_index(index)
        for name in set(os.listdir(folder)) - set(listing):
            (folder / name).unlink()
        for name, (url, entry) in listing.items():
            path = folder / name
            version = [str(entry.get(part)) for part in _VERSION_KEYS]
            if versions.get(name) != [*version, _checksum(path)]:
                logger.info("fetching %s to %s", url, path)
                with files.write_atomically(path) as file, files.reading(url):
                    remote.download(url, file)
                permissions.withdraw(path)
                versions[name] = [*version, _checksum(path)]
                files.write_bytes(index, json.dumps(versions).encode())
                permissions.withdraw(index)
    return folder


def is_intact(folder: Path) -> bool:
    checksums = _read_index(folder / _CHECKSUMS)
    return bool(checksums) and all(_checksum(folder / n) == c for n, c in checksums.items())


def _read_index(path: Path) -> dict[str, Any]:
    """Return no entries if the index is missing or damaged."""
    try:
        index = parse_json(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return index if isinstance(index, dict) else {}


def _checksum(path: Path) -> int | None:
    """Return None if the file cannot be read."""
    try:
        status = path.stat()
        return _crc32(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError:
        return None


@cache
def _crc32(path: Path, _version: tuple[int, ...]) -> int:
    """The result is cached, because a job opens its data again at each epoch."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
