"""A GPU that is old, broken or wrong, as the start of a job meets it."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from seqtrain.data.flat import FlatSide
from seqtrain.ops.mask import AttentionMask
from tests.gpu.jobs import assert_follows_the_cpu, fused_kernels, needs_gpu, needs_simulation, train
from tests.support.commands import record, seqtrain

pytestmark = needs_gpu

JOB = "--pack --bf16 --max-update 3"


def wrong_loss():
    from seqtrain.ops.cuda import triton_ops

    loss = triton_ops._loss
    return mock.patch.object(triton_ops, "_loss", lambda *given: loss(*given) * 1.1)


def flat_attention_that_sees_the_future():
    def causal(side):
        return AttentionMask(side, side, is_causal=not isinstance(side, FlatSide))

    return mock.patch.object(AttentionMask, "causal", causal)


def failures(run):
    return {name for name, ran in fused_kernels(run).items() if not ran}


def test_kernels_that_differ_or_fail_give_way_to_their_reference(data, tmp_path):
    step = "seqtrain.optim.fused.FusedUpdate.step"
    with (
        wrong_loss(),
        flat_attention_that_sees_the_future(),
        mock.patch(step, side_effect=RuntimeError("ptxas failed")),
        mock.patch.object(torch.cuda.CUDAGraph, "replay"),
    ):
        log = train(data, tmp_path, JOB).out
    assert failures(tmp_path) == {"loss", "attention", "update", "graphs"}
    assert "fused kernel for update fails" in log and "ptxas failed" in log
    assert_follows_the_cpu(data, tmp_path, JOB)


def test_without_triton_torchs_operations_run(data, tmp_path):
    with mock.patch.dict(sys.modules, {"seqtrain.ops.cuda.triton_ops": None}):
        train(data, tmp_path, JOB)
    assert fused_kernels(tmp_path) == {"triton": False, "attention": True, "graphs": True}
    assert_follows_the_cpu(data, tmp_path, JOB)


def test_triton_without_pythons_headers_gets_one_warning_with_the_remedy(data, tmp_path):
    from seqtrain.ops.cuda import kernels

    failure = subprocess.CalledProcessError(1, ["gcc", "main.c"])
    with mock.patch.object(type(kernels.mask_rows), "run", side_effect=failure):
        log = train(data, tmp_path, "--bf16 --max-update 1").out
    assert failures(tmp_path) == {"triton"}
    assert log.count("fused kernel for") == 1 and "python3-dev" in log


@needs_simulation
@pytest.mark.parametrize(
    "norms", ["", "--encoder-normalize-before --decoder-normalize-before --attention-dropout 0.1"]
)
def test_training_runs_only_kernel_variants_that_were_checked(data, tmp_path, monkeypatch, norms):
    from tests.simulated_gpu.device import GPU

    checked, trained = set(), set()

    def note(launch, result):
        """Triton compiles a kernel for each set of constants, dtypes and absent pointers."""
        if launch.read is not None and launch.name != "update":
            variant = [launch.name]
            for name, value in launch.kwargs.items():
                if name.isupper():
                    variant.append(f"{name}={value}")
                elif torch.is_tensor(value):
                    variant.append(f"{name}:{value.dtype}")
                elif isinstance(value, tuple):
                    variant.append(f"{name}*{len(value)}")
            (checked if GPU.phase == "other" else trained).add(" ".join(variant))

    monkeypatch.setattr(GPU, "observers", [note])
    train(data, tmp_path, f"--fp16 --fp16-init-scale 1 --max-update 1 {norms}")
    assert trained and trained - checked == set()


def test_a_backward_pass_that_drops_other_weights_is_found(data, tmp_path):
    from seqtrain.ops.cuda.functions import SentenceAttention

    backward, job = SentenceAttention.backward, "--bf16 --attention-dropout 0.1 --max-update 1"

    def shifted(ctx, grad):
        if ctx.arguments["offsets"] is not None:
            ctx.arguments["offsets"] = ctx.arguments["offsets"] + 1
        return backward(ctx, grad)

    with mock.patch.object(SentenceAttention, "backward", shifted):
        assert "sentence kernel for attention fails" in train(data, tmp_path, job).out
    assert failures(tmp_path) == {"attention"}
    assert_follows_the_cpu(data, tmp_path, job)


@needs_simulation
def test_a_job_in_fp32_is_told_of_bf16(data, tmp_path):
    assert "--bf16 would be faster" in train(data, tmp_path, "--no-gpu-kernels --max-update 1").out


@needs_simulation
def test_a_t4_takes_fp16_and_is_warned_of_bf16(data, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.simulated_gpu.device.GPU.capability", (7, 5))
    log = train(data, tmp_path / "auto", "--precision auto --max-update 1").out
    assert "--fp16" not in log and "flash" not in log and "memory-efficient" in log
    assert record(tmp_path / "auto", "run")[0]["precision"] == "fp16"
    assert not failures(tmp_path / "auto")
    log = train(data, tmp_path / "bf16", "--bf16 --max-update 1 --no-gpu-kernels").out
    assert "no tensor cores for bf16. --fp16 is" in log


@needs_simulation
def test_muon_on_a_t4_multiplies_in_fp16_and_follows_the_cpu(data, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.simulated_gpu.device.GPU.capability", (7, 5))
    job = "--fp16 --fp16-init-scale 8 --optimizer muon"
    with mock.patch("torch.baddbmm", wraps=torch.baddbmm) as product:
        train(data, tmp_path, f"{job} --no-gpu-kernels")
    assert {call.args[0].dtype for call in product.call_args_list} == {torch.float16}
    assert_follows_the_cpu(data, tmp_path, job)


@pytest.mark.parametrize(
    ("text", "status", "remedy"),
    [
        ("CUDA error: no kernel image is available for execution on the device", 2, "cu126 wheel"),
        ("The NVIDIA driver on your system is too old (found version 12020).", 2, "driver 580"),
        ("CUDA error: out of memory", 4, "nvidia-smi"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(data, tmp_path, text, status, remedy):
    with mock.patch("torch.cuda.set_device", side_effect=RuntimeError(text)):
        assert remedy in train(data, tmp_path, "", status=status).err
    assert not list(tmp_path.iterdir())


def test_selftest_names_the_wrong_kernel_alone():
    with wrong_loss(), mock.patch("seqtrain.parity.selftest._COMPARED_UPDATES", 2):
        outcome = seqtrain("selftest", status=3)
    assert "loss: Mismatch" in outcome.out and "differs from the CPU in: loss." in outcome.err
    assert "norm: agrees" in outcome.out and "short run   agrees" in outcome.out
    assert torch.cuda.get_device_name(0) in outcome.out and "tokens a second" in outcome.out
