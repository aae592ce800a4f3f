"""LoRA on several workers."""

from functools import partial

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from tests.launch.forks import by_flags, job
from tests.launch.jobs import Training, launch
from tests.support.commands import curve, record, seqtrain
from tests.support.lora import lora_job

pytestmark = pytest.mark.slow

SHARDINGS = ["", "--zero-sharding os", "--ddp-backend fully_sharded"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 2e-2)])
def test_two_workers_give_the_run_of_one(data, tmp_path, precision, tolerance):
    words = *lora_job(data, tmp_path), "--batch-size", 16, "--max-update", 4, "--cpu"
    words += "--precision", precision, "--lr", 0.01, "--adam-eps", 1e-3
    alone, runs = tmp_path / "alone", [tmp_path / str(n) for n in range(len(SHARDINGS))]
    seqtrain("train", *words, "--update-freq", 2, "--save-dir", alone)
    trainings = [
        Training([*words, *sharding.split(), "--save-dir", run])
        for sharding, run in zip(SHARDINGS, runs, strict=True)
    ]
    with job(tmp_path, partial(launch, trainings), placed=by_flags, size=2) as forks:
        for fork in forks:
            fork.output(0)
    for run in runs:
        assert record(run, "run")[0]["world_size"] == 2
        assert curve(run) == pytest.approx(curve(alone), abs=tolerance)
        found, expected = (load_checkpoint(each).model for each in (run, alone))
        torch.testing.assert_close(found, expected, atol=tolerance / 2, rtol=0)
