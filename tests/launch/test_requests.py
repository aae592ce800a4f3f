"""Requests, with the workers' calls to the store interleaved in any order."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import HashStore

from seqtrain.launch.requests import RequestChannel

STEPS = 60


class Interleaving:
    """A store that runs one worker at a time, and may turn to another before each call."""

    def __init__(self, size, seed):
        self.store, self._rng, self._running = HashStore(), random.Random(seed), list(range(size))
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._own = threading.local()
        self._turns[0].release()

    def begin(self, rank):
        self._own.rank = rank
        self._turns[rank].acquire()

    def switch(self):
        self._rng.choice([self._turns[rank] for rank in self._running]).release()
        self._turns[self._own.rank].acquire()

    def end(self):
        self._running.remove(self._own.rank)
        if self._running:
            self._turns[self._running[0]].release()

    def __getattr__(self, name):
        self.switch()
        return getattr(self.store, name)


@given(
    asks_from=st.lists(st.none() | st.integers(1, 6), min_size=2, max_size=4),
    lead=st.integers(1, 4),
    seed=st.integers(0, 1000),
)
def test_all_workers_get_each_request_at_one_step_however_far_apart_they_are(asks_from, lead, seed):
    size = len(asks_from)
    store, reached = Interleaving(size, seed), [0] * size

    def worker(rank):
        channel, returned, is_asking = RequestChannel(store, size), {}, asks_from[rank] is not None
        store.begin(rank)
        try:
            for step in range(1, STEPS):
                while step > min(reached) + lead:  # the device's queue is full
                    store.switch()
                if step % 3 == rank % 3:
                    channel.look_for_requests(store)
                request = rank if is_asking and step >= asks_from[rank] else None
                if requests := channel.poll(request):
                    returned[step] = requests
                    is_asking &= rank not in requests
                reached[rank] = step
        finally:
            reached[rank] = 1000
            store.end()
        return returned

    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(worker, range(size))
    assert others == [first] * (size - 1)
    asking = [rank for rank, step in enumerate(asks_from) if step is not None]
    assert sorted(itertools.chain(*first.values())) == asking
    if asking:
        assert min(first) <= min(asks_from[rank] for rank in asking) + 3 + 2 * lead + 1
    assert store.store.num_keys() <= 3
