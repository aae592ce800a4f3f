import os
import signal
import subprocess
from pathlib import Path

import pytest

from seqtrain.config.parser import parse_given
from seqtrain.config.train import TrainSettings

SCRIPT = Path(__file__).parents[2] / "scripts" / "slurm_example.sbatch"
SIGUSR1, SIGTERM = 128 + signal.SIGUSR1, 128 + signal.SIGTERM


@pytest.mark.parametrize("status", [0, 3, 4, SIGUSR1, SIGTERM])
def test_the_job_keeps_its_status_and_is_requeued_at_the_time_limit_only(tmp_path, status):
    for name, ending in (("srun", status), ("scontrol", 0)):
        stand_in = tmp_path / name
        stand_in.write_text(f'#!/bin/sh\nprintf "%s\\n" {name} "$@"\nexit {ending}\n')
        stand_in.chmod(0o755)
    done = subprocess.run(
        ["bash", SCRIPT, "my data", "my run", "--seed", "7"],
        env={"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "42"},
        capture_output=True,
        text=True,
    )
    training, _, requeueing = done.stdout.partition("scontrol\n")
    assert done.returncode == status
    assert requeueing.split() == (["requeue", "42"] if status == SIGUSR1 else [])
    given = parse_given(
        TrainSettings, training.partition("seqtrain\ntrain\n")[2].splitlines(), "train"
    )
    assert (given["data"], given["save_dir"], given["seed"]) == ("my data", "my run", 7)
