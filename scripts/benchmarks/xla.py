"""What an update costs an XLA device's host, replayed and traced.

Run as a process, this trains on XLA's CPU device and prints the two figures of one of them.
"""

import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.processes import run
from benchmarks.workloads import Bench

# The host's work depends on the number of tensors and of their shapes, and not on their size.
_JOB = """
    --tpu --num_cores 1 --recipe base --bf16 --input_shapes 1x32 --max-update 16
    --encoder-embed-dim 32 --encoder-ffn-embed-dim 64 --decoder-embed-dim 32
    --decoder-ffn-embed-dim 64 --disable-validation --no-save
"""
_FIRST_STEADY_UPDATE = 4
# Optimising the CPU device's code would take minutes, and changes nothing for the host.
_ENVIRONMENT = (
    "PJRT_DEVICE=CPU",
    "XLA_FLAGS=--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false",
)


def replay(bench: Bench) -> None:
    """the host's CPU time for an update of --recipe base's depth on XLA, replayed and traced"""
    builder = Path(__file__).parents[1] / "environment"
    python = os.environ.get("SEQTRAIN_XLA_PYTHON")
    python = python or subprocess.check_output([builder, "xla"], text=True).strip()
    print("\n| update | host CPU ms | xla:: calls |\n| --- | --- | --- |")
    for way in ("replayed", "traced"):
        job = (bench.data, *_JOB.split(), "--save-dir", bench.fresh_folder())
        lines = run(["env", *_ENVIRONMENT, python, "-m", __name__, way, *job]).lines
        print(*(line for _, line in lines if line.startswith(f"| {way} |")), flush=True)


def _measure(way: str, flags: list[str]) -> None:
    from unittest import mock

    from seqtrain.cli.train import parse_args
    from seqtrain.config.sources import given_values
    from seqtrain.launch.start import single_backend
    from seqtrain.plan.job import plan_job
    from seqtrain.train.job import train
    from seqtrain.train.trainer import Trainer

    plan = plan_job(given_values(parse_args(flags)))
    backend, train_step = single_backend(plan.config.distributed), Trainer.train_step
    from torch_xla.debug import metrics

    readings = []

    def measured_step(trainer: Trainer, batches: Any) -> Any:
        """From one update's start to the next, so that the loop around it counts too."""
        names = [name for name in metrics.counter_names() if name.startswith("xla::")]
        readings.append((1000 * time.thread_time(), sum(map(metrics.counter_value, names))))
        return train_step(trainer, batches)

    capture = backend.capture if way == "replayed" else lambda step: step
    with (
        mock.patch.object(backend, "capture", capture),
        mock.patch.object(Trainer, "train_step", measured_step),
    ):
        train(plan, backend)
    milliseconds, calls = (
        statistics.median(after - before for before, after in pairwise(column))
        for column in zip(*readings[_FIRST_STEADY_UPDATE - 1 :], strict=True)
    )
    print(f"| {way} | {milliseconds:.1f} | {calls:,.0f} |")


if __name__ == "__main__":
    _measure(sys.argv[1], sys.argv[2:])
