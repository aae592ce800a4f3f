"""Counts steady updates on the simulated GPU, and models their speed on an H100.

The pairs are generated, with WMT's lengths. Other flags are those of `seqtrain train`.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from seqtrain.data.dataset import Dataset, Sentences
from seqtrain.data.tasks.translation import TranslationTask
from seqtrain.errors import SeqtrainError
from seqtrain.launch.start import single_backend
from seqtrain.ops.cuda import kernels
from seqtrain.parity.generated import generate_data, wmt_like_lengths
from seqtrain.train.job import build_trainer
from seqtrain.train.loader import TrainLoader
from tests.simulated_gpu import cost_model
from tests.simulated_gpu.cost_model import Cost, price_launch
from tests.simulated_gpu.cost_table import print_table
from tests.simulated_gpu.device import GPU
from tests.simulated_gpu.triton_kernels import REAL_TILE
from tests.support.plans import plan_of

_WARM_UP_UPDATES = 3
_PAIRS_ON_DISK = 1000
_USUAL_UPDATES = 20_000
"""The captures are spread over this many updates, unless --max-update is given."""
_FAIRSEQ_MODEL_FLAGS = ("encoder_", "decoder_", "share_", "no_", "layernorm_", "max_", "activation")


class Workload(NamedTuple):
    pairs: int = 1_000_000
    """A smaller corpus would give fairseq's batches more padding."""
    types: int = 32_768
    scanned: int = 2000
    """The updates whose shapes are read, to count graphs and padding."""
    priced: int = 8
    """The updates that are run, spread evenly over the scanned ones' lengths."""


class Generated(Sentences):
    """Token ids by Zipf's law, which are drawn when they are read."""

    def __init__(self, lengths, types):
        self.lengths, self._types = lengths, types

    def gather(self, indices):
        draws = np.random.default_rng(0).random(self.lengths[indices].sum())
        return ((self._types - 4) ** draws).astype(np.int64) + 3


class Counter:
    def __init__(self):
        self.total, self.operators = Cost(), defaultdict(Cost)
        self.launches, self.replayed, self.passes_in_python = 0, 0, False

    def __call__(self, launch, result):
        cost, phase = price_launch(launch, result), launch.in_graph or GPU.phase
        self.total += cost
        self.operators[phase, launch.name] += cost
        if launch.in_graph:
            self.replayed += cost.kernels
        else:
            self.launches += cost.kernels
            self.passes_in_python |= phase == "backward"


@contextmanager
def trainer_for(flags, workload):
    """Its tensors have no values, so initial weights would be wasted, and no check could pass."""
    lengths = wmt_like_lengths(workload.pairs)
    pairs = Dataset("train", *(Generated(side, workload.types) for side in lengths))
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(GPU, "has_values", False),
        mock.patch.object(kernels, "TILE", REAL_TILE),
        mock.patch.object(TranslationTask, "training_set", return_value=pairs),
        mock.patch("seqtrain.model.transformer.initialize"),
        mock.patch("seqtrain.ops.fused_kernels.fault_of", return_value=None),
    ):
        data = generate_data(Path(scratch), lengths[:, :_PAIRS_ON_DISK], workload.types)
        plan = plan_of(data, *flags, "--disable-validation", "--save-dir", scratch)
        yield build_trainer(plan, single_backend(plan.config.distributed))


def scan(loader, workload):
    """Return the first updates of an epoch, and those among them to price."""
    with closing(loader.rest_of_epoch(1, 0)) as epoch:
        updates = list(islice(epoch, workload.scanned))
    ranked = sorted(updates, key=lambda update: sum(b.labels.shape[1] for b in batches_of(update)))
    places = (np.arange(workload.priced) + 0.5) * len(ranked) / workload.priced
    return updates, [ranked[int(place)] for place in places]


def batches_of(update):
    return [batch for (batch,) in update.rounds]


def tokens_in(updates):
    return sum(int((b.target.segments > 0).sum()) for each in updates for b in batches_of(each))


def extra_tokens(batches):
    """Return the padding of both sides, as a share of their real tokens."""
    sides = [side.segments for batch in batches for side in (batch.source, batch.target)]
    real = sum(int(torch.count_nonzero(side.cpu())) for side in sides)
    return round(sum(side.numel() for side in sides) / real - 1, 3)


def count_update(trainer, update):
    trainer.train_step(update)  # This may capture a graph.
    counter, waits = Counter(), GPU.waits
    with mock.patch.object(GPU, "observers", [counter]):
        trainer.train_step(update)
    counter.total += Cost(host_waits=GPU.waits - waits)
    return counter


