"""Work for real workers. A worker is slow to start, so one launch runs many trainings."""

import json
import os
import signal
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from seqtrain.backends.distributed.backend import DistributedBackend
from seqtrain.backends.start import run_native
from seqtrain.cli.main import exit_status_of
from seqtrain.cli.train import parse_args
from seqtrain.errors import Interrupted
from seqtrain.optim.slots import SparseSlot
from seqtrain.training.job import train


@dataclass
class Training:
    flags: list
    twist: object = None
    """Called with the backend before each of its batches, from the first update on."""


class Observed(DistributedBackend):
    """Notes the pairs that it is given and the all-reduces that it starts."""

    def __init__(self, backend, settings, twist):
        super().__init__(backend.device, backend.team, settings)
        self.twist, self.pairs, self.sums, self.updates = twist, [], [], 0

    def hold(self, model, precision):
        self.weights = weights = super().hold(model, precision)
        reduce = weights.reduce

        def counting_reduce():
            self.updates += 1
            reduce()

        weights.reduce = counting_reduce
        return weights

    def transfer(self, batches):
        (batch,) = batches
        if torch.is_grad_enabled():
            if self.twist:
                self.twist(self, batch)
            firsts = (batch.target.segments > 0) & (batch.target.positions == 0)
            self.pairs += batch.target.sentences[firsts].tolist()
        return super().transfer(batches)

    def all_reduce(self, original, tensor, **options):
        in_backward = torch._C._current_graph_task_id() >= 0
        self.sums.append([str(tensor.dtype), tensor.numel(), in_backward])
        return original(tensor, **options)

    def notes(self):
        with self.weights.whole_model() as model:
            digest = [p.detach().double().sum().item() for p in model.parameters()]
        return {
            "pairs": self.pairs,
            "sums": self.sums,
            "digest": digest,
            "stepped": sum(slot.value.numel() for slot in self.weights.stepped),
            "sparse": sum(isinstance(slot, SparseSlot) for slot in self.weights.slots),
        }


def train_each(trainings, backend):
    for training in trainings:
        settings = parse_args([str(word) for word in training.flags])
        observed, status = Observed(backend, settings, training.twist), 0
        with mock.patch.object(dist, "all_reduce", partial(observed.all_reduce, dist.all_reduce)):
            try:
                train(settings, observed)
            except Interrupted as stop:
                status = stop.exit_status
        notes = {**observed.notes(), "status": status}
        Path(settings.save_dir, f"notes{backend.team.rank}.json").write_text(json.dumps(notes))
        backend.team.gather(None)


def launch(trainings, *flags):
    options = parse_args([str(word) for word in (*trainings[0].flags, *flags)])
    run_native(partial(train_each, trainings), options)


def notes(save_dir):
    """What each worker noted, by rank."""
    return [json.loads(file.read_text()) for file in sorted(Path(save_dir).glob("notes*.json"))]


def exhaust_memory(*_):
    torch.empty(1 << 58)


def at_update_5(backend):
    return backend.team.rank == 1 and backend.updates == 4


def run_out_of_memory_early(backend, batch):
    if at_update_5(backend) and len(batch.labels) > 2:
        exhaust_memory()


def run_out_of_memory_mid_exchange(backend, batch):
    if at_update_5(backend):
        backend.weights.model.encoder.layers[0].self_attn.q_proj.weight.register_hook(
            exhaust_memory
        )


def receive(number, backend, batch):
    if at_update_5(backend):
        os.kill(os.getpid(), number)


def die_once(backend, batch):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        receive(signal.SIGKILL, backend, batch)


TWISTS = {
    "die": partial(receive, signal.SIGKILL),
    "freeze": partial(receive, signal.SIGSTOP),
    "die_once": die_once,
    "exhaust": run_out_of_memory_mid_exchange,
}

if __name__ == "__main__":  # TWIST FLAGS...
    sys.exit(exit_status_of(lambda: launch([Training(sys.argv[2:], TWISTS[sys.argv[1]])])))
