"""Entries and records with chosen metrics."""

import io
from contextlib import closing

from seqtrain.config.metrics import LogOptions
from seqtrain.metrics.entries import ResultEntry, RunEntry, TrainMetrics, UpdateEntry, ValidEntry
from seqtrain.metrics.log import logging_to
from seqtrain.metrics.reporters import open_reporters


def metrics(n, **changes):
    usual = {"epoch": 1, "updates": 1, "loss": 5 - n / 100, "nll_loss": 4 - n / 100, "gnorm": 2.0}
    usual |= {"lr": n / 1e4, "ntokens": 100, "nsentences": 10, "seconds": 0.5, "wall": n / 2}
    return TrainMetrics(num_updates=n, fill=0.9, **usual | changes)


def update(n, **changes):
    return UpdateEntry(metrics(n, **changes))


def start(**changes):
    usual = {"settings": {}, "versions": {"torch": "2.9"}, "backend": "cpu", "world_size": 1}
    usual |= {"data_fingerprint": "abc", "num_updates": 0, "precision": "fp32"}
    return RunEntry(**usual | changes)


def validation(n, bleu=None, **changes):
    usual = {"subset": "valid", "epoch": 1, "loss": 3.0, "nll_loss": 2.0, "ntokens": 50}
    usual |= {"nsentences": 5, "batches": 2, "seconds": 0.1}
    usual["scores"] = {} if bleu is None else {"bleu": bleu}
    return ValidEntry(num_updates=n, **usual | changes)


def report(entries, path=None, resumed_at=None, **options):
    """Hand the entries to training's reporters, and return what they printed."""
    printed = io.StringIO()
    with logging_to(printed):
        metrics_path = path and str(path)
        opened = open_reporters(
            LogOptions(**options), metrics_path=metrics_path, resumed_at=resumed_at
        )
        with closing(opened):
            for entry in entries:
                opened.report(entry)
            opened.flush()
    return printed.getvalue()


def write_run(folder, updates=range(1, 11), changes=None, extra=(), status=0, **run):
    """A save directory whose updates are the usual ones, but for `changes` by number."""
    trained = [update(n, **(changes or {}).get(n, {})) for n in updates]
    result = ResultEntry(status, max(updates, default=0))
    report([start(**run), *trained, *extra, result], folder / "metrics.jsonl")
    return folder
