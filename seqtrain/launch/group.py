"""The workers of a job as a process group on the host, with a heartbeat that finds dead ones."""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, Store

from seqtrain.errors import Interrupted, RunError, SeqtrainError
from seqtrain.launch.store import (
    FAILURE,
    Failure,
    Vigil,
    WorkersLost,
    append,
    as_ours,
    call_roll,
    clone,
    name_workers,
)
from seqtrain.launch.supervisor import exit_at_once

logger = logging.getLogger(__name__)

SILENT_SHARE = 0.8
"""Of the timeout, the part that a worker may be silent; in the rest the others wind up."""


class Heartbeat:
    """Two threads: one beats and listens, and one keeps time, since a lost store blocks the first.

    Each worker listens only to the next rank, so the store's load per worker is constant.
    Silence is counted in ticks, not by the clock: a job that was suspended as a whole lives on.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: float,
        on_tick: Callable[[Store], None],
        abandon: Callable[[SeqtrainError], object],
    ) -> None:
        self.failure: Failure | None = None
        self.failed = threading.Event()
        self.tick = min(1.0, timeout / 20)
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._on_tick, self._abandon = on_tick, abandon
        self._patience = SILENT_SHARE * timeout
        self._store_silence = 0.0
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=job, daemon=True) for job in (self._beat, self._keep_time)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self.tick)

    def hurry(self) -> None:
        """A connection broke, so a short silence is proof enough."""
        self._patience = min(self._patience, 5 * self.tick)

    def declare(self, store: Store, error: SeqtrainError) -> Failure:
        """Offer the cause of the job's end. The first to reach the store holds for all."""
        failure = Failure(error, self._rank)
        if self.failure is None:
            with suppress(DistError):
                failure = Failure.decode(store.compare_set(FAILURE, "", failure.encode()))
        return self._accept(failure)

    def lose_store(self) -> Failure:
        lost = WorkersLost([0], "is lost: the store on its host does not answer")
        return self._accept(Failure(lost, self._rank))

    def _accept(self, failure: Failure) -> Failure:
        self.failure = self.failure or failure
        self.failed.set()
        return self.failure

    def _beat(self) -> None:
        store, neighbour = self._store, (self._rank + 1) % self._size
        heard, silence, before = 0, 0.0, None
        try:
            while not self._stopped.wait(self.tick):
                store.add(f"beat/{self._rank}", 1)
                beats = store.add(f"beat/{neighbour}", 0)
                self._store_silence = 0.0
                if store.check([FAILURE]):
                    self._accept(Failure.decode(store.get(FAILURE)))
                elif beats != heard:
                    heard, silence, before = beats, 0.0, None
                else:
                    silence += self.tick
                    before = self._judge(neighbour, silence, before)
                self._on_tick(store)
        except DistError:
            self.lose_store()

    def _judge(self, neighbour: int, silence: float, before: list[int] | None) -> list[int] | None:
        """Two counts of everyone's beats, some way apart, name all the workers of a lost host."""
        if silence < self._patience / 2 or (before and silence < self._patience):
            return before
        counts = [self._store.add(f"beat/{rank}", 0) for rank in range(self._size)]
        if before is None:
            logger.warning(f"waiting for {name_workers([neighbour])}, silent for {silence:.0f} s")
            return counts
        if silent := [rank for rank in range(self._size) if counts[rank] == before[rank]]:
            self.declare(self._store, WorkersLost(silent, f"gave no sign for {silence:.0f} s"))
        return None

    def _keep_time(self) -> None:
        while self.failure is None:
            if self._stopped.wait(self.tick):
                return
            self._store_silence += self.tick
            if self._store_silence > SILENT_SHARE * self._timeout:
                self.lose_store()
        began = time.monotonic()
        while not self._stopped.wait(self.tick):
            if time.monotonic() - began >= self._grace(self.failure.error):
                self._abandon(self.failure.error)
                return

    def _grace(self, error: SeqtrainError) -> float:
        """Seconds to wind up. The leader gets the most, as it may be writing a checkpoint."""
        rest = (1 - SILENT_SHARE) * self._timeout - 2 * self.tick
        if self._rank != 0:
            return min(rest, 5.0)
        return rest if isinstance(error, WorkersLost) else self._timeout


# A meeting has no deadline of its own: the heartbeat calls it off when a worker is lost.
_FOREVER = timedelta(days=20)
_CALLED_OFF = b"-"


