"""Training runs with injected faults, for real workers. One launch can run many of them."""

import json
import os
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from seqtrain.backends.native import native_backend
from seqtrain.checkpoint.directory import SaveDirectory
from seqtrain.cli.exit_status import exit_status_of
from seqtrain.cli.train import main as train
from seqtrain.cli.train import parse_args, run_worker
from seqtrain.errors import Interrupted
from seqtrain.launch.start import run_native
from seqtrain.optim.master import SparseParameter
from seqtrain.train.trainer import Trainer
from tests.launch.processes import wait_for
from tests.support.plans import plan_of


@dataclass
class Training:
    flags: list
    fault: object = None
    """A function that is called with the backend and the batch, before each training batch."""


class Observed:
    """Records the pairs that it is given and the all-reduces that it starts."""

    def __init__(self, backend, settings, fault):
        self._backend = native_backend(backend.device, backend.group, settings)
        self._options = settings
        self.fault, self.pairs, self.sums = fault, [], []
        self.updates = self.scatters = 0

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def prepare(self, model, *rest):
        self.params = params = self._backend.prepare(model, *rest)
        reduce = params.all_reduce
        if self._options.fully_sharded:
            model.decoder.layers[0].set_all_reduce_hook(self._count_scatter)

        def counting_reduce():
            self.updates += 1
            reduce()

        params.all_reduce = counting_reduce
        return params

    def _count_scatter(self, _shard):
        self.scatters += 1

    def transfer(self, batches):
        (batch,) = batches
        if torch.is_grad_enabled():
            if self.fault:
                self.fault(self, batch)
            firsts = (batch.target.segments > 0) & (batch.target.positions == 0)
            self.pairs += batch.target.sentences[firsts].tolist()
        return self._backend.transfer(batches)

    def all_reduce(self, original, tensor, **options):
        in_backward = torch._C._current_graph_task_id() >= 0
        self.sums.append([str(tensor.dtype), tensor.numel(), in_backward])
        return original(tensor, **options)

    def notes(self):
        with self.params.whole_model() as model:
            digest = [p.detach().double().sum().item() for p in model.parameters()]
        return {
            "pairs": self.pairs,
            "sums": self.sums,
            "updates": self.updates,
            "scatters": self.scatters,
            "digest": digest,
            "stepped": sum(parameter.value.numel() for parameter in self.params.owned),
            "sparse": sum(isinstance(buffer, SparseParameter) for buffer in self.params.buffers),
        }


def train_each(trainings, backend):
    for training in trainings:
        settings = parse_args([str(word) for word in training.flags])
        observed, stop = Observed(backend, settings, training.fault), None
        with mock.patch.object(dist, "all_reduce", partial(observed.all_reduce, dist.all_reduce)):
            try:
                run_worker(plan_of(*training.flags), observed)
            except Interrupted as error:
                stop = error
        file = Path(settings.save_dir, f"notes{backend.group.rank}.json")
        file.write_text(json.dumps(observed.notes()))
        if stop:
            raise stop
        backend.group.gather(None)


def launch(trainings, placing_flags):
    options = parse_args([str(word) for word in (*trainings[0].flags, *placing_flags)])
    run_native(partial(train_each, trainings), options)


def train_with_fault(fault, words):
    """Run `seqtrain train WORDS` with an injected fault."""
    launch([Training(words, fault)], [])


def train_with_a_slow_disk(words):
    """Rank 0's second save has to wait for its first, while the other workers keep training."""
    delays, wait = iter([0, 2.5]), SaveDirectory.wait

    def slow_wait(directory):
        time.sleep(next(delays, 0))
        wait(directory)

    with mock.patch.object(SaveDirectory, "wait", slow_wait):
        train(words)


def count_store_calls(words):
    """Prints how often a worker's own thread calls the store's methods while it trains."""
    calls, fit = Counter(), Trainer.fit

    class CountingStore:
        def __init__(self, store):
            self.store = store

        def __getattr__(self, name):
            calls[name] += 1
            return getattr(self.store, name)

    def counting_fit(trainer):
        group = trainer.backend.group
        store = CountingStore(group.store)
        with (
            mock.patch.object(group, "store", store),
            mock.patch.object(group._requests, "_store", store),
        ):
            fit(trainer)

    with mock.patch.object(Trainer, "fit", counting_fit):
        train(words)
    # Whoever is last at a barrier makes further calls, to open it.
    print(json.dumps({name: calls[name] for name in ("wait", "append", "add", "get", "check")}))


def notes(save_dir):
    """Return what each worker recorded, by rank."""
    return [json.loads(file.read_text()) for file in sorted(Path(save_dir).glob("notes*.json"))]


def exhaust_memory(*_):
    torch.empty(1 << 58)


def at_update_5(backend, rank=1):
    return backend.group.rank == rank and backend.updates == 4


def run_out_of_memory_early(backend, batch):
    if at_update_5(backend) and len(batch.labels) > 2:
        exhaust_memory()


def run_out_of_memory_mid_exchange(backend, batch):
    if at_update_5(backend):
        first_layer = backend.params.model.encoder.layers[0]
        first_layer.register_forward_pre_hook(_exhaust_memory_at_gradient)


def _exhaust_memory_at_gradient(_layer, inputs):
    inputs[0].register_hook(exhaust_memory)


def receive(number, backend, batch, rank=1):
    if at_update_5(backend, rank) and not backend.group.received_signal():
        os.kill(os.getpid(), number)


def signal_at_update_3(number, backend, batch):
    """Signal rank 1, and make update 4 last until rank 0's heartbeat has seen the request."""
    group = backend.group
    if (group.rank, backend.updates) == (1, 2) and not group.received_signal():
        os.kill(os.getpid(), number)
    if (group.rank, backend.updates) == (0, 3):
        wait_for(lambda: group._requests._round_seen == 0)


def enter_another_collective(backend, batch):
    if at_update_5(backend):
        dist.recv(torch.zeros(1), src=0)


def die_once(backend, batch):
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        receive(signal.SIGKILL, backend, batch)


FAULTS = {
    "die": partial(receive, signal.SIGKILL),
    "freeze": partial(receive, signal.SIGSTOP),
    "stray": enter_another_collective,
    "exhaust_early": run_out_of_memory_early,
    "exhaust_late": run_out_of_memory_mid_exchange,
}

if __name__ == "__main__":
    sys.exit(exit_status_of(partial(train_with_fault, die_once, sys.argv[1:])))
