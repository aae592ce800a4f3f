"""Failing early, and running out of memory."""

from unittest import mock

import pytest
import torch

from seqtrain.train.criterions.cross_entropy import CrossEntropy
from tests.support.commands import curve, record
from tests.train.jobs import train, weights

FLAGS = "--max-update 4 --update-freq 2 --adam-eps 1e-3 --disable-validation"


def exhaust_memory(_=None):
    torch.empty(2**60, dtype=torch.uint8)


def watch_batches(monkeypatch, watch):
    """`watch` gets each batch, and the loss whose backward pass is still to come."""
    call = CrossEntropy.__call__

    def watched(criterion, model, batch, *rest):
        loss, sums = call(criterion, model, batch, *rest)
        watch(batch, loss)
        return loss, sums

    monkeypatch.setattr(CrossEntropy, "__call__", watched)


def test_the_largest_batch_is_tried_before_the_first_update(data, tmp_path, monkeypatch):
    sizes = []
    watch_batches(
        monkeypatch,
        lambda batch, _: sizes.append(
            batch.source.segments.numel() + batch.target.segments.numel()
        ),
    )
    train(data, tmp_path, "--max-epoch 1 --disable-validation")
    assert min(sizes) < max(sizes[-5:]) <= sizes[0]
    assert len(sizes) > 5


@pytest.mark.parametrize("failing", [{1, 2}, {5}], ids=["at start-up", "in a backward pass"])
def test_a_split_batch_gives_the_same_gradient(data, tmp_path, monkeypatch, failing):
    train(data, tmp_path / "whole", FLAGS)
    calls = []

    def watch(batch, objective):
        calls.append(batch.shape.rows)
        if len(calls) in failing:
            objective.register_hook(exhaust_memory)

    watch_batches(monkeypatch, watch)
    assert "ran out of memory" in train(data, tmp_path / "split", FLAGS).out
    assert min(calls) < 40
    for key in ("loss", "gnorm", "ntokens", "nsentences"):
        expected = curve(tmp_path / "whole", key)
        assert curve(tmp_path / "split", key) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(weights(tmp_path / "split"), weights(tmp_path / "whole"))


def test_when_one_row_does_not_fit_the_job_ends_before_any_update(data, tmp_path, monkeypatch):
    watch_batches(monkeypatch, lambda *_: exhaust_memory())
    assert "Try --batch-size 20" in train(data, tmp_path, FLAGS, status=4).err
    assert curve(tmp_path) == []


@pytest.mark.parametrize(
    "text",
    [
        "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 17.5G",
        "Error allocating device buffer: Attempting to allocate 1.00G. That was not possible.",
        "Error loading program: Attempting to reserve 9.10G at the bottom of memory.",
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_so_it_does_at_a_tpus_or_cudas_own_words_for_that(data, tmp_path, monkeypatch, text):
    watch_batches(monkeypatch, mock.Mock(side_effect=RuntimeError(text)))
    assert "Try --batch-size 20" in train(data, tmp_path, FLAGS, status=4).err


def test_validation_splits_its_batches_too(data, tmp_path, monkeypatch):
    train(data, tmp_path / "whole", "--max-update 1")

    def watch(batch, objective):
        if batch.shape.rows > 6:
            exhaust_memory()

    watch_batches(monkeypatch, watch)
    train(data, tmp_path / "split", "--max-update 1")
    (whole,), (split,) = (record(tmp_path / name, "valid") for name in ("whole", "split"))
    assert (split["ntokens"], split["loss"]) == (whole["ntokens"], pytest.approx(whole["loss"]))


def test_the_save_directory_is_tried_before_the_model_is_built(data, tmp_path):
    (tmp_path / "file").touch()
    outcome = train(data, tmp_path / "file" / "run", "--max-update 1", status=2)
    assert "--save-dir" in outcome.err
    assert "parameters" not in outcome.out
