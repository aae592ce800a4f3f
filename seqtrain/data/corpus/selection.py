"""Reads every subset, holds pairs out of the training text, and filters the rest."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np

from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.data import layout
from seqtrain.data.corpus import flaws
from seqtrain.data.corpus.inputs import Input, find_inputs
from seqtrain.data.corpus.progress import Progress
from seqtrain.data.corpus.rows import Reading, Tally, one_line
from seqtrain.data.corpus.spool import Corpus
from seqtrain.errors import InputError


@dataclass
class Subset:
    corpus: Corpus
    flaws: dict[str, Tally] = field(default_factory=dict)
    skipped: dict[str, Tally] = field(default_factory=dict)
    held_out: bool = False


def reading_for(settings: PreprocessSettings) -> Reading:
    counts_target = settings.joins_dictionaries and not (settings.srcdict or settings.tgtdict)
    with_target = not settings.only_source or bool(counts_target and settings.target_lang)
    return Reading(settings, settings.source_lang, settings.target_lang, with_target)


def inputs_by_subset(settings: PreprocessSettings) -> dict[str, list[Input]]:
    reading = reading_for(settings)
    found = {"train": find_inputs(settings.trainpref, reading)} if settings.trainpref else {}
    for split, words in (("valid", settings.validpref), ("test", settings.testpref)):
        for shard, source in enumerate(find_inputs(words, reading)):
            found[layout.numbered(split, shard)] = [source]
    formats = {source.format for inputs in found.values() for source in inputs}
    if settings.columns and formats <= {"paired"}:
        raise InputError("--columns is for TSV, CSV, JSON Lines and TMX files; none is given.")
    if not formats & {"tsv", "csv"} and (settings.header, settings.quoting) != (None, None):
        raise InputError("--header and --quoting are for TSV and CSV files; none is given.")
    return found


def select_subsets(
    settings: PreprocessSettings, scratch: Path, output: Path, progress: Progress
) -> list[Subset]:
    """Training comes first, if there is any. What filters remove is written under `output`."""
    inputs = inputs_by_subset(settings)
    subsets = []
    removed_path = (output if settings.remove else scratch) / layout.REMOVED
    with open(removed_path, "w", encoding="utf-8", errors="backslashreplace") as file:
        removed = _RemovedPairs(file)
        for name, sources in inputs.items():
            reading = reading_for(settings)
            if name == "train" and settings.removes("malformed"):
                reading.remove_malformed = removed.add_malformed
            corpus = Corpus.read(name, sources, reading, scratch / f"{name}.text", progress)
            subsets.append(Subset(corpus, skipped=reading.skipped))
        training = subsets.pop(0) if settings.trainpref else None
        for subset in subsets:
            found = flaws.find_flaws(subset.corpus, settings.max_length_ratio)
            subset.flaws = {kind: subset.corpus.tally(marked) for kind, marked in found.items()}
        return _divided(training, subsets, settings, removed) if training else subsets


def _divided(
    training: Subset, others: list[Subset], settings: PreprocessSettings, removed: "_RemovedPairs"
) -> list[Subset]:
    whole = training.corpus
    found = flaws.find_flaws(whole, settings.max_length_ratio)
    held = _hold_out(whole, np.logical_or.reduce(list(found.values())), settings)
    others = others + [Subset(whole.select(held[name], name), held_out=True) for name in held]
    found["overlap"] = flaws.overlap(whole, [subset.corpus for subset in others])
    remaining = ~np.logical_or.reduce([np.zeros(len(whole), bool), *held.values()])
    found = {kind: marked & remaining for kind, marked in found.items()}
    unwanted = {kind: marked for kind, marked in found.items() if settings.removes(kind)}
    if unwanted:
        remaining &= ~removed.add(whole, unwanted)
    if not remaining.any():
        raise InputError("no training pair is left.", "Use fewer --remove filters.", whole.files[0])
    tallies = {kind: whole.tally(marked) for kind, marked in found.items()}
    return [Subset(whole.select(remaining), tallies, training.skipped), *others]


def _hold_out(
    corpus: Corpus, flawed: np.ndarray, settings: PreprocessSettings
) -> dict[str, np.ndarray]:
    """A random draw, of sound pairs whose source occurs only once for as long as those last."""
    sizes = {"valid": settings.valid_size, "test": settings.test_size}
    total = sum(sizes.values())
    if not total:
        return {}
    if total >= len(corpus):
        problem = f"holding out {total:,} of its {len(corpus):,} pairs leaves none to train on."
        raise InputError(problem, "Lower --valid-size and --test-size.", corpus.files[0])
    random = np.random.RandomState(settings.seed % 2**32)  # its stream is fixed across versions
    order = random.permutation(len(corpus))
    unfit = 2 * flawed + flaws.shares_source(corpus)
    drawn = random.permutation(order[np.argsort(unfit[order], kind="stable")[:total]])
    parts = zip(sizes, np.split(drawn, [settings.valid_size]), strict=True)
    return {name: np.isin(np.arange(len(corpus)), part) for name, part in parts if len(part)}


class _RemovedPairs:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._write("reason", "file", "line", "source", "target")

    def add_malformed(self, path: str, line: int, text: str) -> None:
        self._write("malformed", path, str(line), text, "")

    def add(self, corpus: Corpus, flawed: dict[str, np.ndarray]) -> np.ndarray:
        marked = np.logical_or.reduce(list(flawed.values()))
        blocks = corpus.select(marked).blocks()
        pairs = itertools.chain.from_iterable(zip(*sides, strict=True) for sides in blocks)
        for index, texts in zip(np.flatnonzero(marked), pairs, strict=True):
            reasons = ",".join(kind for kind in flawed if flawed[kind][index])
            self._write(reasons, *map(str, corpus.place(index)), *(*texts, "")[:2])
        return marked

    def _write(self, *fields: str) -> None:
        self._file.write("\t".join(one_line(text).replace("\t", " ") for text in fields) + "\n")
