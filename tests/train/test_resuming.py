"""A job that stops and goes on is the job that never stopped."""

import os
import shutil
import signal

import pytest

from seqtrain.checkpoint.directory import SaveDirectory
from seqtrain.config.checkpoint import CheckpointOptions
from seqtrain.train.state import TrainState
from tests.support.commands import curve, record
from tests.support.corpora import make_data
from tests.train.jobs import assert_same_weights, train

NOISY = """--dropout 0.3 --attention-dropout 0.1 --activation-dropout 0.1
    --lr-scheduler inverse_sqrt --warmup-updates 4 --log-interval 3"""


def signal_after(monkeypatch, steps):
    advance = TrainState.advance

    def advance_and_signal(state, batches):
        advance(state, batches)
        if state.steps in steps:
            os.kill(os.getpid(), signal.SIGUSR1)

    monkeypatch.setattr(TrainState, "advance", advance_and_signal)


def assert_same_run(one, other):
    for key in ("num_updates", "epoch", "loss", "gnorm", "lr", "ntokens"):
        assert curve(one, key) == curve(other, key)
    losses = [
        [epoch["loss"] for epoch in record(run, "epoch") if epoch["complete"]]
        for run in (one, other)
    ]
    assert losses[0] == losses[1]
    assert_same_weights(one, other)


@pytest.mark.parametrize("flags", ["", "--bf16 --update-freq 2", "--fp16 --fp16-init-scale 1e6"])
def test_a_resume_in_mid_epoch_is_bit_for_bit(data, tmp_path, flags):
    train(data, tmp_path / "whole", f"{NOISY} {flags} --max-update 20")
    train(data, tmp_path / "split", f"{NOISY} {flags} --max-update 7")
    train(data, tmp_path / "split", f"{NOISY} {flags} --max-update 20")
    assert curve(tmp_path / "split", "num_updates") == list(range(1, 21))
    assert_same_run(tmp_path / "whole", tmp_path / "split")


@pytest.mark.parametrize(
    "flags",
    [
        "--max-epoch 2 --lr-scheduler hold_decay --optimizer muon",
        "--max-epoch 3 --lr-scheduler reduce_lr_on_plateau --lr-threshold 0.9",
    ],
)
def test_a_signal_saves_and_the_same_command_goes_on(data, tmp_path, monkeypatch, flags):
    train(data, tmp_path / "whole", flags)
    signal_after(monkeypatch, steps=(5, 7))
    for status in (128 + signal.SIGUSR1, 128 + signal.SIGUSR1, 0):
        train(data, tmp_path / "split", f"{flags} --target_train_loss 100", status)
    assert_same_run(tmp_path / "whole", tmp_path / "split")
    results = record(tmp_path / "split", "result")
    assert [bool(result["gates"]) for result in results] == [False, False, True]


def test_a_signal_saves_even_without_last_checkpoints(data, tmp_path, monkeypatch):
    signal_after(monkeypatch, steps=(3,))
    for status in (128 + signal.SIGUSR1, 0):
        train(data, tmp_path, "--max-epoch 1 --no-last-checkpoints", status)
    assert [start["num_updates"] for start in record(tmp_path, "run")] == [0, 3]


def test_a_job_that_saves_nothing_leaves_a_running_jobs_record_alone(data, tmp_path):
    train(data, tmp_path, "--max-update 2")
    before = (tmp_path / "metrics.jsonl").read_bytes()
    with SaveDirectory(CheckpointOptions(save_dir=str(tmp_path))):
        train(data, tmp_path, "--max-update 3 --no-save", status=2)
        train(data, tmp_path, f"--max-update 3 --no-save --metrics-file {tmp_path}/other.jsonl")
    assert (tmp_path / "metrics.jsonl").read_bytes() == before


def test_the_record_holds_each_update_once_after_a_kill(data, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    train(data, whole, "--max-update 9 --save-interval-updates 7")
    killed.mkdir()
    shutil.copy(whole / "checkpoint_2_7.pt", killed / "checkpoint_last.pt")
    text = (whole / "metrics.jsonl").read_text()
    (killed / "metrics.jsonl").write_text(text[: text.rindex('{"kind": "train"') + 30])
    train(data, killed, "--max-update 9 --save-interval-updates 7")
    assert_same_run(whole, killed)
    assert [entry["num_updates"] for entry in record(killed, "valid")] == [5, 7, 9]


@pytest.fixture(scope="module")
def stopped(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    train(data, folder, "--max-update 2")
    return folder


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def test_changed_settings_are_named_and_the_epoch_goes_on(data, run):
    out = train(data, run, "--max-epoch 1 --dropout 0.2 --update-freq 2").out
    assert "--dropout 0.1 -> 0.2" in out
    assert "2 batches an update on 1 workers; it was 1 on 1" in out
    assert curve(run, "nsentences") == [40, 40, 80, 40]


def test_other_batches_start_the_epoch_over(data, run):
    out = train(data, run, "--max-epoch 1 --batch-size 104").out
    assert "a change in --batch-size reorders" in out
    assert sum(curve(run, "nsentences")[2:]) == record(run, "epoch")[-1]["nsentences"] == 200


def test_changed_data_is_named_and_moved_data_is_not(data, run, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved")
    assert "data has changed" not in train(moved, run, "--max-update 3").out
    other = make_data(tmp_path / "other", "--joined-dictionary", train=80)
    assert "data has changed" in train(other, run, "--max-epoch 1").out
    assert sum(curve(run, "nsentences")[3:]) == 80


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--optimizer muon", "--reset-optimizer"), ("--encoder-layers 2", "--encoder-layers 1 -> 2")],
)
def test_what_cannot_go_on_is_refused_and_changes_nothing(data, run, flags, message):
    before = {file.name: file.read_bytes() for file in run.glob("[!.]*")}
    assert message in train(data, run, f"--max-update 3 {flags}", status=2).err
    assert {file.name: file.read_bytes() for file in run.glob("[!.]*")} == before


@pytest.mark.parametrize(
    "start",
    ["--finetune-from-model {}", "--restore-file {} --reset-optimizer --reset-dataloader"],
)
def test_a_requeued_job_goes_on_though_its_base_model_is_gone(data, run, tmp_path, start):
    flags = start.format(run / "checkpoint_last.pt")
    train(data, tmp_path / "whole", f"{flags} --max-update 4")
    train(data, tmp_path / "split", f"{flags} --max-update 2")
    shutil.rmtree(run)
    out = train(data, tmp_path / "split", f"{flags} --max-update 4").out
    assert "this job's own checkpoint" in out
    assert_same_run(tmp_path / "whole", tmp_path / "split")
