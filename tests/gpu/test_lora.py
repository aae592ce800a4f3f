"""LoRA through the GPU's kernels and graphs."""

import pytest

from tests.gpu.jobs import fused_kernels, needs_gpu
from tests.support.commands import curve, record, seqtrain
from tests.support.lora import lora_job

pytestmark = needs_gpu


@pytest.mark.parametrize("batches", ["--pack", "--no-pack"])
def test_the_curve_is_the_cpus(data, tmp_path, batches):
    job = *lora_job(data, tmp_path), batches, "--max-tokens", 128, "--max-update", 4, "--lr", 0.02
    job += "--bf16", "--distributed-world-size", 1, "--max-tokens-valid", 999
    gpu, cpu = tmp_path / "gpu", tmp_path / "cpu"
    seqtrain("train", *job, "--save-dir", gpu)
    seqtrain("train", *job, "--save-dir", cpu, "--cpu")
    assert all(fused_kernels(gpu)[name] for name in ("linear", "loss", "graphs", "update"))
    assert curve(gpu) == pytest.approx(curve(cpu), abs=1e-2)
    assert curve(gpu, "gnorm") == pytest.approx(curve(cpu, "gnorm"), rel=0.02)
    found, expected = ([entry["loss"] for entry in record(run, "valid")] for run in (gpu, cpu))
    assert found == pytest.approx(expected, abs=1e-2) and found[-1] < found[0] - 0.1
