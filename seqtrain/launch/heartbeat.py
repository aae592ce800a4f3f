"""Finds dead and frozen workers on any host, and gives all workers the same failure.

torch's `monitored_barrier` cannot replace this. It mistakes a slow worker for a dead one, tells
only rank 0 which worker that is, and checks nothing while a worker is inside a collective.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from torch.distributed import DistError, Store

from seqtrain.errors import SeqtrainError
from seqtrain.launch.failures import Failure, WorkersLost, name_workers
from seqtrain.launch.rendezvous import FAILURE_KEY, read_failure

logger = logging.getLogger(__name__)

_SILENT_FRACTION = 0.8
"""A worker may be silent for this fraction of the timeout. The rest is for the others to exit."""


class Heartbeat:
    """One thread sends and checks beats. A second one notices when a lost store blocks it.

    Each worker checks only the next rank, so the store's load per worker is constant. Silence is
    counted in ticks, not by the clock, so that a job survives being suspended as a whole.
    `on_tick` runs on the first thread. `abort` is called if the job has failed and `stop` has not
    followed within a grace period.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: float,
        on_tick: Callable[[Store], None],
        abort: Callable[[SeqtrainError], object],
    ) -> None:
        self.failure: Failure | None = None
        self.tick = min(1.0, timeout / 20)
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._on_tick, self._abort = on_tick, abort
        self._next_rank = (rank + 1) % size
        self._max_silence = _SILENT_FRACTION * timeout
        self._store_silence = 0.0
        self._beats_at_warning: list[int] | None = None
        self._failed, self._stopped = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=loop, daemon=True) for loop in (self._beat, self._keep_time)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self.tick)

    def wait_for_failure(self) -> None:
        """After a broken connection, a short silence is enough to name the lost worker."""
        self._max_silence = min(self._max_silence, 5 * self.tick)
        self._failed.wait(15 * self.tick)

    def report(self, store: Store, error: SeqtrainError) -> Failure:
        """Report an error, and return the first failure that any worker wrote to the store."""
        failure = Failure(error, self._rank)
        if self.failure is None:
            with suppress(DistError):
                failure = Failure.decode(store.compare_set(FAILURE_KEY, "", failure.encode()))
        return self._set_failure(failure)

    def report_lost_store(self) -> Failure:
        lost = WorkersLost([0], "is lost: the store on its host does not answer")
        return self._set_failure(Failure(lost, self._rank))

    def _set_failure(self, failure: Failure) -> Failure:
        self.failure = self.failure or failure
        self._failed.set()
        return self.failure

    def _beat(self) -> None:
        store = self._store
        last_beats, silence = 0, 0.0
        try:
            while not self._stopped.wait(self.tick):
                store.add(f"beats/{self._rank}", 1)
                beats = self._beats_of(self._next_rank)
                self._store_silence = 0.0
                if store.check([FAILURE_KEY]):
                    self._set_failure(read_failure(store))
                elif beats != last_beats:
                    last_beats, silence = beats, 0.0
                    self._beats_at_warning = None
                else:
                    silence += self.tick
                    self._check_silence(silence)
                self._on_tick(store)
        except DistError:
            self.report_lost_store()

    def _check_silence(self, silence: float) -> None:
        """Compare all ranks' beats at half the limit and at the limit, to name every lost rank."""
        before, ranks = self._beats_at_warning, range(self._size)
        if before is None and silence >= self._max_silence / 2:
            self._beats_at_warning = [self._beats_of(rank) for rank in ranks]
            worker = name_workers([self._next_rank])
            logger.warning(f"waiting for {worker}, silent for {silence:.0f} s")
        elif before is not None and silence >= self._max_silence:
            self._beats_at_warning = None
            if silent := [rank for rank in ranks if self._beats_of(rank) == before[rank]]:
                error = WorkersLost(silent, f"sent no heartbeat for {silence:.0f} s")
                self.report(self._store, error)

    def _beats_of(self, rank: int) -> int:
        return self._store.add(f"beats/{rank}", 0)

    def _keep_time(self) -> None:
        while self.failure is None:
            if self._stopped.wait(self.tick):
                return
            self._store_silence += self.tick
            if self._store_silence > _SILENT_FRACTION * self._timeout:
                self.report_lost_store()
        error = self.failure.error
        deadline = time.monotonic() + self._grace_period(error)
        while not self._stopped.wait(self.tick):
            if time.monotonic() >= deadline:
                self._abort(error)
                return

    def _grace_period(self, error: SeqtrainError) -> float:
        """Return the seconds allowed for exiting. Rank 0 gets more, as it may be saving."""
        rest = (1 - _SILENT_FRACTION) * self._timeout - 2 * self.tick
        if self._rank != 0:
            return min(rest, 5.0)
        return rest if isinstance(error, WorkersLost) else self._timeout
