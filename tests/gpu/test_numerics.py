"""Precision, clipping, sparse embeddings and n-grams on one CUDA device, compared with the CPU."""

import pytest
import torch

from seqtrain.ops.cuda.torch_ops import CudaOps
from seqtrain.ops.dropout import step_key
from seqtrain.ops.fused_kernels import FusedKernels
from seqtrain.optim.precision import round_stochastically
from tests.gpu.jobs import needs_gpu
from tests.optim.rig import OPTIMIZERS, BareModel, Rig, assert_identical, assert_near
from tests.optim.runs import all_features, last, train
from tests.support.commands import curve, record

pytestmark = needs_gpu

DEVICE = "cuda"
ONE_GPU = ("--distributed-world-size", 1)


@pytest.fixture
def rigs(monkeypatch):
    """One on the device, which takes the fused update where there is one, and one on the CPU."""

    def build(flags, **values):
        ops = CudaOps()
        ops.fused_kernels = FusedKernels()
        ops.fused_kernels.outcomes |= {"triton": True, "update": True}
        with monkeypatch.context() as patch:
            patch.setattr(BareModel, "ops", ops)
            on_device = Rig(flags, device=DEVICE, **values)
        return on_device, Rig(flags, **values)

    return build


FORMATS = {
    "--fp16 --clip-tensor-norm 1 --store-ema": 1e-4,
    "--memory-efficient-fp16 --clip-tensor-value -1 0.5": 2e-3,
    "--memory-efficient-bf16 --clip-tensor-norm 1 --clip-tensor-relative": 2**-7,
    "--weight-decay 0.2": 1e-5,
}


@pytest.mark.parametrize("flags", FORMATS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_and_skips_are_the_cpus(rigs, name, flags):
    sparse = "" if name == "adafactor" else "--sparse-embed-grad"
    start, generator = torch.linspace(-1, 1, 12).view(3, 4), torch.Generator().manual_seed(0)
    values = {"matrix": start, "twin": -start / 2, "vector": start[0], "embedding": start}
    gpu, cpu = rigs(f"{OPTIMIZERS[name]} {flags} {sparse} --clip-norm 1", **values)
    for size in [1, 1e6, 2, 3]:
        matrix, twin, rows = torch.randn(3, 3, 4, generator=generator) * size
        gradients = {"matrix": matrix, "twin": twin / 9, "vector": twin[0]}
        gradients["embedding"] = list(zip([2, 0, 2], rows.tolist(), strict=True))
        skips = size == 1e6 and "fp16" in flags
        assert {rig.step(**gradients).is_finite for rig in (gpu, cpu)} == {not skips}
    for tensor in values:
        assert_near(gpu[tensor], cpu[tensor], FORMATS[flags])
        assert_near(gpu.in_model(tensor), cpu.in_model(tensor), max(1e-3, FORMATS[flags]))
    torch.testing.assert_close(gpu.states(), cpu.states(), atol=1e-3, rtol=2e-2)
    if "ema" in flags:
        torch.testing.assert_close(gpu.trainer.ema.state_dict(), cpu.trainer.ema.state_dict())


@pytest.mark.parametrize("optimizer", ["sgd", "adafactor --clip-threshold 1e9"])
def test_each_parameter_rounds_with_the_cpus_noise(rigs, optimizer):
    """Other noise would round about half of the elements the other way."""
    values = dict.fromkeys(("first", "second"), torch.ones(10, 50))
    gpu, cpu = rigs(f"--optimizer {optimizer} --lr 0.001953125 --memory-efficient-bf16", **values)
    for rig in (gpu, cpu):
        rig.step(**values)
    assert not cpu["first"].equal(cpu["second"])
    for name in values:
        assert (gpu[name] != cpu[name]).sum() <= 2


def test_stochastic_rounding_is_the_cpus():
    value, key = torch.linspace(-3, 3, 10_000), step_key(1, 0)
    rounded = round_stochastically(value.to(DEVICE), key.to(DEVICE))
    assert_identical(rounded.cpu(), round_stochastically(value, key))


@pytest.mark.parametrize("precision", ["--precision=auto", "--amp", "--memory-efficient-bf16"])
def test_all_four_features_follow_the_cpu_through_a_resume(data, tmp_path, precision):
    flags = all_features(tmp_path / "vectors.txt")
    train(data, tmp_path / "cpu", *flags, updates=5)
    for updates in (2, 5):
        train(data, tmp_path / "gpu", *flags, precision, updates=updates, device=ONE_GPU)
    assert record(tmp_path / "gpu", "run")[-1]["backend"] == DEVICE
    assert curve(tmp_path / "gpu") == pytest.approx(curve(tmp_path / "cpu"), abs=2e-2)


def test_divergence_replaces_no_checkpoint(data, tmp_path):
    train(data, tmp_path, "--fp16", updates=20)
    good = last(tmp_path).model
    flags = ("--fp16", "--lr", 1e4, "--no-gpu-kernels")
    failed = train(data, tmp_path, *flags, updates=60, device=ONE_GPU, status=4)
    assert "diverged at update 22" in failed.err
    assert_identical(last(tmp_path).model, good)
