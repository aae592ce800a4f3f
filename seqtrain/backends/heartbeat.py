"""Tells dead workers from slow ones, and ends a worker that is blocked on a dead one."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from torch.distributed import DistError, Store

from seqtrain.backends.failures import Failure, WorkersLost, name_workers
from seqtrain.backends.store import FAILURE
from seqtrain.errors import SeqtrainError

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
