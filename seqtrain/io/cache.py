"""Caches: folders that can be built again, and local copies of remote data.

One process fills a cache while the others wait. Its files are compared with their checksums
before they are used, and made anew if they differ.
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
from seqtrain.io import files, outputs, remote

logger = logging.getLogger(__name__)

# What the stores offer to tell one version of an object from the next.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "LastModified", "mtime", "created")
_CHECKSUMS = "checksums.json"


def built_folder(folder: Path, build: Callable[[Path], object]) -> Path:
    """`folder`, with the files that `build` writes into an empty one."""
    if _is_intact(folder):
        return folder
    with outputs.exclusive(folder, wait=True):
        if not _is_intact(folder):  # Another process may have built it while this one waited.
            if (folder / _CHECKSUMS).exists():
                logger.warning("the cache %s is damaged; building it again", folder)
            with outputs.replace_directory(folder) as new:
                build(new)
                checksums = {path.name: _checksum(path) for path in new.iterdir()}
                (new / _CHECKSUMS).write_text(json.dumps(checksums))
    return folder


def predates_checksums(folder: Path) -> bool:
    """Version 0.1 wrote none. It too gave a folder its name only once that was complete."""
    return os.path.isdir(folder) and not os.path.exists(folder / _CHECKSUMS)


def local_directory(url: files.Location) -> Path:
    """A local directory with the files that are directly in `url`; a path is itself."""
    if not files.is_remote(url):
        return files.local_path(url)
    base = os.fspath(url).rstrip("/")

    def list_files(system: Any, path: str) -> dict[str, Any]:
        entries = [e for e in system.ls(path, detail=True) if e["type"] == "file"]
        return {posixpath.basename(e["name"]): e for e in entries if e["name"] != path}

    with files.reading(base):
        listing = remote.call(base, list_files)
    listing.pop("", None)  # Consoles mark a folder with an empty object.
    if not listing:
        raise InputError("there is no directory with files here.", path=base)
    return _mirror(base, base, listing)


def local_file(url: files.Location) -> Path:
    """A local file with the content of `url`; a path is itself."""
    if not files.is_remote(url):
        return files.local_path(url)
    address = os.fspath(url)
    with files.reading(address):
        entry = remote.call(address, lambda system, path: system.info(path))
    if entry["type"] != "file":
        raise InputError("is a directory, where a file was expected.", path=address)
    base, name = posixpath.split(address)
    return _mirror(address, base, {name: entry}) / name


def cache_root() -> Path:
    return Path(os.environ.get("SEQTRAIN_DATA_CACHE") or files.cache_home() / "data")


def _mirror(key: str, base: str, listing: Mapping[str, Mapping[str, Any]]) -> Path:
    """Bring the copy named `key` up to date with the `listing` of `base`."""
    home = cache_root() / hashlib.sha256(key.encode()).hexdigest()[:20]
    folder, index = home / "files", home / "versions.json"
    with outputs.exclusive(folder, wait=True), files.writing(folder):
        folder.mkdir(exist_ok=True)
        versions = _read_index(index)
        for name in set(os.listdir(folder)) - set(listing):
            (folder / name).unlink()
        for name, entry in listing.items():
            version = [str(entry.get(part)) for part in _VERSION_KEYS]
            if versions.get(name) != [*version, _checksum(folder / name)]:
                _fetch(files.join(base, name), folder / name)
                versions[name] = [*version, _checksum(folder / name)]
                files.remove_partials(home, files.hidden_name(index.name))
                files.write_bytes(index, json.dumps(versions).encode())
    return folder


def _is_intact(folder: Path) -> bool:
    checksums = _read_index(folder / _CHECKSUMS)
    return bool(checksums) and all(_checksum(folder / n) == c for n, c in checksums.items())


def _read_index(path: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        index = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return index if isinstance(index, dict) else {}


def _checksum(path: Path) -> int | None:
    """None if it cannot be read."""
    try:
        status = path.stat()
        return _crc32(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError:
        return None


@cache
def _crc32(path: Path, _version: tuple[int, ...]) -> int:
    """Cached, as a job opens its data several times, and again at each epoch."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _fetch(url: str, path: Path) -> None:
    logger.info("fetching %s to %s", url, path)
    with files.write_atomically(path) as file, files.reading(url):
        remote.download(url, file)
