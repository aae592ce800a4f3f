"""Runs real training jobs on XLA, several to a launch, and notes what torch_xla's counters say."""

import gc
import hashlib
import json
import re
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from seqtrain import parse_args
from seqtrain.launch.xla import run_replicas
from seqtrain.train.job import train
from tests.launch.forks import call_in_fork
from tests.support.commands import TINY, curve, record, seqtrain
from tests.support.plans import plan_of

QUIET = ["--log-interval", "1000", "--no-epoch-checkpoints"]
NO_DROPOUT = ["--dropout", "0"]
DROPOUT = ["--dropout", "0.2", "--attention-dropout", "0.1", "--activation-dropout", "0.1"]
TEST_FILES = ("done", "notes-*")
COLLECTIVES = ("all-reduce(", "all-gather(", "reduce-scatter(", "all-to-all(")


@dataclass
class Job:
    folder: Path
    flags: list
    counts_updates: bool = True
    """Whether Spy reads the counters after each update, which makes all replicas wait twice."""

    @classmethod
    def of(cls, folder, data, *flags, model=TINY, counts_updates=True):
        words = data, *model, *QUIET, *flags, "--save-dir", folder
        return cls(folder, list(map(str, words)), counts_updates)

    def on_cpu(self):
        if not (done := self.folder / "done").exists():
            seqtrain("train", *self.flags, "--cpu")
            done.touch()
        return self

    def after(self, earlier):
        """Start from a copy of another job's folder."""
        if not self.folder.exists():
            shutil.copytree(earlier.folder, self.folder, ignore=shutil.ignore_patterns(*TEST_FILES))
        return self

    def curve(self, key="loss"):
        return curve(self.folder, key)

    def record(self, kind):
        return record(self.folder, kind)

    @property
    def checkpoint(self):
        return self.folder / "checkpoint_last.pt"

    @property
    def notes(self):
        """Return the notes of each worker's Spy, by rank."""
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("notes-*.json"))]


def on_xla(jobs, *device_flags):
    """Train the jobs one after another in a single launch, so that they share compiled graphs."""
    waiting = [job for job in jobs.values() if not job.notes]
    if waiting:
        options = parse_args([str(word) for word in (*waiting[0].flags, *device_flags)])
        call_in_fork(run_replicas, partial(_train_each, waiting, device_flags), options)
    return jobs


def _train_each(jobs, device_flags, backend):
    for job in jobs:
        plan = plan_of(*job.flags, *device_flags)  # only now, as it may resume the job before
        spy = Spy(backend, job.counts_updates)
        backend.group.gather(None)
        known, compiled = counters("aten::"), backend.compilations()
        backend.group.gather(None)
        train(plan, spy)
        backend.group.gather(None)
        notes = spy.notes()
        notes["fallbacks"] = [
            name for name, n in counters("aten::").items() if n != known.get(name)
        ]
        notes["own_compiles"] = notes["compiles"] - compiled
        if backend.group.size > 1:
            notes["tpu_sum"] = spy.sum_as_on_a_tpu()
        if backend.name == "spmd":
            notes["host_sum"] = backend._mesh.sum_over_hosts(torch.tensor([3.0, 4.0])).tolist()
        (job.folder / f"notes-{backend.group.rank}.json").write_text(json.dumps(notes))
        del spy
        gc.collect()  # a sum that still waits in an old job's tensors would join the next graph


_compiled, _patching = threading.local(), threading.Lock()


def compiled_graphs():
    """Return a new list that collects the HLO of each step that this thread compiles."""
    from torch_xla import _XLAC

    from seqtrain.backends.xla import runtime

    def noted(compile_graph, outputs, donated):
        _compiled.graphs.append(_XLAC._get_xla_tensors_hlo(outputs))
        return compile_graph(outputs, donated)

    with _patching:
        if not isinstance(runtime.compile_graph, partial):
            runtime.compile_graph = partial(noted, runtime.compile_graph)
    _compiled.graphs = []
    return _compiled.graphs


def counters(prefix):
    from torch_xla.debug import metrics

    return {n: metrics.counter_value(n) for n in metrics.counter_names() if n.startswith(prefix)}


