"""A batch without its padding holds the same sentences, in spans that flash attention can take."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.config.data import BatchOptions
from seqtrain.data.batch import Batch, Side
from seqtrain.data.flat import flatten
from seqtrain.data.grouping import Dynamic
from seqtrain.parity.generated import wmt_like_lengths


def side_of(rows, width):
    """Left-padded. `rows` lists the lengths of each row's sentences."""
    side = Side(*torch.zeros(4, len(rows), width, dtype=torch.int32))
    for row, lengths in enumerate(rows):
        start = width - sum(lengths)
        for segment, length in enumerate(lengths, 1):
            own = row, slice(start, start := start + length)
            side.tokens[own] = torch.randint(4, 99, (length,))
            side.positions[own], side.segments[own] = torch.arange(length), segment
            side.sentences[own] = 100 * row + segment
    return side


def batch_of(rows, width):
    source, target = (side_of([[p[i] for p in row] for row in rows], width) for i in range(2))
    return Batch(source, target, target.tokens * 2)


pairs = st.tuples(st.integers(1, 20), st.integers(1, 20))


@given(
    st.lists(st.lists(pairs, max_size=3), min_size=1, max_size=40),
    st.booleans(),
    st.none() | st.integers(1, 5000),
)
def test_every_slot_is_in_one_span_and_every_sentence_is_a_span(rows, few_sizes, max_tokens):
    batch, sentences = batch_of(rows, 60), [pair for row in rows for pair in row]
    flat = flatten(batch, few_sizes=few_sizes, max_tokens=max_tokens)
    sizes = np.stack([np.diff(side.starts) for side in flat[:2]], axis=1)
    assert sizes[: len(sentences)].tolist() == [list(pair) for pair in sentences]
    assert ((sizes[:, 0] > 0) == (sizes[:, 1] > 0)).all() and sizes.min() >= 0
    for old, new, own in zip(batch[:2], flat[:2], sizes.T, strict=True):
        assert new.starts[0] == 0 and new.starts[-1] == new.tokens.shape[1]
        assert own.max() <= new.longest
        for name in ("tokens", "positions", "sentences"):
            assert getattr(new, name)[new.segments > 0].equal(getattr(old, name)[old.segments > 0])
    assert flat.labels.equal(flat.target.tokens * 2)
    if not sentences:
        assert flat.labels.numel() >= batch.labels.numel()


def test_the_batches_of_one_shape_come_in_few_sizes():
    generator, found = np.random.default_rng(0), set()
    for _ in range(40):
        rows = generator.integers(17, 33, (128, 1, 2)).tolist()
        source, target, _ = flatten(batch_of(rows, 32), few_sizes=True)
        found.add((source.tokens.shape, target.tokens.shape, source.starts.shape, source.longest))
        assert source.tokens.numel() < 0.87 * 128 * 32
    assert len(found) <= 9


def padded_side(lengths, width):
    real = torch.arange(width) < torch.tensor(lengths)[:, None]
    return Side(real.int(), (torch.arange(width) * real).int(), real.int(), real.int())


def size_of(sources, targets, widths):
    """Flatten a batch of one pair a row under --max-tokens 4096, and return its graph's sizes."""
    source, target = map(padded_side, (sources, targets), widths)
    flat = flatten(Batch(source, target, target.tokens), few_sizes=True, max_tokens=4096)
    tokens = [side.tokens.numel() for side in flat[:2]]
    return *tokens, len(flat.source.starts), flat.source.longest, flat.target.longest


def test_fairseqs_batches_take_few_sizes_also_where_lengths_differ_between_epochs():
    usual, generator, sizes = wmt_like_lengths(100_000), np.random.default_rng(0), set()
    for _ in range(3):
        lengths = usual + generator.binomial(usual, 0.05)
        batches = Dynamic(lengths, np.arange(usual.shape[1]), BatchOptions(max_tokens=4096), 1)
        order, spans, shapes, _ = batches.layout(1)
        found = [
            size_of(*lengths[:, order[start:stop]], shape[1:])
            for (start, stop), shape in zip(spans, shapes.tolist(), strict=True)
        ]
        sizes.update(found)
        assert sum(size[0] + size[1] for size in found) <= 1.06 * lengths.sum()
        rows, *widths = batches.shapes[0]
        warm_up = size_of([0] * rows, [0] * rows, widths)
        assert (np.array(found)[:, :2] <= warm_up[:2]).all()
    assert len(sizes) <= 64
