import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.data.batch import Shape, concatenate, filler, source_side, split_rows
from seqtrain.data.sampler import load_steps
from tests.data.corpora import MODES, VOCABULARY, dataset_of, groups, pair_lengths, sampler, unpack
from tests.model.pairs import padded

small = st.integers(1, 4)
modes = st.sampled_from(list(MODES.values()))
ALONE = {"start": 0, "world_size": 1, "ranks": range(1), "update_freq": 1}


def numbers(batch):
    return [number for number, _, _ in unpack(batch)]


@given(pair_lengths, modes, small, small, st.integers(0, 3), st.integers(0, 3))
def test_workers_take_the_batches_round_robin(lengths, mode, workers, freq, start, ahead):
    batches = sampler(dataset_of(lengths), **mode).batches(1)
    how = {"start": start, "world_size": workers, "update_freq": freq, "ahead": ahead}
    taken, position = [], start
    for step in zip(
        *(load_steps(batches, ranks=range(r, r + 1), **how) for r in range(workers)), strict=True
    ):
        position = min(position + workers * freq, len(batches))
        assert {worker.end for worker in step} == {position}
        assert len(step[0].batches) <= freq
        for one_round in zip(*(worker.batches for worker in step), strict=True):
            taken += [numbers(batch) for (batch,) in one_round]
    wanted = groups(batches)[start:]
    assert taken == wanted + [[]] * (-len(wanted) % workers)


@given(pair_lengths, modes, small)
def test_hosts_of_one_program_agree_on_each_rounds_shape(lengths, mode, freq):
    made = sampler(dataset_of(lengths), static=True, **mode)
    batches, start = made.batches(1), 0
    how = {"start": 0, "world_size": 4, "update_freq": freq, "ahead": 1}
    hosts = (load_steps(batches, ranks=ranks, **how) for ranks in (range(2), range(2, 4)))
    for first, second in zip(*hosts, strict=True):
        taken = []
        for here, there in zip(first.batches, second.batches, strict=True):
            (shape,) = {batch.shape for batch in here + there}
            assert shape in made.shapes and len(here) == len(there) == 2
            taken += filter(None, map(numbers, here + there))
        assert sorted(taken) == sorted(groups(batches)[start : start + 4 * freq])
        start = first.end
    assert start == len(batches)


class WatchedBatches:
    def __init__(self):
        self.built = [threading.Event() for _ in range(9)]

    def __len__(self):
        return len(self.built)

    def batch(self, index):
        self.thread = threading.current_thread()
        self.built[index].set()
        if index == 8:
            raise OSError("the disk is gone")


def test_batches_are_prepared_ahead_by_a_thread_that_ends_on_closing():
    batches = WatchedBatches()
    coming = load_steps(batches, ahead=3, **ALONE)
    next(coming)
    assert batches.built[3].wait(60)
    coming.close()
    assert not batches.built[4].is_set() and not batches.thread.is_alive()


def test_a_failure_while_preparing_reaches_the_loop():
    with pytest.raises(OSError, match="disk"):
        list(load_steps(WatchedBatches(), ahead=3, **ALONE))


def test_a_filler_is_all_padding():
    batch = filler(Shape(2, 3, 4), VOCABULARY)
    assert batch.shape == (2, 3, 4) and unpack(batch) == []


def test_rows_split_and_join_again():
    (batch,) = padded([([5, 2], [8, 2]), ([2], [9, 9, 2]), ([6, 7, 2], [2])])
    assert batch.target.tokens.tolist() == [[2, 8, 1], [2, 9, 9], [2, 1, 1]]
    assert batch.labels.dtype == batch.source.segments.dtype == torch.int32
    halves = split_rows(batch)
    assert [numbers(half) for half in halves] == [[0, 1], [2]]
    assert unpack(concatenate(halves)) == unpack(batch)


def test_sources_alone_pad_up_to_a_size_and_never_down():
    assert source_side([[5, 2], [2]], 1).tokens.tolist() == [[5, 2], [1, 2]]
    side = source_side([[5, 2]], 1, length=3, left_pad=False)
    assert side.tokens.tolist() == [[5, 2, 1]]
    with pytest.raises(ValueError, match="do not fit"):
        source_side([[5, 2]], 1, length=1)
