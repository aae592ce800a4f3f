"""Caches: folders that can be built again, and local copies of remote data.

One process fills a cache while the others wait. Its files are compared with their checksums
before they are used, and are built or fetched again if they differ.
"""

import hashlib
import json
import logging
import os
import posixpath
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from seqtrain.errors import InputError
from seqtrain.io import files, remote
from seqtrain.io.lock import lock_output
from seqtrain.io.nested import parse_json

logger = logging.getLogger(__name__)

# Each store has some of these keys, which tell one version of an object from the next.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "LastModified", "mtime", "created")
_CHECKSUMS = "checksums.json"


def cache_root() -> Path:
    return Path(os.environ.get("SEQTRAIN_DATA_CACHE") or files.cache_home() / "data")


def built_folder(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return `folder`. Unless it is intact, `build` first writes its files into an empty folder."""
    if is_intact(folder):
        return folder
    with lock_output(str(folder), wait=True):
        if not is_intact(folder):  # Another process may have built it while this one waited.
            if (folder / _CHECKSUMS).exists():
                logger.warning("the cache %s is damaged; building it again", folder)
            with files.writing(folder), files.replacing(folder) as new:
                new.mkdir()
                build(new)
                checksums = {path.name: _checksum(path) for path in new.iterdir()}
                (new / _CHECKSUMS).write_text(json.dumps(checksums))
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
    return _mirror(base, base, listing)


def local_file(url: files.Location) -> Path:
    """Return a local copy of a remote file, or a local file itself."""
    if not files.is_remote(url):
        return files.local_path(url)
    address = os.fspath(url)
    with files.reading(address):
        entry = files.remote_info(address)
    if entry["type"] != "file":
        raise InputError("this is a folder, not a file.", "Name a file in it.", address)
    base, name = posixpath.split(address)
    return _mirror(address, base, {name: entry}) / name


def _mirror(key: str, base: str, listing: Mapping[str, Mapping[str, Any]]) -> Path:
    """Bring the local copy named `key` up to date with the `listing` of the remote folder `base`.

    fsspec's own cache does not notice a damaged copy, and it overwrites a changed file in place,
    while a running job may have that file mapped into memory.
    """
    home = cache_root() / hashlib.sha256(key.encode()).hexdigest()[:20]
    folder, index = home / "files", home / "versions.json"
    with lock_output(str(index), wait=True), files.writing(folder):
        folder.mkdir(exist_ok=True)
        versions = _read_index(index)
        for name in set(os.listdir(folder)) - set(listing):
            (folder / name).unlink()
        for name, entry in listing.items():
            url, path = files.join(base, name), folder / name
            version = [str(entry.get(part)) for part in _VERSION_KEYS]
            if versions.get(name) != [*version, _checksum(path)]:
                logger.info("fetching %s to %s", url, path)
                with files.write_atomically(path) as file, files.reading(url):
                    remote.download(url, file)
                versions[name] = [*version, _checksum(path)]
                files.write_bytes(index, json.dumps(versions).encode())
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
