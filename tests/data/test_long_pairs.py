"""A rare long pair does not set the length of every packed row."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.data.grouping import Packed
from seqtrain.data.packing import packed_shapes
from seqtrain.parity.generated import generate_data
from tests.support.commands import TINY, curve, seqtrain


@settings(max_examples=4)
@given(
    st.lists(st.tuples(st.integers(90, 120), st.integers(1, 120)), min_size=1, max_size=2),
    st.integers(0, 9),
)
def test_every_pair_is_packed_once_in_rows_that_hold_it(rare, seed):
    usual = np.random.default_rng(seed).choice([8, 16], (1, 2400)).repeat(2, axis=0)
    lengths = np.concatenate([usual, np.array(rare).T], axis=1)
    shapes = packed_shapes(lengths, 128)
    assert len(shapes) == 2 and shapes[0].source_length == 16
    layout = Packed(lengths, np.arange(lengths.shape[1]), shapes, seed).layout(1)
    taken = []
    for span, (rows, *room) in zip(layout.spans, layout.shapes, strict=True):
        pairs, own_rows = layout.order[slice(*span)], layout.rows[slice(*span)]
        assert own_rows.max() < rows
        assert all(np.bincount(own_rows, lengths[i, pairs]).max() <= room[i] for i in range(2))
        taken += pairs.tolist()
    assert sorted(taken) == list(range(lengths.shape[1]))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    lengths = np.full((2, 4001), 8)
    lengths[:, 7] = 250
    return generate_data(tmp_path_factory.mktemp("long"), lengths, 32)


def train(data, save_dir, *flags):
    """The shapes that the log names."""
    job = [*TINY, "--pack", "--max-tokens", 512, "--disable-validation", "--save-dir", save_dir]
    return re.search("packed batches of (.*), ", seqtrain("train", data, *job, *flags).out)[1]


def test_a_new_run_gives_it_a_row_of_its_own(data, tmp_path):
    assert train(data, tmp_path, "--max-update", 1) == "64x8 1x256"
    assert train(data, tmp_path, "--max-update", 2) == "64x8 1x256"


def test_a_run_of_format_version_1_resumes_in_one_shape(data, tmp_path):
    (tmp_path / "one.toml").write_text("one_packed_shape = true")
    one_shape, split = ("--config", tmp_path / "one.toml"), tmp_path / "split"
    assert train(data, tmp_path / "whole", "--max-update", 4, *one_shape) == "2x256"
    train(data, split, "--max-update", 2, *one_shape)
    payload = torch.load(split / "checkpoint_last.pt")
    del payload["settings"]["one_packed_shape"]
    torch.save({**payload, "version": 1}, split / "checkpoint_last.pt")
    for updates in (3, 4):
        assert train(data, split, "--max-update", updates) == "2x256"
    assert curve(split) == curve(tmp_path / "whole")
