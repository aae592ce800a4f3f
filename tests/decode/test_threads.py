import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, current_thread

import pytest
import torch

from seqtrain.decode.generator import in_two_lanes
from tests.support.decoding import threads

PATIENCE = 60


def test_two_items_run_at_once_on_half_of_the_threads_and_others_keep_theirs():
    both = Barrier(2, timeout=PATIENCE)

    def work(item, abandoned):
        both.wait()
        with ThreadPoolExecutor(1) as bystander:
            return item, torch.get_num_threads(), bystander.submit(torch.get_num_threads).result()

    with threads(5):
        assert list(in_two_lanes(work, range(30))) == [(item, 2, 5) for item in range(30)]
        assert torch.get_num_threads() == 5


@pytest.mark.parametrize(
    ("count", "items", "autocast"), [(1, 4, False), (2, 1, False), (2, 4, True)]
)
def test_where_lanes_do_not_suit_the_caller_does_the_work(count, items, autocast):
    with threads(count), torch.autocast("cpu", enabled=autocast):
        workers = list(in_two_lanes(lambda *_: current_thread(), range(items)))
    assert workers == [current_thread()] * items


def test_a_failure_reaches_the_caller_and_calls_off_the_rest():
    both, called_off = Barrier(2, timeout=PATIENCE), []

    def work(item, abandoned):
        if item < 2:
            both.wait()
        if item == 0:
            raise ValueError
        called_off.append(abandoned.wait(PATIENCE))

    with threads(2), pytest.raises(ValueError):
        list(in_two_lanes(work, itertools.count()))
    assert called_off in ([True], [True, True])