class StoreGroup:
    """One worker's place in a team. Building it waits for all; do the work inside `with`.

    An exception that leaves the block ends every worker with the same error. `abandon` must end
    the process: it is called, from another thread, when the job has failed and this worker stays
    blocked. `stall_seconds`, if positive, limits how long a live worker may keep a meeting waiting.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout_seconds: float,
        received_signal: Callable[[], int] = int,
        abandon: Callable[[SeqtrainError], object] = exit_at_once,
        stall_seconds: float = -1,
    ) -> None:
        self.rank, self.size = rank, size
        self._received_signal, self._stall_seconds = received_signal, stall_seconds
        self._timeout = timeout_seconds
        # A client serves one call at a time, so each thread that may block has its own.
        self.store = call_roll(clone(store), rank, size, Vigil(timeout_seconds, received_signal))
        self._meeting = 0
        self._last_meeting = time.monotonic()
        self._heartbeat = Heartbeat(
            clone(self.store), rank, size, timeout_seconds, self._watch_meeting, abandon
        )
        self._heartbeat.start()

    @property
    def failure(self) -> Failure | None:
        return self._heartbeat.failure

    def received_signal(self) -> int:
        return self._received_signal()

    def gather(self, value: Any) -> list[Any]:
        entries = self._meet([self.rank, value])
        if gone := [entry[0] for entry in entries if len(entry) == 1]:
            error = RunError(f"{name_workers(gone)} ended while the others went on.")
            raise self._heartbeat.declare(self.store, error).error
        return [value for _, value in entries]

    def _meet(self, entry: list[Any]) -> list[list[Any]]:
        """Four messages a worker, whatever their number. The last to come opens the door."""
        if self.failure:
            raise self.failure.error
        store, now = self.store, self._meeting
        try:
            append(store, f"{now}/entries", json.dumps(entry, separators=(",", ":")) + ",")
            if store.add(f"{now}/count", 1) == self.size:
                store.set(f"{now}/door", store.get(f"{now}/entries").decode())
                for key in ("entries", "count", "door"):  # everyone has left the meeting before
                    store.delete_key(f"{now - 1}/{key}")
            store.wait([f"{now}/door"], _FOREVER)
            entries = store.get(f"{now}/door")
            if entries == _CALLED_OFF:
                cause = Failure.decode(store.get(FAILURE)).error
                raise self._heartbeat.declare(store, cause).error
        except DistError:
            raise self._heartbeat.lose_store().error from None
        self._meeting, self._last_meeting = now + 1, time.monotonic()
        return sorted(json.loads(b"[" + entries[:-1] + b"]"), key=lambda entry: entry[0])

    def _watch_meeting(self, store: Store) -> None:
        """Runs on the heartbeat's thread, at every tick."""
        now = self._meeting
        if self.failure:
            self._call_off(store)
        elif 0 < self._stall_seconds < time.monotonic() - self._last_meeting:
            self._declare_stall(store, now)

    def _declare_stall(self, store: Store, meeting: int) -> None:
        came = store.get(f"{meeting}/entries") if store.check([f"{meeting}/entries"]) else b","
        late = sorted(set(range(self.size)) - {e[0] for e in json.loads(b"[" + came[:-1] + b"]")})
        if late:
            what = f"made no progress for {self._stall_seconds:g} s (--heartbeat-timeout)"
            self._heartbeat.declare(store, WorkersLost(late, what))

    def _call_off(self, store: Store) -> None:
        store.compare_set(f"{self._meeting}/door", "", _CALLED_OFF.decode())

    def __enter__(self) -> "StoreGroup":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None or (isinstance(error, Interrupted) and not self.failure):
                self._meet([self.rank])  # the leader may still be saving, and may yet fail to
            else:
                self._fail(error)
        finally:
            self._leave()

    def _fail(self, error: BaseException) -> None:
        """Tell the others, and raise the job's first failure if this one only follows from it."""
        if is_broken_connection(error):
            self._heartbeat.hurry()
            self._heartbeat.failed.wait(min(self._timeout, 15 * self._heartbeat.tick))
            error = RunError(f"{name_workers([self.rank])} lost touch with the others: {error}")
        cause = self._heartbeat.declare(self.store, as_ours(error, self.rank))
        with suppress(DistError):
            self._call_off(self.store)
        if isinstance(error, SeqtrainError):
            raise cause.error from None

    def _leave(self) -> None:
        """The store may go with the leader, so the leader gives the others time to read it."""
        cause = self.failure and self.failure.error
        lost = cause.ranks if isinstance(cause, WorkersLost) else []
        deadline = time.monotonic() + 3 * self._heartbeat.tick
        if self.rank == 0 or 0 not in lost:
            with suppress(DistError):
                left = self.store.add("left", 1)
                while self.rank == 0 and left < self.size - len(lost):
                    if time.monotonic() > deadline:
                        break
                    time.sleep(0.01)
                    left = self.store.add("left", 0)
        self._heartbeat.stop()


def is_broken_connection(error: BaseException) -> bool:
    """Gloo reports a peer's end as a plain RuntimeError that names its transport's source."""
    plain = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return plain or isinstance(error, DistError)
