"""Locks that keep a second job out of a save directory, a cache or an output.

A lock is a FileLock where the file system has locks, and a lease elsewhere, as in a bucket. A dead
job's lock does not keep the next job out.
"""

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
from collections.abc import Iterator
from typing import Any

from seqtrain.errors import InputError, RunError, SeqtrainError
from seqtrain.io import files, remote
from seqtrain.io.nested import parse_json

logger = logging.getLogger(__name__)

LOCK_NAME = ".seqtrain.lock"
GRACE_SECONDS = 2.0
"""The processes of a killed job get this long to release a file lock."""
BEAT_SECONDS = 3.0
"""A lease is renewed at this interval."""
SILENT_BEATS = 5
"""A lease that misses this many renewals belongs to a dead job."""
_ENOTSUPP = 524  # This is the kernel's internal code, which Cray's DVS passes on.
_NO_FILE_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)

Holder = dict[str, Any]
"""The content of a lock file, which names the host and the process that hold it."""


class _HeldByAnotherJob(Exception):
    def __init__(self, holder: Holder, advice: str = "") -> None:
        self.job, self.advice = _describe(holder), advice


class LocalLock:
    """The kernel's lock, which ends with the process however the process ends."""

    def __init__(self, url: str) -> None:
        self._url, self._path = url, files.local_path(url)
        if not self._acquire(GRACE_SECONDS):
            holder, advice = _read_holder(url) or {}, ""
            if holder.get("host") not in (None, socket.gethostname()):
                advice = f" If that host is down, its lock has outlived it: delete {url}."
            raise _HeldByAnotherJob(holder, advice)

    def confirm(self) -> None:
        """Raise RunError if the lock file was deleted and another job has locked it since."""
        with files.writing(self._path):
            if not self._is_in_place():
                deleted_lock = self._lock
                if not self._acquire(timeout=0):
                    raise _takeover_error(self._url, _read_holder(self._url) or {})
                deleted_lock.release()

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_in_place():
                self._path.unlink()
        self._lock.release()

    def _acquire(self, timeout: float) -> bool:
        import filelock  # It is slow to import, and --help imports this module.

        # A save confirms the lock from another thread. A soft lock would outlive a killed job.
        lock = filelock.FileLock(
            self._path, thread_local=False, fallback_to_soft=False, on_acquired=self._write_holder
        )
        try:
            lock.acquire(timeout)
        except filelock.Timeout:
            return False
        self._lock = lock
        return True

    def _write_holder(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, _this_holder())
        self._locked_file = os.fstat(descriptor)
        with contextlib.suppress(OSError):  # Whoever may write in this folder must be able to lock.
            writers = self._path.parent.stat().st_mode & 0o022
            os.fchmod(descriptor, self._locked_file.st_mode & 0o777 | writers | writers << 1)

    def _is_in_place(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(self._locked_file, self._path.stat())
        return False


class Lease:
    """A lock for stores that have none: a file that its holder keeps rewriting.

    A new job watches whether the file changes, so the hosts' clocks need not agree. A holder that
    was only stalled finds another job's token there before its next save, and stops.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._token = secrets.token_hex(8)
        self._beats = 0
        self._successor: Holder | None = None
        self._released = threading.Event()
        self._acquire()
        self._thread = threading.Thread(target=self._keep_alive, name="lease", daemon=True)
        self._thread.start()

    def confirm(self) -> None:
        """Raise RunError if another job has taken over the lease."""
        holder = _read_holder(self._url)
        if holder and holder.get("token") != self._token:
            self._released.set()
            self._successor = holder
        if self._successor is not None:
            raise _takeover_error(self._url, self._successor)

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(SeqtrainError):
            self.confirm()
            files.remove(self._url)

    def _acquire(self) -> None:
        while not self._create():
            holder = _read_holder(self._url)
            if holder is None:
                continue
            if holder.get("token") == self._token:  # We created it, but the reply was lost.
                return
            if self._wait_for_expiry(holder) and self._take_over(holder):
                return

    def _create(self) -> bool:
        """Create the file unless it exists. Of two calls at once, only one returns True."""
        with files.writing(self._url), contextlib.suppress(FileExistsError):
            if files.is_remote(self._url):
                remote.create(self._url, self._next_beat())
            else:
                with files.local_path(self._url).open("xb") as file:
                    file.write(self._next_beat())
            return True
        return False

    def _wait_for_expiry(self, holder: Holder) -> bool:
        """Return True if the lease expires, and False if it is released. Raise if it is renewed."""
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
                raise _HeldByAnotherJob(latest)
        return True

    def _take_over(self, dead_holder: Holder) -> bool:
        """Several jobs may have seen the lease expire, so a second lease lets one try at a time."""
        turn = Lease(f"{self._url}.next")
        try:
            if _read_holder(self._url) != dead_holder:
                return False
            files.write_bytes(self._url, self._next_beat())
            return True
        finally:
            turn.release()

    def _next_beat(self) -> bytes:
        self._beats += 1
        return _this_holder(token=self._token, beat=self._beats)

    def _keep_alive(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            # The next save confirms the lease itself, and reports what is wrong.
            with contextlib.suppress(SeqtrainError):
                self.confirm()
                files.write_bytes(self._url, self._next_beat())


Lock = LocalLock | Lease


def lock_directory(directory: str, flag: str = "--save-dir") -> Lock:
    """Lock a save directory, or raise an InputError that names the job that holds it."""
    try:
        return _acquire(files.join(directory, LOCK_NAME), directory)
    except _HeldByAnotherJob as held:
        remedy = f"Stop that job, or choose another {flag}.{held.advice}"
        problem = f"{held.job} is running in this save directory."
        raise InputError(problem, remedy, directory) from None


@contextlib.contextmanager
def lock_output(url: str, *, wait: bool = False, shown_as: str | None = None) -> Iterator[None]:
    """Lock a file or a folder from beside it, and remove what killed writers of it left there.

    If another job holds the lock, either wait or raise an InputError that names `shown_as`.
    """
    folder, name = posixpath.split(url.rstrip("/"))
    lock, shown_as, has_waited = None, shown_as or url, False
    while lock is None:
        try:
            lock = _acquire(files.join(folder, files.hidden_name(name) + LOCK_NAME), shown_as)
        except _HeldByAnotherJob as held:
            if not wait:
                remedy = f"Wait for that job, or write somewhere else.{held.advice}"
                raise InputError(f"{held.job} is writing here.", remedy, shown_as) from None
            if not has_waited:
                logger.info("waiting for %s, which writes %s.%s", held.job, shown_as, held.advice)
            has_waited = True
    try:
        if not files.is_remote(url):
            files.remove_partials(files.local_path(url))
        yield
    finally:
        lock.release()


def _acquire(url: str, shown_as: str) -> Lock:
    if not files.is_remote(url):
        with files.writing(shown_as):
            try:
                return LocalLock(url)
            except OSError as error:
                if error.errno not in _NO_FILE_LOCKS:
                    raise
    return Lease(url)


def _this_holder(**details: Any) -> bytes:
    return json.dumps({"host": socket.gethostname(), "pid": os.getpid(), **details}).encode()


def _read_holder(url: str) -> Holder | None:
    """Return None if the lock file is missing, and no keys if its content is unreadable."""
    try:
        holder = parse_json(files.read_bytes(url))
    except ValueError:
        return {}
    except InputError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
    return holder if isinstance(holder, dict) else {}


def _describe(holder: Holder) -> str:
    return f"another job (process {holder.get('pid', '?')} on {holder.get('host', '?')})"


def _takeover_error(url: str, holder: Holder) -> RunError:
    return RunError(
        f"{_describe(holder)} has taken over this save directory, so nothing more is saved here.",
        "Give each job a --save-dir of its own.",
        os.path.dirname(url),
    )
