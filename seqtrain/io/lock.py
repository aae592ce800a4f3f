"""Locks on a save directory or an output. They keep a second job out, and outlast no dead one."""

import contextlib
import errno
import json
import logging
import os
import posixpath
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any, Protocol

import filelock

from seqtrain.errors import InputError, RunError, SeqtrainError
from seqtrain.io import files

logger = logging.getLogger(__name__)

LOCK_NAME = ".seqtrain.lock"
GRACE_SECONDS = 2.0
"""How long a killed job's processes get to release a file lock."""
BEAT_SECONDS = 3.0
SILENT_BEATS = 5
"""A lease that misses this many renewals belongs to a dead job."""
_ENOTSUPP = 524  # the kernel's own code, which Cray's DVS passes on
_NO_FILE_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)

Holder = dict[str, Any]


class Lock(Protocol):
    def confirm(self) -> None:
        """Raise RunError if another job has taken it since."""

    def release(self) -> None: ...


class _Held(Exception):
    """Another job has the lock."""

    def __init__(self, holder: Holder, advice: str = "") -> None:
        self.job, self.advice = _describe(holder), advice


def lock_directory(directory: str, flag: str = "--save-dir") -> Lock:
    """Take a save directory, or raise InputError naming the job that has it."""
    try:
        return _acquire(files.join(directory, LOCK_NAME), directory)
    except _Held as held:
        remedy = f"Stop that job, or choose another {flag}.{held.advice}"
        problem = f"{held.job} is running in this save directory."
        raise InputError(problem, remedy, directory) from None


def lock_output(url: str, *, wait: bool = False, shown: str | None = None) -> Lock:
    """Become the only writer of a file or folder, and clear what killed writers left beside it.

    If another job has it, wait, or raise InputError. Errors name `shown` in place of `url`.
    """
    folder, name = posixpath.split(url.rstrip("/"))
    hidden, shown, has_waited = files.hidden_name(name), shown or url, False
    while True:
        try:
            lock = _acquire(files.join(folder, hidden + LOCK_NAME), shown)
            break
        except _Held as held:
            if not wait:
                remedy = f"Wait for that job, or write somewhere else.{held.advice}"
                raise InputError(f"{held.job} is writing here.", remedy, shown) from None
            if not has_waited:
                logger.info("waiting for %s, which writes %s.%s", held.job, shown, held.advice)
            has_waited = True
    if not files.is_remote(url):
        _remove_abandoned(files.local_path(folder), hidden)
    return lock


def _acquire(url: str, shown: str) -> Lock:
    if not files.is_remote(url):
        with files.writing(shown):
            try:
                return LocalLock(url, GRACE_SECONDS)
            except OSError as error:
                if error.errno not in _NO_FILE_LOCKS:
                    raise
    return Lease(url)


def _remove_abandoned(folder: Path, own: str) -> None:
    """The partial files of this output, and of those whose writer died on this host.

    A mount may keep each host's locks apart, so a free lock says nothing of another host's job.
    """
    with contextlib.suppress(OSError):
        files.remove_partials(folder, own)
    for path in folder.glob(f".*{LOCK_NAME}"):
        hidden = path.name.removesuffix(LOCK_NAME)
        with contextlib.suppress(OSError, SeqtrainError, _Held):
            if hidden != own and (_read_holder(path) or {}).get("host") == socket.gethostname():
                with contextlib.ExitStack() as stack:
                    stack.callback(LocalLock(str(path), timeout=0).release)
                    files.remove_partials(folder, hidden)


