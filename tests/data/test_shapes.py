import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.config.data import BatchOptions
from seqtrain.config.parser import parse
from seqtrain.data.shapes import cheapest_spans, covering_shapes, smallest_holding
from seqtrain.preprocess.report import suggest_shapes
from tests.data.corpora import caption_lengths, dataset_of, sampler
from tests.support.commands import ROOT


@given(st.integers(1, 6), st.integers(1, 7), st.integers(0, 999))
def test_no_other_cuts_are_cheaper(size, count, seed):
    costs = np.random.default_rng(seed).integers(1, 20, (size + 1, size + 1)).astype(float)
    costs[np.tril_indices(size + 1)] = np.inf
    spans = cheapest_spans(costs, count)
    assert spans == list(itertools.pairwise([0, *(end for _, end in spans[:-1]), size]))
    assert len(spans) <= count
    assert sum(costs[span] for span in spans) == min(
        sum(costs[span] for span in itertools.pairwise([0, *cuts, size]))
        for number in range(count)
        for cuts in itertools.combinations(range(1, size), number)
    )


@given(st.lists(st.tuples(*[st.integers(1, 70)] * 3), min_size=1), st.integers(1, 5))
def test_each_batch_gets_the_smallest_of_the_shapes_that_hold_it(sizes, count):
    shapes = covering_shapes(np.array(sizes), count)
    assert len(shapes) <= count
    for size, index in zip(sizes, smallest_holding(shapes, np.array(sizes)), strict=True):
        holding = [shape for shape in shapes if (np.array(size) <= shape).all()]
        assert shapes[index] in holding and shapes[index].padded_tokens == min(
            s.padded_tokens for s in holding
        )


def test_one_very_long_batch_does_not_get_a_huge_shape():
    sizes = np.array([(64, 16, 16)] * 5000 + [(32, 32, 32)] * 5000 + [(1, 1000, 1000)])
    assert covering_shapes(sizes, 2) == [(64, 32, 32), (1, 1000, 1000)]


def follow_advice(lengths):
    """For each suggestion: its words, the fill it promises, and a Batcher under its flags."""
    lines = suggest_shapes(*np.array(lengths).T).splitlines()
    assert len(lines) == 2
    for line in lines:
        flags, fill = re.match(r"(.*) fills (\d+)%", line).groups()
        options = parse(BatchOptions, flags.split(), "train")
        assert all(number % 8 == 0 for shape in options.input_shapes for number in shape)
        yield line, int(fill), sampler(dataset_of(lengths), **options.to_dict())


def test_suggested_shapes_fill_as_promised():
    for _, promised, made in follow_advice(caption_lengths(20_000)):
        assert not len(made.too_long)
        assert float(re.search(r"([\d.]+)%", made.describe())[1]) == pytest.approx(promised, abs=4)


def test_a_suggestion_says_when_it_skips_a_rare_long_pair():
    for line, _, made in follow_advice([*caption_lengths(2000), (900, 900)]):
        assert "skips 1 of 2,001 pairs" in line and len(made.too_long) == 1


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 1024), st.integers(1, 1024)), min_size=1, max_size=20))
def test_suggestions_are_always_flags_that_train_accepts(lengths):
    assert all(not len(made.too_long) for _, _, made in follow_advice(lengths))


def test_there_is_no_suggestion_without_a_usable_pair():
    assert suggest_shapes(np.array([]), np.array([])) == ""
    assert suggest_shapes(np.array([2000]), np.array([3])) == ""


@pytest.mark.slow
def test_suggesting_needs_no_torch():
    code = "import sys, seqtrain.preprocess.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
