"""Pairs of chosen lengths, and the way back from a batch to its pairs."""

import numpy as np
from hypothesis import strategies as st

from seqtrain.config.data import BatchOptions
from seqtrain.config.model import PositionLimits
from seqtrain.data.dataset import Dataset, FlatSentences
from seqtrain.data.sampler import BatchSampler
from seqtrain.text.dictionary import EOS, PAD
from tests.support.decoding import word_vocabulary

VOCABULARY = word_vocabulary()

MODES = {
    "tokens": {"max_tokens": 96},
    "sentences": {"batch_size": 5},
    "buckets": {"input_shapes": [[3, 24], [6, 8]]},
    "packed": {"pack": True, "input_shapes": [[3, 32]]},
    "packed by tokens": {"pack": True, "max_tokens": 96},
}

pair_lengths = st.lists(st.tuples(st.integers(1, 24), st.integers(1, 24)), min_size=1, max_size=60)


def dataset_of(lengths, name="train", seed=0, targets=True):
    """`lengths` lists (source, target)."""
    rng, sides = np.random.default_rng(seed), []
    for side in np.array(lengths, np.int64).reshape(-1, 2).T:
        ids = rng.integers(4, 1000, side.sum())
        ids[np.cumsum(side) - 1] = EOS
        sides.append(FlatSentences(ids, side))
    return Dataset(name, sides[0], sides[1] if targets else None)


def caption_lengths(count, seed=0, ratio=1.02):
    """[N, 2]. Distributed much like image captions in subwords: about 15 tokens, up to 56."""
    rng = np.random.default_rng(seed)
    source = rng.lognormal(2.67, 0.3, count)
    target = ratio * source * rng.lognormal(0, 0.16, count)
    return np.column_stack([source, target]).round().clip(2, 56).astype(np.int64)


def sampler(dataset, *, seed=1, training=True, static=False, limit=1024, like=None, **flags):
    limits = PositionLimits(max_source_positions=limit, max_target_positions=limit)
    how = {"seed": seed, "training": training, "static_shapes": static}
    return BatchSampler(dataset, VOCABULARY, BatchOptions(**flags), limits, like=like, **how)


def groups(batches):
    return [batches.pair_indices(index).tolist() for index in range(len(batches))]


def unpack(batch):
    """Each pair as (number, source, target), after checking every slot of the batch."""
    source, target, labels = batch.map(lambda tensor: tensor.numpy())
    for side in (source, target):
        padding = side.segments == 0
        assert (side.tokens[padding] == PAD).all()
        assert not side.positions[padding].any() and not side.sentences[padding].any()
    assert (labels[target.segments == 0] == PAD).all()
    found = []
    for row in range(len(labels)):
        assert target.segments[row].max() in (0, source.segments[row].max())
        for segment in range(1, source.segments[row].max() + 1):
            (here,), (there,) = (np.nonzero(s.segments[row] == segment) for s in (source, target))
            number = int(source.sentences[row, here[0]])
            for side, slots in ((source, here), (target, there)):
                assert (np.diff(slots) == 1).all()
                assert side.positions[row, slots].tolist() == list(range(len(slots)))
                assert (side.sentences[row, slots] == number).all()
            said = labels[row, there].tolist()
            assert target.tokens[row, there].tolist() == [EOS, *said][:-1]
            found.append((number, source.tokens[row, here].tolist(), said))
    return found


def unpack_all(batches):
    return sorted(pair for index in range(len(batches)) for pair in unpack(batches.batch(index)))


def listed(dataset):
    """What `unpack_all` must give."""
    return [
        (
            i,
            dataset.source[i].tolist(),
            [] if dataset.target is None else dataset.target[i].tolist(),
        )
        for i in range(len(dataset))
    ]
