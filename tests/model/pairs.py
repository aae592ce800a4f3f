"""Random pairs in each layout, and what a model makes of them."""

import random

import numpy as np
import torch

from seqtrain.config.optim import CriterionOptions
from seqtrain.data.batch import JoinedIds, Shape, collate
from seqtrain.text.dictionary import EOS
from seqtrain.train.criterions import build_criterion
from tests.support.decoding import lively_model, word_vocabulary

VOCABULARY = word_vocabulary(20)
DROPOUTS = {"dropout": 0.2, "attention_dropout": 0.2, "activation_dropout": 0.2}


def trainable_model(**options):
    return lively_model(VOCABULARY, **options).requires_grad_().train()


def random_pairs(count=9, longest=7, seed=0):
    rng = random.Random(seed)

    def sentence():
        return [
            *(rng.randrange(4, len(VOCABULARY.source)) for _ in range(rng.randrange(longest))),
            EOS,
        ]

    return [(sentence(), sentence()) for _ in range(count)]


def batch_of(pairs, rows, shape=None, **padding):
    """`rows` lists the numbers of the pairs in each row."""
    numbers = [number for row in rows for number in row]
    sides = [JoinedIds.of([pairs[number][side] for number in numbers]) for side in (0, 1)]
    widths = (max(sum(len(pairs[n][side]) for n in row) for row in rows) for side in (0, 1))
    places = np.array([place for place, row in enumerate(rows) for _ in row])
    return collate(
        *sides, np.array(numbers), places, shape or Shape(len(rows), *widths), VOCABULARY, **padding
    )


def padded(pairs, **padding):
    return [batch_of(pairs, [[n] for n in range(len(pairs))], **padding)]


def one_by_one(pairs):
    return [batch_of(pairs, [[n]]) for n in range(len(pairs))]


def bucketed(pairs):
    """Short and long pairs apart, with filler rows."""
    batches = []
    for above, length in ((0, 4), (4, 16)):
        rows = [[n] for n, pair in enumerate(pairs) if above < max(map(len, pair)) <= length]
        if rows:
            batches.append(batch_of(pairs, rows, Shape(len(rows) + 2, length, length)))
    return batches


def packed(pairs):
    """Three to a row in another order, and a filler row."""
    numbers = list(range(len(pairs)))[::-1]
    rows = [numbers[start : start + 3] for start in range(0, len(pairs), 3)]
    return [batch_of(pairs, rows, Shape(len(rows) + 1, 24, 27))]


def sums_of(model, batch, ops, key=None, smoothing=0.0):
    """The loss to backpropagate, and the criterion's sums."""
    options = CriterionOptions(criterion="label_smoothed_cross_entropy", label_smoothing=smoothing)
    return build_criterion(options)(model.bind(ops), batch, key, 1.0)


def loss_and_gradients(model, batches, ops, key=None):
    """Both for a target token."""
    model.zero_grad()
    tokens = sum(int((batch.target.segments > 0).sum()) for batch in batches)
    total = 0.0
    for batch in batches:
        loss, sums = sums_of(model, batch, ops, key, smoothing=0.1)
        loss.backward()
        total += sums["loss"].item()
    return total / tokens, {name: p.grad / tokens for name, p in model.named_parameters()}


def assert_same(ours, expected, tolerance=1e-5):
    assert abs(ours[0] - expected[0]) < tolerance
    torch.testing.assert_close(ours[1], expected[1], atol=tolerance, rtol=tolerance)