def unfit_for_a_tpu(graph):
    """Find the lines that make a 64-bit array, or gather single elements of a matrix.

    torch's `gather` becomes the second kind here. For a TPU it becomes a dense comparison.
    """
    return re.findall(r".* = [suf]64\[\d.*|.* gather\(.*collapsed_slice_dims=\{0,1.*", graph)


def describe(graph):
    return {
        "digest": hashlib.sha256(graph.encode()).hexdigest(),
        "outputs": graph.partition("\n")[0].partition("->")[2].count("["),
        "barriers": graph.count(" opt-barrier("),
        "collectives": sum(map(graph.count, COLLECTIVES)),
        "pinned": graph.count("constrain_layout=true"),
    }


class Compiled(Exception):
    pass


class Spy:
    """A backend that passes every call on, and takes notes at each step that it marks."""

    def __init__(self, backend, counts_updates):
        import torch_xla.debug.metrics

        self._counts_updates = counts_updates
        self._backend, self._metrics = backend, torch_xla.debug.metrics
        self._params = self._pending = None
        self._states, self._updates, self._graphs = [], [], {}
        self._sentences, self._compiled = [], compiled_graphs()

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def prepare(self, *arguments):
        params = self._params = self._backend.prepare(*arguments)
        reduce, place_state = params.all_reduce, params._place

        def noted_reduce():
            reduce()
            self._pending = "update"

        def noted_place_state(whole):
            self._states.append(place_state(whole))
            return self._states[-1]

        params.all_reduce, params._place = noted_reduce, noted_place_state
        return params

    def transfer(self, batches):
        if torch.is_grad_enabled():
            self._pending = f"batch {batches[0].shape}"
            for side in (batch.target for batch in batches):
                firsts = (side.segments > 0) & (side.positions == 0)
                self._sentences += side.sentences[firsts].tolist()
        return self._backend.transfer(batches)

    def mark_step(self):
        kind, self._pending = self._pending, None
        if kind and kind not in self._graphs:
            self._graphs[kind] = {**describe(self._compiled[-1]), "first_after": len(self._updates)}
        self._backend.mark_step()
        if kind == "update" and self._counts_updates:
            self.group.gather(None)  # the counters are the process's, so no replica may run ahead
            calls = sum(counters("xla::").values())
            self._updates.append({"reads": self._count("TransferFromDeviceTime"), "calls": calls})
            self.group.gather(None)

    def sum_as_on_a_tpu(self):
        """Compile the all-reduce that a TPU would use. The CPU device cannot run it."""
        from seqtrain.backends.xla import replay, runtime

        group = self._backend.group
        for turn in range(group.size):
            group.gather(None)
            if turn == group.rank:
                with mock.patch.object(runtime, "on_cpu_device", return_value=False):
                    step = self._backend.summing(self._params.summands())
                with (
                    mock.patch.object(replay._Graph, "run", side_effect=Compiled),
                    suppress(Compiled),
                ):
                    step()
        group.gather(None)
        return describe(self._compiled[-1])

    def _count(self, metric):
        data = self._metrics.metric_data(metric)
        return data[0] if data else 0

    def notes(self):
        import torch_xla

        model, trained = self._params.model, self._params.trained
        tables = model.encoder.embed_tokens, model.decoder.embed_tokens
        aliased = self._metrics.metric_data("InputOutputAliasCount")
        sharding = torch_xla._XLAC._get_xla_sharding_spec
        return {
            "reads": [update["reads"] for update in self._updates],
            "calls": [update["calls"] for update in self._updates],
            "unfit": [line for graph in self._compiled for line in unfit_for_a_tpu(graph)],
            "compiles": self._count("CompileTime"),
            "graphs": self._graphs,
            "sentences": self._sentences,
            "tables": len({id(t.weight) for t in (*tables, model.decoder.output_projection)}),
            "trained": len(trained),
            "stacks": len(self._params.buffers),
            "most_reused_buffers": max(count for _, count in aliased[2]) if aliased else 0,
            "formats": {
                "parameters": sorted({str(each.weight.dtype) for each in trained}),
                "sums": sorted({str(tensor.dtype) for tensor in self._params.summands()}),
                "values": sorted({str(each.value.dtype) for each in trained}),
            },
            "shardings": {
                "parameters": sorted({sharding(each.weight) for each in trained}),
                "states": [sharding(tensor) for tensor in self._states],
            },
        }
