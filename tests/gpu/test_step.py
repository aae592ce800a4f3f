"""Every variant of the GPU's step gives the CPU's curve."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest

from tests.gpu.jobs import (
    IS_SIMULATED,
    JOB,
    assert_follows_the_cpu,
    fused_kernels,
    needs_gpu,
    on_cpu,
    train,
)
from tests.optim.rig import assert_identical
from tests.optim.runs import last
from tests.support.commands import TINY, curve, record, seqtrain

pytestmark = needs_gpu

KERNELS = "triton linear dropout norm loss gradients"
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
# The job, what only the GPU is given, and the fused kernels that must have run.
CASES = {
    "fairseq's flags": ("--fp16 --fp16-init-scale 8", "", f"{KERNELS} attention graphs update"),
    "fp32, packed": (
        f"--pack --update-freq 2 --activation-dropout 0.1 --label-smoothing 0.1 {PRE_NORM}"
        " --criterion label_smoothed_cross_entropy --share-all-embeddings",
        "",
        f"{KERNELS} attention graphs update",
    ),
    "a small recipe's": (
        f"--pack --bf16 --optimizer muon --rdrop-alpha 1 {PRE_NORM}",
        "",
        f"{KERNELS} attention graphs",
    ),
    "recomputed": (
        "--pack --bf16 --checkpoint-activations --activation-fn gelu --layernorm-embedding",
        "--no-cuda-graphs",
        f"{KERNELS} attention update",
    ),
    "attention dropout": (
        "--pack --bf16 --attention-dropout 0.5",
        "",
        f"{KERNELS} attention graphs update",
    ),
    "attention dropout without our kernel": ("--attention-dropout 0.5", "--no-gpu-kernels", ""),
    "LayerDrop": (
        "--pack --bf16 --encoder-layerdrop 0.4 --decoder-layerdrop 0.4 --report-accuracy"
        " --ignore-prefix-size 1",
        "",
        f"{KERNELS} attention graphs update",
    ),
    "torch's operations": ("--pack --fp16 --weight-decay 0.1", "--no-gpu-kernels", "graphs"),
    "compiled": ("--pack --rdrop-alpha 1", "--compile --cuda-graphs", "graphs"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_curve_is_the_cpus(data, tmp_path, case):
    job, speed, kernels = CASES[case]
    train(data, tmp_path, f"{job} {speed}")
    assert fused_kernels(tmp_path) == dict.fromkeys(kernels.split(), True)
    assert_follows_the_cpu(data, tmp_path, job)


def test_fp16_skips_the_steps_that_the_cpu_skips_also_in_a_graph(data, tmp_path):
    job = "--pack --fp16 --fp16-init-scale 32768 --max-update 3 --lr-scheduler inverse_sqrt"
    job += " --warmup-updates 5"
    train(data, tmp_path, job)
    assert curve(tmp_path, "skipped") == curve(on_cpu(data, job), "skipped")
    assert curve(tmp_path, "skipped")[0] >= 3
    assert_follows_the_cpu(data, tmp_path, job)


def backwards_if_simulated():
    """A GPU runs a kernel's programs in any order, while the interpreter keeps to one."""
    if not IS_SIMULATED:
        return nullcontext()
    from triton.runtime.interpreter import interpreter_builder as builder

    start = builder.set_grid_idx

    def from_the_end(*place):
        start(*(size - 1 - index for size, index in zip(builder.grid_dim, place, strict=True)))

    return mock.patch.object(builder, "set_grid_idx", from_the_end)


@pytest.mark.extended
def test_a_resumed_run_has_the_bits_of_a_whole_one(data, tmp_path):
    job = "--attention-dropout 0.1 --max-tokens 400"  # fp32 shows the order of a sum.
    job += " --encoder-attention-heads 1 --decoder-attention-heads 1"
    with mock.patch("seqtrain.ops.check.check"):  # Other tests spend the time for it.
        train(data, tmp_path / "whole", f"{job} --max-update 2")
        with backwards_if_simulated():
            for updates in (1, 2):
                train(data, tmp_path / "split", f"{job} --max-update {updates}")
    whole, split = (last(tmp_path / run) for run in ("whole", "split"))
    assert_identical(split.model, whole.model)
    assert_identical(split.optimizer.tensors, whole.optimizer.tensors)


def test_validation_and_its_bleu_are_the_cpus(data, tmp_path):
    job = [*TINY, "--max-tokens", 512, "--max-update", 1, "--bf16", "--pack", "--eval-bleu"]
    job += ["--eval-bleu-args", '{"beam": 1, "max_len_b": 2}', "--distributed-world-size", 1]
    seqtrain("train", data, *job, "--save-dir", tmp_path / "gpu")
    seqtrain("train", data, *job, "--cpu", "--save-dir", tmp_path / "cpu")
    (found,), (expected,) = (record(tmp_path / run, "valid") for run in ("gpu", "cpu"))
    assert found["ntokens"] == expected["ntokens"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-2)
    assert found["bleu"] == pytest.approx(expected["bleu"], abs=0.5)


def test_fp16_syncs_no_file_at_each_update(data, tmp_path):
    with mock.patch("os.fsync", wraps=os.fsync) as fsync:
        flags = ["--fp16", "--no-gpu-kernels", "--max-update", 100, "--max-tokens", 16, "--no-save"]
        seqtrain("train", data, *JOB, *flags, "--distributed-world-size", 1, "--save-dir", tmp_path)
    assert len(curve(tmp_path)) == 100
    assert fsync.call_count <= 6
