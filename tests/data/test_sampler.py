import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.data.batch import Shape
from seqtrain.errors import InputError
from tests.data.corpora import (
    MODES,
    caption_lengths,
    dataset_of,
    groups,
    listed,
    pair_lengths,
    sampler,
    unpack,
    unpack_all,
)

each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@each_mode
@settings(max_examples=25)
@given(pair_lengths, st.tuples(*[st.booleans()] * 5), st.integers(1, 9))
def test_an_epoch_holds_every_pair_once_and_intact(mode, lengths, switches, epoch):
    training, static, targets, left_source, left_target = switches
    dataset = dataset_of(lengths, targets=targets)
    padding = {"left_pad_source": left_source, "left_pad_target": left_target}
    made = sampler(dataset, training=training, static=static, **padding, **mode)
    epoch_batches = made.batches(epoch)
    assert unpack_all(epoch_batches) == listed(dataset)
    for index, members in enumerate(groups(epoch_batches)):
        batch = epoch_batches.batch(index)
        assert [number for number, _, _ in unpack(batch)] == members != []
        assert batch.shape == epoch_batches.shape(index)
        assert targets or batch.shape.target_length == 1
        if static or "input_shapes" in mode or "pack" in mode:
            assert batch.shape in made.shapes


@each_mode
def test_an_epoch_depends_on_seed_and_epoch_alone(mode):
    dataset = dataset_of(caption_lengths(200).clip(max=24))
    used = sampler(dataset, **mode)
    first, second = groups(used.batches(1)), groups(used.batches(2))
    assert first != second
    assert groups(used.batches(1)) == first
    assert groups(sampler(dataset, **mode).batches(2)) == second
    assert groups(sampler(dataset, seed=2, **mode).batches(1)) != first
    evaluation = sampler(dataset, training=False, **mode)
    assert groups(evaluation.batches(1)) == groups(evaluation.batches(2))


@given(pair_lengths, st.integers(24, 200), st.integers(1, 30), st.sampled_from([1, 2, 8]))
def test_dynamic_batches_keep_to_their_limits(lengths, tokens, rows, multiple):
    flags = {"max_tokens": tokens, "batch_size": rows, "required_batch_size_multiple": multiple}
    epoch_batches = sampler(dataset_of(lengths), **flags).batches(1)
    for index, members in enumerate(groups(epoch_batches)):
        longest = np.array(lengths)[members].max(axis=0)
        assert epoch_batches.shape(index) == (len(members), *longest)
        assert len(members) <= rows and len(members) * longest.max() <= tokens
        assert len(members) < multiple or len(members) % multiple == 0


@given(pair_lengths, st.integers(1, 4))
def test_static_shapes_pad_dynamic_batches_without_regrouping_them(lengths, count):
    dataset = dataset_of(lengths)
    static = sampler(dataset, static=True, max_tokens=64, max_shapes=count)
    assert groups(static.batches(3)) == groups(sampler(dataset, max_tokens=64).batches(3))
    assert 1 <= len(static.shapes) <= count


@given(pair_lengths)
def test_a_pair_joins_the_first_bucket_that_holds_it(lengths):
    epoch_batches = sampler(dataset_of(lengths), input_shapes=[[2, 24], [7, 8], [4, 12]]).batches(1)
    partial = []
    for index, members in enumerate(groups(epoch_batches)):
        for width in (max(lengths[member]) for member in members):
            wanted = (7, 8, 8) if width <= 8 else (4, 12, 12) if width <= 12 else (2, 24, 24)
            assert epoch_batches.shape(index) == wanted
        if len(members) < epoch_batches.shape(index).rows:
            partial.append(epoch_batches.shape(index))
    assert len(partial) == len(set(partial))


def test_sources_pad_left_and_targets_right_unless_told_otherwise():
    dataset = dataset_of([(2, 1)])
    batch = sampler(dataset, batch_size=1).batches(1).batch(0, Shape(2, 3, 2))
    assert batch.source.segments.tolist() == [[0, 1, 1], [0, 0, 0]]
    assert batch.target.segments.tolist() == [[1, 0], [0, 0]]
    flipped = sampler(dataset, batch_size=1, left_pad_source=False, left_pad_target=True)
    batch = flipped.batches(1).batch(0, Shape(1, 3, 2))
    assert batch.source.segments.tolist() == [[1, 1, 0]]
    assert batch.target.segments.tolist() == [[0, 1]]


def test_the_description_gives_pairs_batches_shapes_and_fill():
    made = sampler(dataset_of([(4, 6)] * 3), input_shapes=[[2, 8]])
    assert made.describe() == (
        "train: 3 pairs in 2 bucketed batches of 2x8, 56.2% of the padded target tokens are real"
    )


