"""Runs real training jobs on XLA, several to a launch, and notes what torch_xla's counters say."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from seqtrain.backends.xla.launch import run_replicas
from seqtrain.cli.train import parse_args
from seqtrain.training.job import train
from tests.support.commands import TINY, curve, record, seqtrain

QUIET = ["--log-interval", "1000", "--no-epoch-checkpoints"]
NO_DROPOUT = ["--dropout", "0"]
DROPOUT = ["--dropout", "0.2", "--attention-dropout", "0.1", "--activation-dropout", "0.1"]
COLLECTIVES = ("all-reduce(", "all-gather(", "reduce-scatter(", "all-to-all(")


@dataclass
class Job:
    folder: Path
    flags: list

    @classmethod
    def of(cls, folder, data, *flags):
        return cls(folder, [str(w) for w in (data, *TINY, *QUIET, *flags, "--save-dir", folder)])

    def on_cpu(self):
        seqtrain("train", *self.flags, "--cpu")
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
        """What each worker's Spy saw, by rank."""
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("notes-*.json"))]


def on_xla(jobs, *device_flags):
    """One launch trains them in turn, since starting torch_xla takes seconds."""
    settings = [parse_args([*job.flags, *map(str, device_flags)]) for job in jobs]
    run_replicas(partial(_train_each, settings), settings[0])


def _train_each(jobs, backend):
    for settings in jobs:
        spy = Spy(backend)
        backend.team.gather(None)
        known = spy.fallbacks()
        train(settings, spy)
        backend.team.gather(None)
        notes = spy.notes()
        notes["fallbacks"] = [name for name, n in spy.fallbacks().items() if n != known.get(name)]
        Path(settings.save_dir, f"notes-{backend.team.rank}.json").write_text(json.dumps(notes))


def graph_of(tensors):
    """The HLO that is pending for these tensors."""
    import torch_xla

    return torch_xla._XLAC._get_xla_tensors_hlo(list(tensors))


class Spy:
    """A backend that passes every call on, and takes notes at each launch."""

    def __init__(self, backend):
        import torch_xla.debug.metrics

        self._backend, self._metrics = backend, torch_xla.debug.metrics
        self._weights = self._shape = self._pending = None
        self._states, self._updates, self._graphs = [], [], {}

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def hold(self, model, precision):
        weights = self._weights = self._backend.hold(model, precision)
        reduce, place_state = weights.reduce, weights.place_state

        def noted_reduce():
            reduce()
            self._pending = "update"

        def noted_place_state(slot, whole):
            self._states.append(place_state(slot, whole))
            return self._states[-1]

        weights.reduce, weights.place_state = noted_reduce, noted_place_state
        return weights

    def transfer(self, batches):
        if torch.is_grad_enabled():
            self._pending = f"batch {batches[0].shape}"
        return self._backend.transfer(batches)

    def launch(self):
        kind, self._pending = self._pending, None
        if kind and kind not in self._graphs:
            slots = self._weights.slots
            results = [s.value for s in slots] if kind == "update" else self._weights.summands()
            self._graphs[kind] = graph_of(results)
        self._backend.launch()
        if kind == "update":
            self._updates.append({"reads": self._count("TransferFromDeviceTime")})

    def _count(self, metric):
        data = self._metrics.metric_data(metric)
        return data[0] if data else 0

    def fallbacks(self):
        names = [name for name in self._metrics.counter_names() if name.startswith("aten::")]
        return {name: self._metrics.counter_value(name) for name in names}

    def notes(self):
        import torch_xla

        model, slots = self._weights.model, self._weights.slots
        tables = model.encoder.embed_tokens, model.decoder.embed_tokens
        aliased = self._metrics.metric_data("InputOutputAliasCount")
        sharding = torch_xla._XLAC._get_xla_sharding_spec
        return {
            "reads": [update["reads"] for update in self._updates],
            "compiles": self._count("CompileTime"),
            "graphs": {
                kind: {
                    "digest": hashlib.sha256(text.encode()).hexdigest(),
                    "dots": text.count(" dot("),
                    "barriers": text.count(" opt-barrier("),
                    "collectives": sum(map(text.count, COLLECTIVES)),
                }
                for kind, text in self._graphs.items()
            },
            "tables": len({id(t.weight) for t in (*tables, model.decoder.output_projection)}),
            "slots": len(slots),
            "most_reused_buffers": max(count for _, count in aliased[2]) if aliased else 0,
            "formats": {
                "parameters": sorted({str(slot.parameter.dtype) for slot in slots}),
                "sums": sorted({str(tensor.dtype) for tensor in self._weights.summands()}),
                "values": sorted({str(slot.value.dtype) for slot in slots}),
            },
            "shardings": {
                "parameters": sorted({sharding(slot.parameter) for slot in slots}),
                "states": [sharding(tensor) for tensor in self._states],
            },
        }
