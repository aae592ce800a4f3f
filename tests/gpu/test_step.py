"""Every form of the GPU's step gives the CPU's curve."""

import pytest
import torch

from tests.support.commands import TINY, curve, record, seqtrain

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

JOB = (
    *(*TINY, "--pack", "--max-tokens", 256, "--max-update", 20, "--update-freq", 2),
    *("--dropout", 0.1, "--activation-dropout", 0.1, "--distributed-world-size", 1),
)


@pytest.mark.parametrize(
    ("job", "speed"),
    [
        ((), ()),
        ((), ("--cuda-graphs",)),
        ((), ("--compile",)),
        (("--rdrop-alpha", 1, "--optimizer", "muon"), ("--compile", "--cuda-graphs")),
        (("--attention-dropout", 0.1), ("--portable-attention-dropout", "--cuda-graphs")),
        (("--bf16",), ("--cuda-graphs",)),
        (("--fp16",), ("--cuda-graphs",)),
    ],
)
def test_the_curve_is_the_cpus(data, tmp_path, job, speed):
    seqtrain("train", data, *JOB, *job, "--cpu", "--save-dir", tmp_path / "cpu")
    seqtrain("train", data, *JOB, *job, *speed, "--save-dir", tmp_path / "gpu")
    assert record(tmp_path / "gpu", "run")[0]["backend"] == "cuda"
    tolerance = 3e-2 if {"--bf16", "--fp16"} & set(job) else 1e-3
    assert curve(tmp_path / "gpu") == pytest.approx(curve(tmp_path / "cpu"), abs=tolerance)


def test_translations_are_the_cpus(data, tmp_path):
    seqtrain("train", data, *JOB, "--max-update", 200, "--save-dir", tmp_path)
    generate = ("generate", data, "--path", tmp_path / "checkpoint_last.pt", "--max-len-b", 20)
    on_gpu, on_cpu = (
        sorted(line.split("\t")[::2] for line in log.splitlines() if line.startswith("H-"))
        for log in (seqtrain(*generate).out, seqtrain(*generate, "--cpu").out)
    )
    assert on_gpu and on_gpu == on_cpu