@each_mode
def test_over_long_pairs_are_counted_and_named(mode, caplog):
    dataset = dataset_of([(3, 3), (17, 3), (16, 16), *[(3, 20)] * 11])
    with caplog.at_level(logging.WARNING):
        made = sampler(dataset, limit=16, **mode)
        sampler(dataset, limit=16, like=made, **mode)
    assert made.too_long.tolist() == [1, *range(3, 14)]
    assert [number for number, _, _ in unpack_all(made.batches(1))] == [0, 2]
    (message,) = caplog.messages
    assert "skipping 12 of 14 pairs" in message and "and 2 more" in message
    assert "line 2: the source has 17 tokens, and --max-source-positions allows 16" in message
    assert "line 4: the target has 20 tokens, and --max-target-positions allows 16" in message


@each_mode
def test_evaluation_refuses_over_long_pairs_unless_told_to_skip_them(mode):
    dataset = dataset_of([(3, 3), (17, 3)], name="valid")
    with pytest.raises(InputError, match=r"(?s)valid, line 2.*--skip-invalid-size-inputs"):
        sampler(dataset, training=False, limit=16, **mode)
    made = sampler(
        dataset, training=False, limit=16, skip_invalid_size_inputs_valid_test=True, **mode
    )
    assert groups(made.batches(1)) == [[0]]


@pytest.mark.parametrize("pack", [False, True])
def test_max_tokens_limits_a_pair_in_training_only(pack):
    dataset = dataset_of([(3, 3), (9, 21)])
    assert sampler(dataset, max_tokens=20, pack=pack).too_long.tolist() == [1]
    assert unpack_all(
        sampler(dataset, max_tokens=20, pack=pack, training=False).batches(1)
    ) == listed(dataset)


@each_mode
def test_nothing_to_train_on_is_refused_and_nothing_to_evaluate_is_no_batches(mode):
    with pytest.raises(InputError, match="every pair of train is too long"):
        sampler(dataset_of([(200, 200)]), limit=100, **mode)
    with pytest.raises(InputError, match="no pairs"):
        sampler(dataset_of([]), **mode)
    empty = sampler(dataset_of([]), training=False, static=True, **mode)
    assert len(empty.batches(1)) == 0 and "0 pairs" in empty.describe()


def test_a_batch_size_is_required():
    with pytest.raises(InputError, match="--max-tokens"):
        sampler(dataset_of([(3, 3)]), pack=True)


@each_mode
@settings(max_examples=10)
@given(pair_lengths)
def test_a_pair_that_only_sampling_made_too_long_stays_as_it_was(mode, lengths):
    plain, sampled = dataset_of(lengths), dataset_of(np.array(lengths) * 2, seed=1)
    made = sampler(replace(sampled, original=plain), limit=24, **mode)
    room = made.shapes[0][1:] if "pack" in mode else (24, 24)
    fits = (np.array(lengths) * 2 <= np.minimum(room, 24)).all(axis=1)
    versions = listed(plain), listed(sampled)
    assert unpack_all(made.batches(1)) == [versions[int(fit)][i] for i, fit in enumerate(fits)]
    assert not len(made.too_long)


@pytest.mark.parametrize(
    "flags", [{"max_tokens": 512}, {"batch_size": 16}, {"max_tokens": 512, "pack": True}], ids=str
)
def test_shapes_hold_while_sampling_changes_the_lengths(flags):
    lengths = caption_lengths(600)
    plain, first = dataset_of(lengths), None
    for epoch in range(1, 7):
        sampled = dataset_of(lengths + np.random.default_rng(epoch).binomial(lengths, 0.3))
        made = sampler(replace(sampled, original=plain), static=True, like=first, **flags)
        first = first or made
        epoch_batches = made.batches(epoch)
        assert made.shapes == first.shapes
        assert {epoch_batches.shape(index) for index in range(len(epoch_batches))} <= set(
            first.shapes
        )


def test_earlier_shapes_are_kept_where_they_fit_and_never_cost_a_pair():
    flags = {"static": True, "max_tokens": 256}
    earlier = sampler(dataset_of([(20, 20)] * 24), **flags)
    assert sampler(dataset_of([(18, 3)] * 8), like=earlier, **flags).shapes == earlier.shapes
    longer = dataset_of([(200, 5), (4, 4)])
    assert unpack_all(sampler(longer, like=earlier, **flags).batches(1)) == listed(longer)


@each_mode
def test_a_resumed_run_which_has_no_earlier_batcher_gets_the_same_batches(mode):
    earlier = sampler(dataset_of([(24, 24)] * 9), static=True, **mode)
    dataset = dataset_of(caption_lengths(80) // 8 + 1)
    uninterrupted = sampler(dataset, static=True, like=earlier, **mode)
    assert groups(uninterrupted.batches(2)) == groups(
        sampler(dataset, static=True, **mode).batches(2)
    )
