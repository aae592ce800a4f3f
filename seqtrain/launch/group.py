"""The workers of a job as a process group on the host: all-gather, requests, and a common exit.

The all-gather uses the store, not gloo. Nothing can cancel a gloo collective that waits for a
frozen worker, so the others could only be killed, and would not finish the record.
"""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch.distributed import DistError, Store

from seqtrain.errors import Interrupted, RunError, SeqtrainError
from seqtrain.launch.failures import Failure, error_of_exception, lost_ranks, name_workers
from seqtrain.launch.heartbeat import Heartbeat
from seqtrain.launch.rendezvous import FAILURE_KEY, FOREVER, append, clone, rendezvous
from seqtrain.launch.requests import RequestChannel
from seqtrain.launch.signals import exit_at_once
from seqtrain.launch.stalls import StallMonitor

_CANCELLED = "cancelled"


class StoreGroup:
    """One worker's process group. Building it waits for all workers; do the work inside `with`.

    An exception that leaves the block ends every worker with the same error. If the job has failed
    and this worker stays blocked, another thread calls `abort`, which must get its process ended.
    `stall_timeout`, if positive, limits how long a live worker may keep the others waiting, and
    `collective_timeout` how long all may wait at once.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: float,
        *,
        stall_timeout: float = -1,
        collective_timeout: float = -1,
        received_signal: Callable[[], int] = lambda: 0,
        abort: Callable[[SeqtrainError], object] = exit_at_once,
    ) -> None:
        self.rank, self.size = rank, size
        self._received_signal = received_signal
        # A client serves one call at a time, so each thread that may block has its own.
        self.store = rendezvous(clone(store), rank, size, timeout, received_signal)
        self._round = 0
        self._requests = RequestChannel(self.store, size)
        self._stalls = StallMonitor(rank, size, collective_timeout, stall_timeout)
        self._heartbeat = Heartbeat(clone(self.store), rank, size, timeout, self._on_tick, abort)
        self._heartbeat.start()

    @property
    def failure(self) -> Failure | None:
        return self._heartbeat.failure

    def received_signal(self) -> int:
        return self._received_signal()

    def gather(self, value: Any) -> list[Any]:
        values = self._exchange([value])
        if finished := [rank for rank in range(self.size) if not values[rank]]:
            error = RunError(f"{name_workers(finished)} ended while the others went on.")
            raise self._heartbeat.report(self.store, error).error
        return [values[rank][0] for rank in range(self.size)]

    def poll(self, request: Any) -> list[Any]:
        if self.failure:
            raise self.failure.error
        try:
            return self._requests.poll(request)
        except DistError:
            raise self._heartbeat.report_lost_store().error from None

    def may_wait(self) -> AbstractContextManager[None]:
        return self._stalls.may_wait()

    def __enter__(self) -> "StoreGroup":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None or (isinstance(error, Interrupted) and not self.failure):
                self._exchange([])  # rank 0 may still be saving, and that can fail
            else:
                self._fail(error)
        finally:
            self._leave()

    def _exchange(self, own: list[Any]) -> dict[int, list[Any]]:
        """A barrier that returns each rank's list: one value, or none if the worker has finished.

        A worker makes the same few requests whatever the size of the group.
        """
        if self.failure:
            raise self.failure.error
        store, current = self.store, self._round
        try:
            append(store, f"{current}/values", json.dumps([self.rank, own]) + "\n")
            if store.add(f"{current}/arrived", 1) == self.size:
                store.set(f"{current}/state", "complete")
                for key in ("values", "arrived", "state"):  # every worker has read them by now
                    store.delete_key(f"{current - 1}/{key}")
            with self.may_wait():  # the heartbeat cancels this when the job fails
                store.wait([f"{current}/state"], FOREVER)
            state, lines = store.multi_get([f"{current}/state", f"{current}/values"])
            if state.decode() == _CANCELLED:
                cause = Failure.decode(store.get(FAILURE_KEY)).error
                raise self._heartbeat.report(store, cause).error
        except DistError:
            raise self._heartbeat.report_lost_store().error from None
        self._round += 1
        return dict(map(json.loads, lines.splitlines()))

    def _on_tick(self, store: Store) -> None:
        """Runs on the heartbeat's thread."""
        if self.failure:
            self._cancel_barrier(store)
        elif stall := self._stalls.check(store, self._heartbeat.tick):
            self._heartbeat.report(store, stall)
        else:
            self._requests.look_for_requests(store)

    def _cancel_barrier(self, store: Store) -> None:
        store.compare_set(f"{self._round}/state", "", _CANCELLED)

    def _fail(self, error: BaseException) -> None:
        """Tell the others, and raise the job's first failure if this one only follows from it."""
        if _is_broken_connection(error):
            self._heartbeat.wait_for_failure()
            worker = name_workers([self.rank])
            error = RunError(f"{worker} lost its connection to the others: {error}")
        failure = self._heartbeat.report(self.store, error_of_exception(error, self.rank))
        with suppress(DistError):
            self._cancel_barrier(self.store)
        if isinstance(error, SeqtrainError):  # a bug keeps its own traceback
            raise failure.error from None

    def _leave(self) -> None:
        """The store may close when rank 0 exits, so rank 0 gives the others time to read it."""
        lost = lost_ranks([self.failure.error] if self.failure else [])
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


def _is_broken_connection(error: BaseException) -> bool:
    """Gloo reports a peer's exit as a plain RuntimeError that names its transport's source file."""
    from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return from_gloo or isinstance(error, DistError)