def count(flags, workload, fairseq_python=None):
    """Return the report, whose counts and times are means for one update."""
    with trainer_for(flags, workload) as trainer:
        updates, priced = scan(trainer.loader, workload)
        moved = [trainer.backend.transfer([b]) for update in updates for b in batches_of(update)]
        trainer._warm_up(trainer.loader.new_shapes(1))
        for _ in range(_WARM_UP_UPDATES):
            trainer.train_step(priced[0])
        counters = [count_update(trainer, update) for update in priced]
        padding = extra_tokens(moved)
        theirs = _fairseq(trainer, workload, fairseq_python) if fairseq_python else None

    layers, rounds = trainer.cfg.model.encoder_layers + trainer.cfg.model.decoder_layers, 0
    host = []
    for update, counter in zip(priced, counters, strict=True):
        rounds += len(update.rounds)
        in_python = counter.passes_in_python * layers
        host.append(cost_model.our_host_seconds(len(update.rounds), in_python, counter))
    total = sum((counter.total for counter in counters), Cost())
    report = _speed([counter.total for counter in counters], host, tokens_in(priced))

    graphs = 0 if counters[0].passes_in_python else len(set(map(_shapes, moved)))
    captures = graphs * cost_model.capture_seconds(layers, total.kernels / rounds)
    run = (trainer.cfg.optim.max_update or _USUAL_UPDATES) * report["milliseconds"] / 1e3
    operators = defaultdict(lambda: defaultdict(Cost))
    for (phase, name), cost in (item for each in counters for item in each.operators.items()):
        operators[phase][name] += cost
    report |= {
        "launches": max(counter.launches for counter in counters),
        "extra_tokens": padding,
        "attention": trainer.backend.ops.fused_kernels.chosen.get("attention", "padded"),
        "useful_scores": round(total.useful_scores / max(total.scores, 1), 3),
        "workspace_gigabytes": round(total.workspace / len(priced) / 1e9, 2),
        "graphs": graphs,
        "capture_seconds": round(captures, 1),
        "phases": {
            phase: {
                **_columns(sum(costs.values(), Cost()), len(priced)),
                "operators": {name: _columns(cost, len(priced)) for name, cost in costs.items()},
            }
            for phase, costs in operators.items()
        },
        "fairseq": theirs,
    }
    if theirs:
        ratio = report["tokens_per_second"] / theirs["tokens_per_second"]
        report["ratio"] = round(ratio, 2)
        report["ratio_with_captures"] = round(ratio * run / (run + captures), 2)
    return report


def _shapes(batch):
    return tuple(getattr(leaf, "shape", leaf) for leaf in tree_leaves(batch))


def _fairseq(trainer, workload, python):
    """The same model and corpus, in fairseq's own batches. Half precision is its --fp16."""
    cfg = replace(trainer.cfg, batch=replace(trainer.cfg.batch, pack=False))
    updates, priced = scan(TrainLoader(cfg, trainer.task, trainer.backend), workload)
    job = {
        "model_settings": {
            name: value
            for name, value in cfg.model.to_dict().items()
            if name.startswith(_FAIRSEQ_MODEL_FLAGS) or "dropout" in name
        },
        "smoothing": cfg.criterion.smoothing,
        "weight_decay": cfg.optim.weight_decay,
        "clip_norm": cfg.optim.clip_norm,
        "dtype": "float32" if trainer.precision.name == "fp32" else "float16",
        "types": workload.types,
        "shapes": [[batch.shape for batch in batches_of(update)] for update in priced],
    }
    done = subprocess.run(
        [python, "-W", "ignore", "-m", "tests.simulated_gpu.fairseq_pass"],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        check=True,
    )
    found = json.loads(done.stdout.splitlines()[-1])
    passes, steps = ([Cost(**each[part]) for each in found] for part in ("passes", "update"))
    host = list(map(cost_model.fairseqs_host_seconds, passes, steps))
    return {
        **_speed(list(map(Cost.__add__, passes, steps)), host, tokens_in(priced)),
        "extra_tokens": extra_tokens([b for update in updates for b in batches_of(update)]),
        "phases": {
            "forward and backward": _columns(sum(passes, Cost()), len(priced)),
            "update": _columns(sum(steps, Cost()), len(priced)),
        },
    }


def _speed(costs, host, tokens):
    """Host and device overlap perfectly, even where the host waits, which favours fairseq."""
    seconds, total = sum(map(max, (cost.seconds for cost in costs), host)), sum(costs, Cost())
    return {
        **_columns(total, len(costs)),
        "host_waits": total.host_waits / len(costs),
        "tokens": round(tokens / len(costs)),
        "host_milliseconds": round(sum(host) / len(costs) * 1e3, 2),
        "milliseconds": round(seconds / len(costs) * 1e3, 2),
        "tokens_per_second": round(tokens / seconds),
    }


def _columns(cost, updates):
    return {
        "kernels": round(cost.kernels / updates),
        "gigabytes": round(cost.bytes / updates / 1e9, 2),
        "device_milliseconds": round(cost.seconds / updates * 1e3, 2),
    }


def main():
    parser = argparse.ArgumentParser("scripts/gpu_cost", description=__doc__, allow_abbrev=False)
    add, usual = parser.add_argument, Workload()
    add("--json", action="store_true", help="print one JSON object")
    add("--operators", action="store_true", help="list each phase's operators")
    add("--pairs", type=int, default=usual.pairs, help="the corpus's size; default: %(default)s")
    add("--types", type=int, default=usual.types, help="of the vocabulary; default: %(default)s")
    own, flags = parser.parse_known_args()
    try:
        python = os.environ.get("SEQTRAIN_FAIRSEQ_PYTHON")
        report = count(flags, Workload(own.pairs, own.types), python)
    except SeqtrainError as error:
        parser.exit(error.exit_status, f"error: {error}\n")
    if own.json:
        print(json.dumps(report))
    else:
        print_table(report, lists_operators=own.operators)


if __name__ == "__main__":
    main()
