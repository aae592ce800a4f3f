"""train_tpu.py as a scheduler sees it: stopped by a signal, started again, failing its gate."""

import re
import signal

import pytest
import torch

from tests.launch.forks import seqtrain_fork
from tests.launch.processes import output_of, started
from tests.support.commands import ROOT, TINY, curve, record, seqtrain

pytestmark = pytest.mark.slow


def test_a_signalled_job_saves_resumes_and_fails_its_gate(data, tmp_path):
    run, job = tmp_path / "run", [data, *TINY, "--input_shapes", "16x16", "--dropout", 0]
    command = [
        *(ROOT / "train_tpu.py", *job, "--num_cores", 2, "--save-dir", run),
        *("--no-epoch-checkpoints", "--log_steps", 2, "--suppress_loss_report", "--metrics_debug"),
    ]
    with started(*command, "--max-epoch", 1000) as process:
        lines = []
        while not lines or "epoch 002:" not in lines[-1]:
            lines.append(process.stdout.readline())
            assert lines[-1], "".join(lines)
        process.send_signal(signal.SIGUSR1)
        first = "".join(lines) + output_of(process, 128 + signal.SIGUSR1)

    stopped = len(curve(run))
    saved = torch.load(run / "checkpoint_last.pt", weights_only=True)
    assert saved["progress"]["num_updates"] == stopped
    mid_epoch = [line for line in lines if "train_inner" in line]
    steps = [re.search(r"epoch 00(\d): +(\d) / 7 ", line).groups() for line in mid_epoch]
    assert steps == [("1", "2"), ("1", "4"), ("1", "6"), ("2", "2")]
    assert all("wps=" in line and "loss=" not in line for line in mid_epoch)
    assert "Metric: CompileTime" in first and "Counter: aten::" not in first
    assert "Warning" not in first and "Traceback" not in first

    end = "--max-update", stopped + 3
    gates = "--target_train_loss", 0.01, "--target_valid_loss", 99
    second = seqtrain_fork(tmp_path / "log", "train", *command[1:], *end, *gates, status=3)
    assert "0.01" in second and record(run, "result")[-1]["status"] == 3

    seqtrain("train", *job, *end, "--cpu", "--update-freq", 2, "--save-dir", tmp_path / "cpu")
    assert curve(run) == pytest.approx(curve(tmp_path / "cpu"), abs=1e-3)
