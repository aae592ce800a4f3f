import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.data import packing
from seqtrain.data.packing import packed_shape
from tests.data.corpora import caption_lengths, dataset_of, groups, pair_lengths, sampler


def checked_packing(lengths, room, seed=0):
    lengths = np.array(lengths).T
    packed = packing.pack(lengths, room, np.random.default_rng(seed))
    assert sorted(packed.order) == list(range(lengths.shape[1]))
    assert packed.rows[0] == 0 and set(np.diff(packed.rows)) <= {0, 1}
    for side in (0, 1):
        assert np.bincount(packed.rows, lengths[side, packed.order]).max() <= room[side]
    return packed


@given(pair_lengths, st.tuples(st.integers(24, 90), st.integers(24, 90)), st.integers(0, 99))
def test_rows_hold_every_pair_once_in_any_number_of_shards(lengths, room, seed):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_SHARD_SIZE": 7, "_POOL": 3, "_SHARDS_AT_ONCE": 3}.items():
            patch.setattr(packing, name, value)
        checked_packing(lengths, room, seed)


@pytest.mark.parametrize("length", [64, 128])
def test_rows_are_nearly_full(length):
    lengths = caption_lengths(6000)
    rows = checked_packing(lengths, (length, length)).row_count
    assert lengths[:, 1].sum() / (rows * length) > 0.98


def test_the_pairs_of_a_batch_are_a_random_draw():
    lengths = caption_lengths(6000)
    made = sampler(dataset_of(lengths), pack=True, input_shapes=[[16, 64]])
    batches = groups(made.batches(1))[:-1]
    # A batch's mean, of length or of place in the corpus, strays no more than a random sample's.
    for values in (lengths[:, 1], np.arange(len(lengths))):
        scores = [
            (values[b].mean() - values.mean()) / values.std() * len(b) ** 0.5 for b in batches
        ]
        assert 0.6 < np.std(scores) < 1.3
    # Each holds short and long pairs alike.
    assert np.mean([lengths[b, 1].std() for b in batches]) > 0.95 * lengths[:, 1].std()
    next_epoch = {pair: i for i, batch in enumerate(groups(made.batches(2))) for pair in batch}
    assert all(len({next_epoch[pair] for pair in b}) > 0.5 * len(b) for b in batches)


@given(pair_lengths, st.integers(24, 700))
def test_the_chosen_shape_holds_the_longest_pair_within_max_tokens(lengths, tokens):
    lengths = np.array(lengths).T
    rows, *room = packed_shape(lengths, tokens)
    assert (lengths.max(axis=1) <= room).all()
    assert tokens - max(room) < rows * max(room) <= tokens
    assert room[0] % 8 == room[1] % 8 == 0


@pytest.mark.parametrize(
    ("lengths", "tokens", "shape"),
    [
        pytest.param(caption_lengths(2000), 2048, (32, 64, 64), id="a divisor is near"),
        pytest.param(caption_lengths(2000), 3584, (64, 56, 56), id="the shortest divides"),
        pytest.param([(24, 24)] * 100, 1024, (42, 24, 24), id="the divisor packs badly"),
        pytest.param([(20, 20)] * 100, 1024, (25, 40, 40), id="the shortest packs badly"),
        pytest.param([(32, 8)] * 100, 1024, (32, 32, 16), id="short targets"),
        pytest.param([(8, 32)] * 100, 1024, (32, 16, 32), id="short sources"),
    ],
)
def test_rows_are_the_shortest_that_pack_well(lengths, tokens, shape):
    assert packed_shape(np.array(lengths).T, tokens) == shape
