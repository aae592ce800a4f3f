"""Precision, clipping, sparse tables and n-grams on one CUDA device, compared with the CPU."""

import pytest
import torch

from seqtrain.ops.dropout import step_key
from seqtrain.optim.precision import round_stochastically
from tests.optim.rig import OPTIMIZERS, Rig, assert_identical, assert_near
from tests.optim.runs import all_features, last, train
from tests.support.commands import curve, record

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"
ONE_GPU = ("--distributed-world-size", 1)


@pytest.mark.parametrize("clipping", ["--clip-tensor-norm 1", "--clip-tensor-value -1 0.5"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fp16_updates_and_skips_are_the_cpus(name, clipping):
    sparse = "" if name == "adafactor" else "--sparse-embed-grad"
    flags = f"{OPTIMIZERS[name]} --fp16 {sparse} {clipping} --clip-norm 1"
    start = torch.linspace(-1, 1, 12).view(3, 4)
    rigs = [Rig(flags, device=device, matrix=start, table=start) for device in (DEVICE, "cpu")]
    for step, size in enumerate([1, 1e6, 2, 3]):
        gradient = torch.randn(3, 4, generator=torch.Generator().manual_seed(step)) * size
        rows = list(zip([0, 2, 2], gradient.tolist(), strict=True))
        assert {rig.step(matrix=gradient, table=rows).is_finite for rig in rigs} == {size < 1e6}
    for tensor in ("matrix", "table"):
        assert_near(rigs[0][tensor], rigs[1][tensor], 1e-4)


def test_stochastic_rounding_is_the_cpus():
    value, key = torch.linspace(-3, 3, 10_000), step_key(1, 0)
    rounded = round_stochastically(value.to(DEVICE), key.to(DEVICE))
    assert_identical(rounded.cpu(), round_stochastically(value, key))


@pytest.mark.parametrize(
    "precision",
    [
        *("--precision=fp32", "--precision=auto", "--bf16", "--fp16", "--amp"),
        *("--memory-efficient-bf16", "--memory-efficient-fp16"),
    ],
)
def test_all_four_features_follow_the_cpu_through_a_resume(data, tmp_path, precision):
    flags = all_features(tmp_path / "vectors.txt")
    train(data, tmp_path / "cpu", *flags, updates=20)
    for updates in (7, 20):
        train(data, tmp_path / "gpu", *flags, precision, updates=updates, device=ONE_GPU)
    assert record(tmp_path / "gpu", "run")[-1]["backend"] == DEVICE
    tolerance = 2e-3 if "fp32" in precision else 5e-2
    assert curve(tmp_path / "gpu") == pytest.approx(curve(tmp_path / "cpu"), abs=tolerance)


def test_divergence_replaces_no_checkpoint(data, tmp_path):
    train(data, tmp_path, "--fp16", updates=20, device=ONE_GPU)
    good = last(tmp_path).model
    failed = train(data, tmp_path, "--fp16", "--lr", 1e4, updates=60, device=ONE_GPU, status=4)
    assert "diverged at update 22" in failed.err
    assert_identical(last(tmp_path).model, good)
