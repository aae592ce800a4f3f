"""The workers of a job, meeting on the host: alone, or through a torch.distributed store."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, Store

from seqtrain.backends.failures import Failure, WorkersLost, as_ours, name_workers
from seqtrain.backends.heartbeat import Heartbeat
from seqtrain.backends.signals import exit_at_once
from seqtrain.backends.store import FAILURE, Vigil, append, call_roll, clone
from seqtrain.errors import Interrupted, RunError, SeqtrainError

# A meeting has no deadline of its own: the heartbeat calls it off when a worker is lost.
_FOREVER = timedelta(days=20)
_CALLED_OFF = b"-"


class Solo:
    """A team of one."""

    rank = 0
    size = 1

    def __init__(self, received_signal: Callable[[], int] = int) -> None:
        self._received_signal = received_signal

    def gather(self, value: Any) -> list[Any]:
        return [json.loads(json.dumps(value))]

    def received_signal(self) -> int:
        return self._received_signal()


class StoreTeam:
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

    def __enter__(self) -> "StoreTeam":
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
