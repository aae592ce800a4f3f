"""The process group through which workers gather values, send requests and exit together.

The all-gather uses the store, not gloo. Nothing can cancel a gloo collective that waits for a
frozen worker, so the others could only be killed, and would not finish the metrics file.
"""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch.distributed import DistError, Store

from seqtrain.config.devices import DistributedOptions
from seqtrain.errors import Interrupted, RunError, SeqtrainError
from seqtrain.launch.failures import Failure, error_from_exception, lost_ranks, name_workers
from seqtrain.launch.heartbeat import Heartbeat
from seqtrain.launch.rendezvous import (
    FOREVER,
    Address,
    append,
    clone,
    connect,
    read_failure,
    rendezvous,
)
from seqtrain.launch.requests import RequestChannel
from seqtrain.launch.signals import exit_at_once
from seqtrain.launch.stalls import StallMonitor

_CANCELLED = "cancelled"


class StoreGroup:
    """One worker's process group. The constructor waits for all workers to join.

    An exception that leaves the `with` block ends every worker with the same error. If the job has
    failed and this worker stays blocked, another thread calls `abort`, which must end its process.
    `StallMonitor` explains the two optional timeouts.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: float,
        *,
        straggler_timeout: float = -1,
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
        self._stalls = StallMonitor(rank, size, collective_timeout, straggler_timeout)
        self._heartbeat = Heartbeat(clone(self.store), rank, size, timeout, self._on_tick, abort)

    @property
    def failure(self) -> Failure | None:
        return self._heartbeat.failure

    def received_signal(self) -> int:
        return self._received_signal()

    def gather(self, value: Any) -> list[Any]:
        values = self._exchange([value])
        if finished := [rank for rank in range(self.size) if not values[rank]]:
            error = RunError(f"{name_workers(finished)} ended before the other workers.")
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
                self._exchange([])  # Rank 0 may still be saving, and the save can fail.
            else:
                self._fail(error)
        finally:
            self._leave()

    def _exchange(self, values: list[Any]) -> dict[int, list[Any]]:
        """Wait for all workers and return each rank's list, which is empty if it has finished.

        A worker makes the same number of calls to the store, whatever the size of the group.
        """
        if self.failure:
            raise self.failure.error
        store, current = self.store, self._round
        try:
            append(store, f"{current}/values", json.dumps([self.rank, values]) + "\n")
            if store.add(f"{current}/arrived", 1) == self.size:
                store.set(f"{current}/state", "complete")
                for key in ("values", "arrived", "state"):  # Every worker has read these by now.
                    store.delete_key(f"{current - 1}/{key}")
            with self.may_wait():  # The heartbeat cancels this wait if the job fails.
                store.wait([f"{current}/state"], FOREVER)
            state, lines = store.multi_get([f"{current}/state", f"{current}/values"])
            if state.decode() == _CANCELLED:
                raise self._heartbeat.report(store, read_failure(store).error).error
        except DistError:
            raise self._heartbeat.report_lost_store().error from None
        self._round += 1
        return dict(map(json.loads, lines.splitlines()))

    def _on_tick(self, store: Store) -> None:
        """The heartbeat's thread calls this."""
        if self.failure:
            self._cancel_barrier(store)
        elif stall := self._stalls.check(store, self._heartbeat.tick):
            self._heartbeat.report(store, stall)
        else:
            self._requests.look_for_requests(store)

    def _cancel_barrier(self, store: Store) -> None:
        store.compare_set(f"{self._round}/state", "", _CANCELLED)

    def _fail(self, error: BaseException) -> None:
        """Report an error to the other workers, and raise the job's first failure."""
        if _is_broken_connection(error):
            self._heartbeat.wait_for_failure()
            worker = name_workers([self.rank])
            error = RunError(f"{worker} lost its connection to the others: {error}")
        failure = self._heartbeat.report(self.store, error_from_exception(error, self.rank))
        with suppress(DistError):
            self._cancel_barrier(self.store)
        if isinstance(error, SeqtrainError):  # A bug keeps its own traceback.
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


def join_group(
    address: Address,
    rank: int,
    size: int,
    options: DistributedOptions,
    received_signal: Callable[[], int],
    abort: Callable[[SeqtrainError], object],
) -> StoreGroup:
    return StoreGroup(
        connect(address, options.distributed_timeout, received_signal),
        rank,
        size,
        options.distributed_timeout,
        straggler_timeout=options.heartbeat_timeout,
        collective_timeout=options.collective_timeout,
        received_signal=received_signal,
        abort=abort,
    )


def _is_broken_connection(error: BaseException) -> bool:
    """Gloo reports a peer's exit as a plain RuntimeError that names its transport's source file."""
    from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return from_gloo or isinstance(error, DistError)
