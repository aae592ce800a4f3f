"""Looking at a worker's thread must not freeze its process."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from seqtrain.launch.stalls import StallMonitor
from tests.launch.forks import Fork


class Garbage:
    """A cycle that releases the GIL when it is collected, as a tensor does."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0001)


def check_often(rank):
    monitor, store = StallMonitor(rank, 4, -1, -1), HashStore()
    with monitor.may_wait():
        for _ in range(200):
            Garbage()
            monitor.check(store, tick=1)


def check_on_four_threads(_words):
    for threshold in range(1, 8):  # One of these starts a collection at the worst moment.
        gc.set_threshold(threshold)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check_often, range(4)))
    assert gc.isenabled()


@pytest.mark.slow
def test_replicas_in_one_process_can_be_checked_while_garbage_is_collected(tmp_path):
    with Fork(tmp_path / "out", check_on_four_threads, []) as fork:
        fork.output(0)
