"""How pairs are laid out in batches changes neither the loss nor a gradient."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.data.batch import Shape, filler
from seqtrain.ops.dropout import step_key
from tests.model.pairs import (
    DROPOUTS,
    assert_same,
    bucketed,
    loss_and_gradients,
    one_by_one,
    packed,
    padded,
    random_pairs,
    sums_of,
    trainable_model,
)
from tests.support.decoding import PRE_NORM

LAYOUTS = [padded, partial(padded, left_pad_source=False, left_pad_target=True), bucketed, packed]
MODELS = {
    "post-norm": {},
    "pre-norm, tied": {**PRE_NORM, "share_all_embeddings": True},
    "learned positions": {"encoder_learned_pos": True, "decoder_learned_pos": True},
    "n-grams": {"encoder_char_ngrams": [2, 3], "char_ngram_buckets": 31},
}


@pytest.mark.parametrize("key", [None, step_key(1, 5)], ids=["no dropout", "three dropouts"])
@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_every_layout_equals_the_pairs_taken_one_by_one(ops, options, key):
    model, pairs = trainable_model(**options, **DROPOUTS), random_pairs()
    expected = loss_and_gradients(model, one_by_one(pairs), ops, key)
    for layout in LAYOUTS:
        assert_same(loss_and_gradients(model, layout(pairs), ops, key), expected)


@settings(max_examples=15)
@given(count=st.integers(1, 8), longest=st.integers(1, 8), seed=st.integers(0, 999))
def test_any_pairs_give_the_same_packed_and_padded(ops, count, longest, seed):
    model, pairs = trainable_model(**DROPOUTS), random_pairs(count, longest, seed)
    ours, expected = (
        loss_and_gradients(model, layout(pairs), ops, step_key(seed, 0))
        for layout in (packed, padded)
    )
    assert_same(ours, expected)


@pytest.mark.parametrize("name", DROPOUTS)
def test_each_dropout_acts_and_draws_from_the_key(ops, name):
    model, (batch,) = trainable_model(**{"dropout": 0.0, name: 0.2}), packed(random_pairs())
    keys = [None, step_key(1, 0), step_key(1, 1), step_key(2, 0), step_key(1, 0)]
    losses = [sums_of(model, batch, ops, key)[0].item() for key in keys]
    assert len(set(losses)) == 4
    assert losses[1] == losses[-1]


def test_a_filler_batch_weighs_nothing(ops):
    model = trainable_model(**MODELS["n-grams"], **DROPOUTS)
    loss, sums = sums_of(
        model, filler(Shape(2, 5, 6), model.vocabulary), ops, step_key(1, 0), smoothing=0.1
    )
    loss.backward()
    assert sums == {"loss": 0, "nll_loss": 0}
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in model.parameters())
