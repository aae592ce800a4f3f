"""Masks are unbiased and uncorrelated. Limits are five standard errors of independent draws."""

import pytest
import torch

from seqtrain.data.batch import Side
from seqtrain.ops.dropout import HEAD_STRIDE, PATTERN_SIZE, pattern_ranks, step_key, window_offsets
from seqtrain.ops.reference import Ops

SENTENCES, LENGTH, WIDTH = 64, 32, 128


def offsets(seed=0, step=0, site=0, first_sentence=0, first_position=0):
    sentences, positions = torch.meshgrid(
        torch.arange(SENTENCES, dtype=torch.int32) + first_sentence,
        torch.arange(LENGTH, dtype=torch.int32) + first_position,
        indexing="ij",
    )
    side = Side(positions, positions, torch.ones_like(positions), sentences)
    return window_offsets(side, step_key(seed, step), range(site, site + 1))[0]


def standardised(ops, starts, rate, width=WIDTH):
    mask = ops.keep_mask(starts, width, rate, torch.float32)
    return (mask - (1 - rate)) / (rate * (1 - rate)) ** 0.5


def limit(draws):
    """All masks are cut from one pattern, whose own sampling error no number of draws removes."""
    return 5 * (1 / draws + 1 / PATTERN_SIZE) ** 0.5


def test_the_pattern_is_a_permutation():
    indices = torch.arange(PATTERN_SIZE, dtype=torch.int32)
    assert torch.equal(pattern_ranks(indices).sort().values, indices)


def test_the_kernels_cut_the_same_masks(ops):
    starts = torch.cat([offsets()[:2].flatten(), torch.tensor([-3, PATTERN_SIZE - 1]).int()])
    expected = Ops().keep_mask(starts, WIDTH, 0.3, torch.float32)
    assert torch.equal(ops.keep_mask(starts, WIDTH, 0.3, torch.float32), expected)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.3, 0.9])
def test_no_channel_position_or_sentence_is_favoured(ops, rate):
    mask = standardised(ops, offsets(), rate)
    for over in ((0, 1, 2), (0, 1), (0, 2), (1, 2)):
        means = mask.mean(over)
        assert means.abs().max() < limit(mask.numel() / means.numel())


def test_one_element_is_dropped_at_the_rate_over_the_steps():
    one = torch.ones(1, 1, dtype=torch.int32)
    starts = [window_offsets(Side(*[one] * 4), step_key(1, n), range(1)) for n in range(1000)]
    mask = standardised(Ops(), torch.cat(starts).flatten(), 0.3)
    assert mask.mean(0).abs().max() < limit(1000)


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize(
    "neighbour", ["seed", "step", "site", "first_sentence", "first_position", "head"]
)
def test_neighbouring_masks_are_uncorrelated(neighbour, rate):
    other = offsets() + HEAD_STRIDE if neighbour == "head" else offsets(**{neighbour: 1})
    products = standardised(Ops(), offsets(), rate) * standardised(Ops(), other, rate)
    assert products.mean().abs() < limit(products.numel())


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5])
def test_no_two_channels_up_to_4096_apart_are_correlated(rate):
    pattern = standardised(Ops(), torch.zeros((), dtype=torch.int32), rate, PATTERN_SIZE)
    correlations = torch.fft.irfft(torch.fft.rfft(pattern.double()).abs().square()) / PATTERN_SIZE
    assert correlations[0] == pytest.approx(1, abs=1e-3)
    assert correlations[1:4097].abs().max() < 5 * PATTERN_SIZE**-0.5


def test_a_tokens_kept_count_varies_as_that_of_independent_draws():
    counts = standardised(Ops(), offsets(), 0.3).sum(-1)
    assert counts.var() / WIDTH == pytest.approx(1, abs=0.2)
