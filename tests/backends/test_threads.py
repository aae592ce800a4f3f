"""One CPU worker with two threads."""

import threading

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.train.criterions.cross_entropy import CrossEntropy
from tests.support.commands import TINY, curve, record, seqtrain, seqtrain_process
from tests.support.lora import lora_job


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def passes(monkeypatch):
    """The thread, torch's threads and the rows of each training pass."""
    seen, call = [], CrossEntropy.__call__

    def noting(self, model, batch, key, scale):
        if key is not None:
            seen.append((threading.get_ident(), torch.get_num_threads(), batch.shape.rows))
        return call(self, model, batch, key, scale)

    monkeypatch.setattr(CrossEntropy, "__call__", noting)
    return seen


def train(data, folder, *flags, status=0):
    job = (*TINY, "--cpu", "--max-update", 6, "--adam-eps", 1e-3, *flags)
    return seqtrain("train", data, *job, "--save-dir", folder, status=status)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--batch-size 7 --update-freq 2 --clip-norm 0.1 --store-ema", 1e-4),
        ("--max-tokens 128 --pack --optimizer muon --share-all-embeddings --rdrop-alpha 1", 1e-3),
        ("--batch-size 8 --checkpoint-activations --freeze encoder.* --decoder-learned-pos", 1e-4),
        ("--batch-size 8 --bf16", 2e-2),
        ("--batch-size 8 --memory-efficient-bf16", 3e-2),
        ("--batch-size 8 --fp16", 2e-2),
        ("--batch-size 8 --amp --bf16", 2e-2),
    ],
)
def test_two_threads_give_the_run_of_one(data, tmp_path, threads, passes, flags, tolerance):
    for count in (1, 2):
        threads(count)
        train(data, tmp_path / str(count), *flags.split())
    assert len({thread for thread, _, _ in passes}) == 2
    for key in ("loss", "gnorm", "ntokens"):
        assert curve(tmp_path / "2", key) == pytest.approx(curve(tmp_path / "1", key), tolerance)
    one, two = (load_checkpoint(tmp_path / name).model for name in "12")
    torch.testing.assert_close(two, one, atol=tolerance, rtol=0)


def test_adapters_train_alike_on_two_threads(data, tmp_path, threads, passes):
    job = *lora_job(data, tmp_path), "--batch-size", 16, "--max-update", 4, "--cpu", "--lr", 0.01
    for count in (1, 2):
        threads(count)
        seqtrain("train", *job, "--precision", "fp32", "--save-dir", tmp_path / str(count))
    assert len({thread for thread, _, _ in passes}) == 2
    assert curve(tmp_path / "2") == pytest.approx(curve(tmp_path / "1"), abs=1e-3)


def test_each_takes_half_of_the_rows_and_of_torchs_threads(data, tmp_path, threads, passes):
    threads(4)
    train(data, tmp_path, "--batch-size", 8, "--max-update", 1, "--disable-validation")
    assert {each[1:] for each in passes} == {(2, 4)}
    assert torch.get_num_threads() == 4
    assert not [each for each in threading.enumerate() if each.name.startswith("train")]


def test_a_resumed_run_has_the_same_bits(data, tmp_path, threads):
    threads(2)
    flags = ("--batch-size", 8, "--optimizer", "muon", "--share-all-embeddings")
    train(data, tmp_path / "whole", *flags)
    train(data, tmp_path / "parts", *flags, "--stop-at-update", 3)
    train(data, tmp_path / "parts", *flags)
    whole, parts = (load_checkpoint(tmp_path / name).model for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)


def test_the_second_thread_may_run_out_of_memory(data, tmp_path, threads, monkeypatch):
    threads(2)
    train(data, tmp_path / "plain", "--batch-size", 8)
    call = CrossEntropy.__call__

    def short_of_memory(self, model, batch, key, scale):
        if threading.current_thread() is not threading.main_thread() and batch.shape.rows > 2:
            raise torch.OutOfMemoryError
        return call(self, model, batch, key, scale)

    monkeypatch.setattr(CrossEntropy, "__call__", short_of_memory)
    assert "ran out of memory" in train(data, tmp_path / "split", "--batch-size", 8).out
    assert curve(tmp_path / "split") == pytest.approx(curve(tmp_path / "plain"), 1e-4)


@pytest.mark.parametrize("flags", ["--sparse-embed-grad", "--probe-layers 1"])
def test_some_jobs_keep_their_batches_whole(data, tmp_path, threads, passes, flags):
    threads(2)
    train(
        data, tmp_path, "--batch-size", 8, "--max-update", 1, "--disable-validation", *flags.split()
    )
    assert {each[1:] for each in passes} == {(2, 8)}


@pytest.mark.slow
def test_a_limit_on_the_cpus_lowers_the_threads(data, tmp_path, monkeypatch):
    """loky, which reads the container's quota, takes this variable as one more limit."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    job = ("train", data, *TINY, "--cpu", "--batch-size", 8, "--max-update", 1, "--metrics-debug")
    limit = {"LOKY_MAX_CPU_COUNT": "1"}
    done = seqtrain_process(*job, "--save-dir", tmp_path, env=limit)
    assert "at::get_num_threads() : 1\n" in done.out
    assert record(tmp_path, "train")


def test_validation_decodes_with_all_threads(data, tmp_path, threads, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "seqtrain.decode.eval_bleu.BleuValidator.score",
        lambda *_: seen.append(torch.get_num_threads()) or {"bleu": 0.0},
    )
    threads(2)
    train(data, tmp_path, "--batch-size", 8, "--max-update", 1, "--eval-bleu")
    assert seen == [2]
