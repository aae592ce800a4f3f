"""Ends a job whose workers are alive but wait for ever, as in a collective that is stuck.

A timeout on each collective cannot do that: it also runs while rank 0 saves. So each worker
publishes how long it has been waiting, and the job is stuck only when all of them are.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from torch.distributed import Store

from seqtrain.errors import RunError
from seqtrain.launch.failures import RESUME_ADVICE, WorkersLost

_FRAMES_LOCK = threading.Lock()


class StallMonitor:
    """A worker counts as waiting while its thread stays at one instruction inside `may_wait`.

    A step that is slow, or that torch.compile is working on, keeps moving through Python code.
    `straggler_timeout` limits how long a worker may keep the others waiting, and
    `collective_timeout` how long all may wait at once. Only a positive timeout applies.
    """

    def __init__(
        self, rank: int, size: int, collective_timeout: float, straggler_timeout: float
    ) -> None:
        self._rank, self._size, self._thread = rank, size, threading.get_ident()
        self._collective_timeout, self._straggler_timeout = collective_timeout, straggler_timeout
        self._depth = self._entries = 0
        self._last_position: object = None
        self._waited = 0.0

    @contextmanager
    def may_wait(self) -> Iterator[None]:
        self._entries += 1
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def check(self, store: Store, tick: float) -> RunError | None:
        """The heartbeat's thread calls this every `tick` seconds."""
        position, before = self._position(), self._waited
        self._waited = before + tick if position and position == self._last_position else 0.0
        self._last_position = position
        if self._waited != before:
            store.set(f"waited_ms/{self._rank}", str(round(1000 * self._waited)))

        if 0 < (limit := self._straggler_timeout) <= self._waited:
            late = [rank for rank in range(self._size) if _seconds_waited(store, rank) < limit / 2]
            symptom = f"made no progress for {limit:g} s (--heartbeat-timeout)"
            return WorkersLost(late or range(self._size), symptom)
        is_overdue = self._rank == 0 and 0 < (limit := self._collective_timeout) <= self._waited
        if is_overdue and all(_seconds_waited(store, rank) >= limit for rank in range(self._size)):
            return RunError(
                f"a collective is stuck: all workers have waited for {limit:g} s"
                " (--collective-timeout).",
                f"Check the devices and the network between the hosts. {RESUME_ADVICE}",
            )
        return None

    def _position(self) -> object:
        frame = _current_frame(self._thread)
        return (self._entries, frame.f_code, frame.f_lasti) if frame and self._depth else None


def _current_frame(thread: int) -> FrameType | None:
    """Pause the garbage collector, which can deadlock inside this call in early Python 3.11."""
    with _FRAMES_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames().get(thread)
        finally:
            if was_enabled:
                gc.enable()


def _seconds_waited(store: Store, rank: int) -> float:
    return store.add(f"waited_ms/{rank}", 0) / 1000
