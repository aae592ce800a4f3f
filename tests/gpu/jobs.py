"""One tiny job, on the GPU and on the CPU."""

import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from seqtrain.metrics.tolerances import DEFAULTS
from tests.support.commands import TINY, curve, record, seqtrain

IS_SIMULATED = "tests.simulated_gpu.runtime" in sys.modules
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulated GPU")

JOB = [*TINY, "--max-tokens", 128, "--dropout", 0.1, "--max-update", 5, "--disable-validation"]


def train(data, save_dir, flags, status=0):
    words = [*JOB, "--distributed-world-size", 1, *flags.split(), "--save-dir", save_dir]
    return seqtrain("train", data, *words, status=status)


@cache
def on_cpu(data, flags):
    folder = Path(data).parent / "cpu" / str(on_cpu.cache_info().misses)
    train(data, folder, f"{flags} --cpu")
    return folder


def assert_follows_the_cpu(data, run, flags):
    assert_same_curve(run, on_cpu(data, flags))


def assert_same_curve(run, expected):
    """Within a fifth of the tolerances that `seqtrain check` documents."""
    start = record(run, "run")[-1]
    allowed = DEFAULTS[start["precision"]]
    assert start["backend"] == "cuda"
    assert curve(run, "ntokens") == curve(expected, "ntokens")
    assert curve(run) == pytest.approx(curve(expected), abs=allowed.loss / 5)
    assert curve(run, "gnorm") == pytest.approx(curve(expected, "gnorm"), rel=allowed.gnorm / 5)


def fused_kernels(run):
    return record(run, "run")[-1].get("fast_forms") or {}
