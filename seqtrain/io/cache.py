"""Local copies of remote data, fetched once a host however many workers ask."""

import hashlib
import json
import logging
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from seqtrain.errors import InputError
from seqtrain.io import files

logger = logging.getLogger(__name__)

# What the stores offer to tell one version of an object from the next.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "LastModified", "mtime", "created")


def local_directory(url: files.Location) -> Path:
    """A local directory with the files that are directly in `url`; a path is itself."""
    if not files.is_remote(url):
        return files.local_path(url)
    base = os.fspath(url).rstrip("/")

    def list_files(system: Any, path: str) -> dict[str, Any]:
        entries = [e for e in system.ls(path, detail=True) if e["type"] == "file"]
        return {posixpath.basename(e["name"]): e for e in entries if e["name"] != path}

    with files.reading(base):
        listing = files.call_remote(base, list_files)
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
        entry = files.call_remote(address, lambda system, path: system.info(path))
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
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / "lock"):  # The other workers of this host wait here.
            versions = json.loads(index.read_bytes()) if index.exists() else {}
            for name in set(os.listdir(folder)) - set(listing):
                (folder / name).unlink()
            for name, entry in listing.items():
                version = [str(entry.get(part)) for part in _VERSION_KEYS]
                if versions.get(name) != version or not _has_size(folder / name, entry["size"]):
                    _fetch(files.join(base, name), folder / name)
                    versions[name] = version
                    files.write_bytes(index, json.dumps(versions).encode())
    return folder


def _has_size(path: Path, size: int | None) -> bool:
    return path.exists() and size in (None, path.stat().st_size)


def _fetch(url: str, path: Path) -> None:
    logger.info("fetching %s to %s", url, path)
    with files.write_atomically(path) as file, files.reading(url):
        files.download(url, file)
