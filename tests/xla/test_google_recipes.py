"""The command lines of Google's TPU tests run with a small model, and its log checks read ours.

They ask for 8 cores and 25 epochs. That is 1 and 5 here, unless SEQTRAIN_WHOLE_RECIPES is set.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.launch.forks import seqtrain_fork
from tests.support import recipes
from tests.support.commands import ROOT, child_environment, record, seqtrain

pytestmark = pytest.mark.slow

CORES, EPOCHS = (8, 25) if os.environ.get("SEQTRAIN_WHOLE_RECIPES") else (1, 5)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return recipes.preprocess_english_german(tmp_path_factory.mktemp("data"), "--joined-dictionary")


def command_line(data, *flags):
    return [data, *recipes.GOOGLE_TRAIN, *flags, *recipes.SMALL_MODEL, f"--num_cores={CORES}"]


def train(data, *flags):
    return seqtrain_fork(Path("log"), "train", *command_line(data, *flags))


def run_train_py(data, folder, *flags, **environment):
    done = subprocess.run(
        [sys.executable, ROOT / "train.py", *command_line(data, *flags)],
        cwd=folder,
        env=child_environment(**environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:]
    return done.stdout


def test_the_convergence_run_and_its_two_checks(data, tmp_path):
    flags = *recipes.GOOGLE_FULL, f"--max-epoch={EPOCHS}", "--save-dir=run"
    log = run_train_py(data, tmp_path, *flags, XLA_USE_BF16="1")
    run = tmp_path / "run"
    assert {p.name for p in run.glob("checkpoint[0-9]*")} == {
        f"checkpoint{epoch}.pt" for epoch in range(5, EPOCHS + 1, 5)
    }
    assert recipes.googles_wps(log) == pytest.approx(record(run, "epoch")[-1]["wps"], abs=1)
    path = run / f"checkpoint{EPOCHS}.pt"
    # XLA_USE_BF16 means --bf16, and leaves the masters in fp32.
    master = torch.load(path, weights_only=True)["model"]["decoder.layers.0.fc1.weight"]
    assert record(run, "run")[0]["precision"] == "bf16"
    assert not torch.equal(master, master.bfloat16().float())
    output = seqtrain("generate", data, *recipes.GOOGLE_GENERATE, "--path", path).out
    assert recipes.googles_bleu(output) == int(float(output.split("BLEU4 = ")[1].split(",")[0]))


def test_the_short_run_that_saves_nothing(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = train(data, *recipes.GOOGLE_FUNCTIONAL)
    assert "valid on 'test' subset" in log and not list(tmp_path.rglob("*.pt"))


def test_the_short_run_that_resumes(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for epoch in (1, 2):
        log = train(data, *recipes.GOOGLE_CHECKPOINT, f"--max-epoch={epoch}")
        assert f"epoch 00{epoch} |" in log and f"epoch 00{3 - epoch} |" not in log
