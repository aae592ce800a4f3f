"""What befalls real jobs, through `seqtrain train`."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.io import lock
from tests.checkpoint.tiny import assert_same_tensors
from tests.support.commands import ROOT, TINY, child_environment, curve, seqtrain

BESIDES = ["config.toml", "metrics.jsonl"]
# Four updates an epoch.
JOB = [*TINY, "--cpu", "--batch-size", "56", "--save-interval-updates", "3"]


def train(data, save_dir, *flags, updates=8, status=0):
    words = [*JOB, "--save-dir", save_dir, "--max-update", updates, *flags]
    return seqtrain("train", data, *words, status=status)


def weights(save_dir):
    return load_checkpoint(f"{save_dir}/checkpoint_last.pt").model


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(data, folder)
    return folder


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def test_a_run_leaves_fairseqs_names(whole):
    names = ["1", "2", "_1_3", "_2_6", "_best", "_last"]
    assert sorted(os.listdir(whole)) == [*(f"checkpoint{n}.pt" for n in names), *BESIDES]


KILLED_IN_THE_THIRD_SAVE = """
import os, signal, sys, torch
from seqtrain.cli.main import main
save = torch.save
def save_or_die(payload, file):
    save(payload, file)
    if payload["progress"]["num_updates"] == 6:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_or_die
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_after_a_kill_inside_a_save_the_same_command_resumes(data, whole, tmp_path):
    words = ["train", data, *JOB, "--save-dir", tmp_path, "--max-update", "8"]
    command = [sys.executable, "-c", KILLED_IN_THE_THIRD_SAVE, *words]
    killed = subprocess.run(command, env=child_environment(), capture_output=True)
    assert killed.returncode == -signal.SIGKILL and list(tmp_path.glob(".*.partial"))
    assert load_checkpoint(tmp_path / "checkpoint_last.pt").progress.num_updates == 4
    before = (tmp_path / "checkpoint1.pt").stat().st_mtime_ns
    seqtrain(*words)
    assert (tmp_path / "checkpoint1.pt").stat().st_mtime_ns == before
    assert set(os.listdir(tmp_path)) == {*os.listdir(whole), "metrics.undone.jsonl"}
    assert curve(tmp_path) == pytest.approx(curve(whole), abs=1e-5)


def test_a_kill_between_the_names_of_the_first_save_costs_none(data, tmp_path):
    train(data, tmp_path, updates=3)
    complete = {path.name: path.read_bytes() for path in tmp_path.glob("*.pt")}
    for name in ("checkpoint_best.pt", "checkpoint_last.pt"):
        (tmp_path / name).unlink()
    train(data, tmp_path, updates=3)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.pt")} == complete


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_last_checkpoint_is_named_with_the_newest_good_one(data, run, share):
    last = run / "checkpoint_last.pt"
    os.truncate(last, int(share * last.stat().st_size))
    before = {path.name: path.read_bytes() for path in run.iterdir()}
    message = train(data, run, updates=9, status=2).err
    assert f"{last}: this checkpoint is damaged" in message
    assert f"newest good checkpoint there is {run}/checkpoint2.pt, at update 8" in message
    assert {path.name: path.read_bytes() for path in run.iterdir()} == before
    shutil.copy(run / "checkpoint2.pt", last)
    train(data, run, updates=9)
    assert len(curve(run)) == 9


def test_a_disk_that_fills_in_the_second_save_loses_nothing(data, tmp_path, monkeypatch):
    limits, save = resource.getrlimit(resource.RLIMIT_FSIZE), torch.save

    def save_with_little_room(payload, file):
        """The kernel really refuses the write, half way through."""
        if payload["progress"]["num_updates"] == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            save(payload, file)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(torch, "save", save_with_little_room)
    message = train(data, tmp_path, status=4).err
    assert f"{tmp_path}/checkpoint1.pt: cannot be written: File too large" in message
    assert load_checkpoint(tmp_path / "checkpoint_last.pt").progress.num_updates == 3
    left = ["checkpoint_1_3.pt", "checkpoint_best.pt", "checkpoint_last.pt", *BESIDES]
    assert sorted(os.listdir(tmp_path)) == left


@pytest.mark.parametrize("flag", ["--restore-file", "--finetune-from-model"])
def test_a_missing_checkpoint_stops_the_job_before_it_trains(data, tmp_path, flag):
    outcome = train(data, tmp_path / "run", flag, "typo.pt", status=2)
    assert f"typo.pt: {flag} names a file that does not exist" in outcome.err
    assert not list(tmp_path.glob("run/*"))


def test_a_second_job_is_kept_out_of_a_save_directory(data, run, monkeypatch):
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0)
    record = (run / "metrics.jsonl").read_bytes()
    held = lock.lock_directory(str(run))
    assert "is running in this save directory" in train(data, run, updates=9, status=2).err
    held.release()
    assert (run / "metrics.jsonl").read_bytes() == record


def test_a_requeued_job_resumes_whatever_its_flags_say(data, whole, tmp_path):
    flags = ["--restore-file", whole / "checkpoint1.pt", "--reset-optimizer", "--reset-dataloader"]
    train(data, tmp_path / "once", *flags, updates=5)
    train(data, tmp_path / "twice", *flags, updates=2)
    log = train(data, tmp_path / "twice", *flags, updates=5).out
    assert "ignoring --reset-optimizer, --reset-dataloader, --restore-file" in log
    assert_same_tensors(weights(tmp_path / "twice"), weights(tmp_path / "once"))
    assert curve(tmp_path / "twice") == curve(tmp_path / "once")


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        # Two updates after the one at 6: (epoch, position, updates, Adam's steps, best is kept)
        ("--reset-lr-scheduler", (3, 0, 8, 8, True)),
        ("--reset-meters", (3, 0, 8, 8, False)),
        ("--reset-dataloader", (1, 2, 8, 8, True)),
        ("--reset-optimizer", (3, 0, 2, 2, False)),
    ],
)
def test_each_reset_drops_its_own_part(data, run, flag, expected):
    payload = torch.load(run / "checkpoint_2_6.pt", weights_only=True)
    payload["progress"]["best"] = 0.001
    torch.save(payload, run / "checkpoint_last.pt")
    train(data, run, flag, updates=expected[2])
    after = load_checkpoint(run / "checkpoint_last.pt")
    at = after.progress
    assert (at.epoch, at.position, at.num_updates, after.optimizer.steps, at.best < 1) == expected


@pytest.mark.slow
@pytest.mark.extended
def test_a_short_soak():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/soak", "10"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("10 kills")
