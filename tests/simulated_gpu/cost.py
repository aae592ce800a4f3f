"""Counts one steady update on the simulated GPU, and models its speed on an H100.

The pairs are generated: 29 tokens a side, of 32,768 types. Flags are those of `seqtrain train`.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np

from seqtrain.config.sources import parse_train_settings
from seqtrain.config.train import TrainConfig
from seqtrain.errors import SeqtrainError
from seqtrain.launch.start import single_backend
from seqtrain.ops.cuda import kernels
from seqtrain.parity.generated import generate_data
from seqtrain.train.job import build_trainer
from tests.simulated_gpu import cost_model
from tests.simulated_gpu.cost_model import Cost, moving, price, size_of
from tests.simulated_gpu.device import GPU
from tests.simulated_gpu.graphs import Graph
from tests.simulated_gpu.triton_kernels import REAL_TILE
from tests.support.plans import plan_of

LENGTH, TYPES = 29, 32_768
_WARM_UP_UPDATES = 3
# fairseq's update needs apex, so it is assumed: 10.4 ms for Transformer big's 210M parameters.
_FAIRSEQ_UPDATE_SECONDS = 10.4e-3 / 210e6
_FAIRSEQ_MODEL_FLAGS = ("encoder_", "decoder_", "share_", "no_", "layernorm_", "max_", "activation")


class Counter:
    def __init__(self):
        self.phases, self.operators = defaultdict(Cost), defaultdict(Cost)
        self.launches, self.passes_in_python = 0, False

    def __call__(self, launch, result):
        if launch.read is None:
            cost = price(launch.name, launch.args, launch.kwargs, result)
        else:
            cost = moving(size_of(launch.read) + size_of(launch.written))
        phase = launch.in_graph or GPU.phase
        self.phases[phase] += cost
        self.operators[phase, launch.name] += cost
        if not launch.in_graph:
            self.launches += cost.kernels
            self.passes_in_python |= phase == "backward"


def steady_update(flags):
    """The trainer, and the batches of its fullest update."""
    with tempfile.TemporaryDirectory() as scratch:
        words = [f"{scratch}/data", *flags, "--disable-validation", "--save-dir", scratch]
        cfg = TrainConfig.of(parse_train_settings(words), words[0])
        sizes, rows = cfg.batch, [rows for rows, _ in cfg.batch.buckets]
        padded_tokens = (
            max(rows * length for rows, length in sizes.buckets) if rows else sizes.max_tokens
        )
        pairs = sizes.batch_size or (padded_tokens or 0) // LENGTH
        pairs = 3 * max(pairs, 1) * cfg.optim.batches_per_update(1)
        generate_data(Path(scratch), np.full((2, pairs), LENGTH), TYPES)
        # Without values, initial weights would be wasted, and no kernel could pass its check.
        with (
            mock.patch("seqtrain.model.transformer.initialize"),
            mock.patch("seqtrain.ops.fused_kernels.fault_of", return_value=None),
        ):
            trainer = build_trainer(plan_of(*words), single_backend(cfg.distributed))
        return trainer, max(islice(trainer.loader.rest_of_epoch(1, 0), 4), key=tokens_in)


def tokens_in(batches):
    return sum(int((batch.target.segments > 0).sum()) for (batch,) in batches.rounds)


def count(flags):
    """The report, the counter and the trainer."""
    with mock.patch.object(GPU, "has_values", False), mock.patch.object(kernels, "TILE", REAL_TILE):
        trainer, batches = steady_update(flags)
        for _ in range(_WARM_UP_UPDATES):
            trainer.train_step(batches)
        counter, waits, replays = Counter(), GPU.waits, Graph.replays
        with mock.patch.object(GPU, "observers", [counter]):
            trainer.train_step(batches)
    total, tokens = sum(counter.phases.values(), Cost()), tokens_in(batches)
    host = (counter.launches + Graph.replays - replays) * cost_model.LAUNCH_SECONDS
    host += counter.passes_in_python * len(batches.rounds) * cost_model.PYTHON_SECONDS
    report = {
        **_columns(total),
        "host_waits": GPU.waits - waits,
        "host_milliseconds": round(host * 1e3, 2),
        "tokens": tokens,
        "batches": len(batches.rounds),
        "tokens_per_second": round(tokens / max(total.seconds, host)),
        "phases": {phase: _columns(cost) for phase, cost in counter.phases.items()},
    }
    return report, counter, trainer


def fairseq_beside(report, trainer, python):
    """The same model on as many pairs, one a row."""
    model = trainer.cfg.model.to_dict()
    job = {
        "model_settings": {
            name: value
            for name, value in model.items()
            if name.startswith(_FAIRSEQ_MODEL_FLAGS) or "dropout" in name
        },
        "smoothing": trainer.cfg.criterion.smoothing,
        "dtype": "float32" if trainer.precision.name == "fp32" else "float16",
        "types": TYPES,
        "rows": report["tokens"] // report["batches"] // LENGTH,
        "length": LENGTH,
    }
    done = subprocess.run(
        [python, "-m", "tests.simulated_gpu.fairseq_pass"],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        check=True,
    )
    found = json.loads(done.stdout.splitlines()[-1])
    cost = Cost(**found["cost"])
    update = _FAIRSEQ_UPDATE_SECONDS * sum(p.numel() for p in trainer.model.parameters())
    speed = report["tokens"] / (cost.seconds * report["batches"] + update)
    return {
        "pass": {**_columns(cost), "host_waits": found["waits"]},
        "assumed_update_milliseconds": round(update * 1e3, 2),
        "tokens_per_second": round(speed),
        "ratio": round(report["tokens_per_second"] / speed, 2),
    }


def _columns(cost):
    gigabytes, milliseconds = round(cost.bytes / 1e9, 2), round(cost.seconds * 1e3, 2)
    return {"kernels": cost.kernels, "gigabytes": gigabytes, "milliseconds": milliseconds}


def _print_table(report, operators):
    def row(name, columns):
        print("{:44} {kernels:8,} {gigabytes:10.2f} {milliseconds:12.2f}".format(name, **columns))

    print(f"{'phase':44} {'kernels':>8} {'gigabytes':>10} {'modelled ms':>12}")
    for phase, columns in report["phases"].items():
        row(phase, columns)
        own = {name: cost for (where, name), cost in operators.items() if where == phase}
        for name in sorted(own, key=lambda name: -own[name].seconds):
            row(f"  {name}"[:44], _columns(own[name]))
    row("all", report)
    if fairseq := report["fairseq"]:
        row("fairseq's forward and backward pass", fairseq["pass"])
    print(f"\nhost_waits {report['host_waits']}")
    print(f"host_milliseconds {report['host_milliseconds']}, modelled")
    print(f"tokens_per_second {report['tokens_per_second']:,}, modelled")
    if fairseq:
        print(
            f"{fairseq['ratio']} times fairseq's {fairseq['tokens_per_second']:,}, whose update is "
            f"assumed to take {fairseq['assumed_update_milliseconds']} ms, and its host no time"
        )


def main():
    parser = argparse.ArgumentParser("scripts/gpu_cost", description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--operators", action="store_true", help="list each phase's operators")
    own, flags = parser.parse_known_args()
    try:
        report, counter, trainer = count(flags)
    except SeqtrainError as error:
        parser.exit(error.exit_status, f"error: {error}\n")
    python = os.environ.get("SEQTRAIN_FAIRSEQ_PYTHON")
    report["fairseq"] = fairseq_beside(report, trainer, python) if python else None
    if own.json:
        print(json.dumps(report))
    else:
        _print_table(report, counter.operators if own.operators else {})


if __name__ == "__main__":
    main()