class LocalLock:
    """The kernel's lock, which ends with the process however that ends. Its file names the job."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._path = url, files.local_path(url)
        try:
            self._acquire(timeout)
        except filelock.Timeout:
            holder, advice = _read_holder(url) or {}, ""
            if holder.get("host") not in (None, socket.gethostname()):
                advice = f" If that host is down, its lock has outlived it: delete {url}."
            raise _Held(holder, advice) from None

    def _acquire(self, timeout: float) -> None:
        # Saves confirm the lock from another thread. A soft lock would outlive a killed job.
        lock = filelock.FileLock(
            self._path, thread_local=False, fallback_to_soft=False, on_acquired=self._sign
        )
        lock.acquire(timeout)
        self._lock = lock

    def _sign(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, json.dumps(_identity()).encode())
        self._locked_file = os.fstat(descriptor)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(self._locked_file, self._path.stat())
        except FileNotFoundError:
            return False

    def confirm(self) -> None:
        if self._is_in_place():
            return
        # Somebody cleared the directory, and may have started a job in it.
        stale = self._lock
        with files.writing(self._path):
            try:
                self._acquire(timeout=0)
            except filelock.Timeout:
                raise _taken_over(self._url, _read_holder(self._url) or {}) from None
        stale.release()

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_in_place():
                self._path.unlink()
        self._lock.release()


class Lease:
    """For stores without locks: a file that its holder keeps rewriting.

    A new job watches whether it changes, so the hosts' clocks need not agree. A holder that was
    only stalled finds another token before its next save, and stops.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._token = secrets.token_hex(8)
        self._beats = 0
        self._successor: Holder | None = None
        self._released = threading.Event()
        self._take()
        self._thread = threading.Thread(target=self._keep_alive, name="lease", daemon=True)
        self._thread.start()

    def _take(self) -> None:
        while not files.create(self._url, self._next_beat()):
            holder = _read_holder(self._url)
            if holder is None:
                continue
            if holder.get("token") == self._token:  # the store's answer to our create was lost
                return
            if self._outlasts(holder) and self._replaces(holder):
                return

    def _outlasts(self, holder: Holder) -> bool:
        """Whether the file stays as it is. False if it goes, and _Held if it is renewed."""
        polls = 1  # An empty file is about to be filled, or was left by a failed file lock.
        if holder:
            timeout, polls = BEAT_SECONDS * SILENT_BEATS, 3 * SILENT_BEATS
            logger.info("watching for up to %g s whether %s is alive", timeout, _describe(holder))
        for _ in range(polls):
            time.sleep(BEAT_SECONDS / 3)
            latest = _read_holder(self._url)
            if latest is None:
                return False
            if latest != holder:
                raise _Held(latest)
        return True

    def _replaces(self, dead: Holder) -> bool:
        """Several jobs may have watched it expire, so a second lease lets one at a time try."""
        turn = Lease(f"{self._url}.next")
        try:
            if _read_holder(self._url) != dead:
                return False
            files.write_bytes(self._url, self._next_beat())
            return True
        finally:
            turn.release()

    def _next_beat(self) -> bytes:
        self._beats += 1
        return json.dumps({**_identity(), "token": self._token, "beat": self._beats}).encode()

    def _keep_alive(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            # The next save confirms the lease itself, and reports what is wrong.
            with contextlib.suppress(SeqtrainError):
                self.confirm()
                files.write_bytes(self._url, self._next_beat())

    def confirm(self) -> None:
        holder = _read_holder(self._url)
        if holder and holder.get("token") != self._token:
            self._released.set()
            self._successor = holder
        if self._successor is not None:
            raise _taken_over(self._url, self._successor)

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(SeqtrainError):
            self.confirm()
            files.remove(self._url)


def _identity() -> Holder:
    return {"host": socket.gethostname(), "pid": os.getpid()}


def _parse(content: bytes) -> Holder:
    try:
        holder = json.loads(content)
    except ValueError:
        return {}
    return holder if isinstance(holder, dict) else {}


def _describe(holder: Holder) -> str:
    return f"another job (process {holder.get('pid', '?')} on {holder.get('host', '?')})"


def _read_holder(url: files.Location) -> Holder | None:
    try:
        return _parse(files.read_bytes(url))
    except InputError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise


def _taken_over(url: str, holder: Holder) -> RunError:
    return RunError(
        f"{_describe(holder)} has taken over this save directory, so nothing more is saved here.",
        "Give each job a --save-dir of its own.",
        os.path.dirname(url),
    )
