"""Keeps what seqtrain writes from being more open than its source, or than what it replaces.

A file system without modes, or a file of another user, is left as it is.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seqtrain.io import remote
from seqtrain.urls import redact

GROUP, OTHERS = stat.S_IRWXG, stat.S_IRWXO

Sources = Iterable[str | os.PathLike[str]]
"""The paths and URLs that an output's content comes from."""


def withdraw(path: Path, bits: int = GROUP | OTHERS) -> None:
    with suppress(OSError):
        status = path.stat()
        if status.st_mode & bits and status.st_uid == os.geteuid():
            path.chmod(stat.S_IMODE(status.st_mode) & ~bits)


@contextmanager
def private_meanwhile(path: Path) -> Iterator[None]:
    """Keep others out of a new file or folder until it is complete."""
    mode = stat.S_IMODE(path.stat().st_mode)
    withdraw(path)
    yield
    with suppress(OSError):
        path.chmod(mode)


def inherit(new: Path, old: Path) -> None:
    """Give `new` the mode and the group of `old`, if that exists, and likewise a folder's files."""
    with suppress(OSError):
        status = old.stat()
        if new.is_dir() != old.is_dir():
            return
        for path in new.iterdir() if new.is_dir() else ():
            inherit(path, old / path.name)
        mode = stat.S_IMODE(status.st_mode)
        try:
            if new.stat().st_gid != status.st_gid:
                os.chown(new, -1, status.st_gid)
        except OSError:  # The rights of one group must not pass to another.
            mode &= ~GROUP | (mode & OTHERS) << 3
        new.chmod(mode)


def restrict(path: Path, sources: Sources) -> None:
    """Close a file or a folder to those who cannot read all of its sources."""
    with suppress(OSError):
        if not path.stat().st_mode & (GROUP | OTHERS):
            return
        group, folders = path.stat().st_gid, path.resolve().parents
        for source in map(str, sources):
            if remote.protocol_of(source) != "file":
                if redact(source) != source:
                    withdraw(path)
                continue
            origin = Path(os.path.realpath(source.removeprefix("file://")))
            if not (os.path.isfile(origin) or os.path.isdir(origin)):  # A pipe's mode says nothing.
                continue
            withdraw(path, _shut_out(origin, stat.S_IROTH, group))
            for folder in set(origin.parents).difference(folders):  # The others guard both.
                withdraw(path, _shut_out(folder, stat.S_IXOTH, group))


def _shut_out(path: Path, right: int, group: int) -> int:
    """Return the mode bits of those who lack a right to `path`. `right` is the bit for others."""
    status = path.stat()
    if status.st_mode & right:
        return 0
    return OTHERS if status.st_gid == group and status.st_mode & right << 3 else GROUP | OTHERS
