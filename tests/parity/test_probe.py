"""--probe-layers, --stop-at-update, and the summaries by which layers are compared."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.parity import layers
from seqtrain.parity.summaries import Summarizer
from tests.parity.jobs import JOB, PADDED
from tests.support.commands import curve, record, seqtrain

PRE_NORM = ["--encoder-normalize-before", "--decoder-normalize-before"]


def probed(data, folder, *words, update=3):
    stop = [f"--probe-layers={update}", f"--max-update={update + 1}", "--no-save"]
    seqtrain("train", data, *words, *stop, "--save-dir", folder)
    return layers.read_summaries(folder / layers.FILE_NAME)


def summary_of(values, pieces=1, seed=0):
    """The rows go in shuffled, and in pieces."""
    summarizer = Summarizer()
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(seed))
    for rows in order.chunk(pieces):
        summarizer.add_tokens("output", "x", values[rows], rows // 7, rows % 7)
    return summarizer.as_lists()["output"]["x"]


@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([1e-4, 1e-2, 0.3]))
def test_summaries_estimate_the_distance_however_rows_are_split(seed, pieces, size):
    a, noise = torch.randn(2, 40, 16, generator=torch.Generator().manual_seed(seed)).double()
    b = a + size * noise
    assert layers.distance(summary_of(a), summary_of(a, pieces, seed)) < 1e-12
    exact = (a - b).norm() / max(a.norm(), b.norm())
    assert 0.4 < layers.distance(summary_of(a), summary_of(b, pieces, seed)) / exact < 2


def test_swapped_tokens_and_nan_are_differences():
    a = torch.arange(640.0).reshape(40, 16).sin()
    assert layers.distance(summary_of(a), summary_of(a.flip(0))) > 0.5
    assert layers.distance(summary_of(a * math.nan), summary_of(a * math.nan)) == math.inf


def test_the_probe_sees_the_update_and_leaves_it_alone(data, tmp_path):
    words = [*PADDED, *PRE_NORM, "--update-freq=2"]
    summaries = probed(data, tmp_path / "probed", *words)
    seqtrain("train", data, *words, "--max-update=4", "--save-dir", tmp_path / "plain")
    assert curve(tmp_path / "probed") == curve(tmp_path / "plain")
    assert list(summaries["output"]) == [
        f"{stack}.{part}"
        for stack in ("encoder", "decoder")
        for part in ("embeddings", "layers.0", "layer_norm")
    ]
    gnorm = math.sqrt(sum(summary[0] for summary in summaries["gradient"].values()))
    assert gnorm == pytest.approx(curve(tmp_path / "plain", "gnorm")[2], rel=1e-4)

    recomputed = probed(data, tmp_path / "recomputed", *words, "--checkpoint-activations")
    assert layers.first_layer(summaries, recomputed, 1e-4) is None


def test_padding_and_packing_are_no_difference(data, tmp_path):
    """An update of the whole epoch has the same sentences in both."""
    words = [*JOB, "--update-freq=100", "--max-tokens=400"]
    padded = probed(data, tmp_path / "padded", *words, update=1)
    packed = probed(data, tmp_path / "packed", *words, "--pack", update=1)
    assert layers.explain(padded, packed, 1e-4).startswith("no layer")


def test_a_stop_adds_no_validation_and_keeps_the_schedule(data, tmp_path):
    words = [data, *PADDED, "--max-update=6", "--save-dir", tmp_path]
    seqtrain("train", *words, "--stop-at-update=0")
    assert (tmp_path / "checkpoint_last.pt").exists()
    seqtrain("train", *words, "--stop-at-update=4")
    assert (len(curve(tmp_path)), record(tmp_path, "valid")) == (4, [])
    seqtrain("train", *words)
    assert [line["num_updates"] for line in record(tmp_path, "valid")] == [6]
