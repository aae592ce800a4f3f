"""The lock on a save directory. It keeps a second job out, and does not outlast a dead one."""

import contextlib
import errno
import json
import logging
import os
import secrets
import socket
import threading
import time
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
_NO_FILE_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock(Protocol):
    def confirm(self) -> None:
        """Raise RunError if another job has taken the directory since."""

    def release(self) -> None: ...


def lock_directory(directory: str) -> Lock:
    """Take the directory, or raise InputError naming the job that has it."""
    url = files.join(directory, LOCK_NAME)
    if not files.is_remote(directory):
        with files.writing(directory):
            try:
                return LocalLock(url)
            except OSError as error:
                if error.errno not in _NO_FILE_LOCKS:
                    raise
    return Lease(url)


class LocalLock:
    """The kernel's lock, which ends with the process however that ends. Its file names the job."""

    def __init__(self, url: str) -> None:
        self._url, self._path = url, files.local_path(url)
        try:
            self._acquire(GRACE_SECONDS)
        except filelock.Timeout:
            raise _in_use(url, _read_holder(url) or {}) from None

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
        self._successor: dict[str, Any] | None = None
        self._released = threading.Event()
        self._wait_for_expiry()
        self._write()
        self._thread = threading.Thread(target=self._keep_alive, name="lease", daemon=True)
        self._thread.start()

    def _wait_for_expiry(self) -> None:
        holder = _read_holder(self._url)
        if not holder:
            return
        timeout = BEAT_SECONDS * SILENT_BEATS
        logger.info("watching for up to %g s whether %s is alive", timeout, _describe(holder))
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 3)
            latest = _read_holder(self._url)
            if latest is None:
                return
            if latest != holder:
                raise _in_use(self._url, latest)

    def _write(self) -> None:
        self._beats += 1
        holder = {**_identity(), "token": self._token, "beat": self._beats}
        files.write_bytes(self._url, json.dumps(holder).encode())

    def _keep_alive(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            # The next save confirms the lease itself, and reports what is wrong.
            with contextlib.suppress(SeqtrainError):
                self.confirm()
                self._write()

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


def _identity() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid()}


def _parse(content: bytes) -> dict[str, Any]:
    try:
        holder = json.loads(content)
    except ValueError:
        return {}
    return holder if isinstance(holder, dict) else {}


def _describe(holder: dict[str, Any]) -> str:
    return f"another job (process {holder.get('pid', '?')} on {holder.get('host', '?')})"


def _in_use(url: str, holder: dict[str, Any]) -> InputError:
    return InputError(
        f"{_describe(holder)} is running in this save directory.",
        "Stop that job, or choose another --save-dir.",
        os.path.dirname(url),
    )


def _read_holder(url: str) -> dict[str, Any] | None:
    try:
        return _parse(files.read_bytes(url))
    except InputError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise


def _taken_over(url: str, holder: dict[str, Any]) -> RunError:
    return RunError(
        f"{_describe(holder)} has taken over this save directory, so nothing more is saved here.",
        "Give each job a --save-dir of its own.",
        os.path.dirname(url),
    )
