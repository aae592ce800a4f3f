import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, current_thread

import pytest
import torch

from seqtrain.decode.generator import map_on_two_threads
from tests.support.decoding import threads

PATIENCE = 60


def test_two_items_run_at_once_on_half_of_the_threads_and_others_keep_theirs():
    both = Barrier(2, timeout=PATIENCE)

    def work(item, cancelled):
        both.wait()
        with ThreadPoolExecutor(1) as bystander:
            return item, torch.get_num_threads(), bystander.submit(torch.get_num_threads).result()

    with threads(5):
        assert list(map_on_two_threads(work, range(30))) == [(item, 2, 5) for item in range(30)]
        assert torch.get_num_threads() == 5


@pytest.mark.parametrize(
    ("count", "items", "autocast"), [(1, 4, False), (2, 1, False), (2, 4, True)]
)
def test_where_two_threads_do_not_suit_the_caller_does_the_work(count, items, autocast):
    with threads(count), torch.autocast("cpu", enabled=autocast):
        workers = list(map_on_two_threads(lambda *_: current_thread(), range(items)))
    assert workers == [current_thread()] * items


@pytest.mark.parametrize("count", [2, 6, 8, 19])
def test_items_of_rising_cost_start_from_the_back_and_come_out_in_order(count):
    started, both = [], Barrier(2, timeout=PATIENCE)

    def work(item, cancelled):
        started.append(item)
        if item in started[:2]:
            both.wait()
        return item

    with threads(2):
        assert list(map_on_two_threads(work, range(count), ascending=True)) == list(range(count))
    last = min(count, 8) - 1
    assert set(started[:2]) == {last, last - 1}


def test_a_failure_reaches_the_caller_and_cancels_the_rest():
    both, outcomes = Barrier(2, timeout=PATIENCE), []

    def work(item, cancelled):
        if item < 2:
            both.wait()
        if item == 0:
            raise ValueError
        outcomes.append(cancelled.wait(PATIENCE))

    with threads(2), pytest.raises(ValueError):
        list(map_on_two_threads(work, itertools.count()))
    assert outcomes in ([True], [True, True])
