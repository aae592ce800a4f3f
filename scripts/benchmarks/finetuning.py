"""Fine-tuning models of published sizes. Their weights are random, which changes no cost."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.processes import Command, run, seqtrain
from benchmarks.races import Lap, race
from benchmarks.training import for_updates, steady_rate, training_logs
from benchmarks.workloads import Bench

_TIMED_UPDATES = 3
# Sentences for transformers, and the --max-tokens that holds about as many of Multi30k's.
_BATCHES = ((64, 1024), (128, 2048))


def _peer(function: str, bench: Bench, model: Path, *words: object) -> Command:
    text = bench.corpus / "train", bench.source, bench.target
    return [sys.executable, "-m", "benchmarks.transformers_peer", function, model, *text, *words]


def _model(bench: Bench, name: str) -> Path:
    if not (folder := bench.work / name).exists():
        run(_peer(f"make_{name}", bench, folder))
    return folder


def _fine_tune(bench: Bench, model: Path, flags: Sequence[object]) -> Command:
    text = "-s", bench.source, "-t", bench.target, "--trainpref", bench.corpus / "train"
    places = "--data-cache", bench.work / "cache", "--save-dir", bench.fresh_folder()
    job = "--finetune-from-model", model, "--cpu", "--log-format", "json"
    return seqtrain("train", *text, *places, *job, *flags)


def _lap(command: Command) -> Lap:
    finished = run(command)
    tokens = mean(float(log["wpb"]) for _, log in training_logs(finished)[1:])
    return Lap(steady_rate(finished), finished.megabytes, f"{tokens:,.0f} tokens an update")


def finetune(bench: Bench) -> None:
    """fine-tuning a model of OPUS-MT's size, beside transformers' Seq2SeqTrainer"""
    model, usual = _model(bench, "opus_mt"), [*for_updates(1, _TIMED_UPDATES), "--precision=fp32"]

    def ours(*flags: object) -> Lap:
        return _lap(_fine_tune(bench, model, [*usual, *flags]))

    contenders = {}
    for sentences, tokens in _BATCHES:
        theirs = _peer("train", bench, model, sentences, 1 + _TIMED_UPDATES)
        contenders[f"transformers, {sentences} sentences"] = partial(_lap, theirs)
        for more in ([], ["--trim-vocabulary"]):
            flags = ["--max-tokens", str(tokens), *more]
            contenders[f"seqtrain `{' '.join(flags)}`"] = partial(ours, *flags)
    race("OPUS-MT's size", "tokens/s", contenders, bench.repeats)


def lora(bench: Bench) -> None:
    """the memory of LoRA on a model of NLLB-600M's size, with validation and saving"""
    flags = ["--lora-rank", 8, "--max-tokens", 512, "--max-update", 2, "--valid-size", 8]
    flags += ["--log-interval", 1, "--checkpoint-activations"]
    model = _model(bench, "nllb")
    contenders = {"seqtrain `--lora-rank 8`": lambda: _lap(_fine_tune(bench, model, flags))}
    race("NLLB-600M's size", "tokens/s", contenders, bench.repeats)
