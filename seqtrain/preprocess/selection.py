"""Reads every subset, holds pairs out of the training text, and finds and filters flawed ones."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np

from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.data import layout
from seqtrain.errors import InputError
from seqtrain.preprocess.corpus import Corpus, Progress
from seqtrain.preprocess.inputs import Input, find_inputs
from seqtrain.preprocess.rows import Reading, Tally, one_line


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
            found = find_flaws(subset.corpus, settings.max_length_ratio)
            subset.flaws = {kind: subset.corpus.tally(marked) for kind, marked in found.items()}
        return _divided(training, subsets, settings, removed) if training else subsets


def _divided(
    training: Subset, others: list[Subset], settings: PreprocessSettings, removed: "_RemovedPairs"
) -> list[Subset]:
    whole = training.corpus
    found = find_flaws(whole, settings.max_length_ratio)
    held = _hold_out(whole, np.logical_or.reduce(list(found.values())), settings)
    others = others + [Subset(whole.select(held[name], name), held_out=True) for name in held]
    found["overlap"] = overlap(whole, [subset.corpus for subset in others])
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
    unfit = 2 * flawed + shares_source(corpus)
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


# Added to both lengths, so that "No." against "Auf keinen Fall." is not an extreme ratio.
_RATIO_SLACK = 10

# Lengths of true translations correlate at about 0.9. In a window of 50 unrelated pairs, a
# correlation above 0.7 is far too rare to come from trying 40 offsets.
_WINDOW, _SMALLEST_WINDOW, _MAX_OFFSET = 50, 25, 20
_UNRELATED, _RELATED = 0.4, 0.7


def find_flaws(corpus: Corpus, max_length_ratio: float) -> dict[str, np.ndarray]:
    hashes, characters = corpus.measures["hash"], corpus.measures["characters"]
    blank = (characters[:, : corpus.side_count] == 0).any(axis=1)
    flaws = {
        "blank": blank,
        "duplicate": _repeats(hashes[:, 0] * 1_000_003 + hashes[:, 1]) & ~blank,
    }
    if corpus.side_count == 2:
        flaws["copied"] = (hashes[:, 0] == hashes[:, 1]) & ~blank
        flaws["ratio"] = _extreme_ratios(characters, ~blank, max_length_ratio)
        flaws["shifted"] = _shifted(corpus)
    return flaws


def overlap(corpus: Corpus, others: Sequence[Corpus]) -> np.ndarray:
    """The pairs whose source is also a source in `others`."""
    known = np.concatenate([np.zeros(0, np.int64), *(o.measures["hash"][:, 0] for o in others)])
    shared = np.isin(corpus.measures["hash"][:, 0], known)
    return shared & (corpus.measures["characters"][:, 0] > 0)


def shares_source(corpus: Corpus) -> np.ndarray:
    sources = corpus.measures["hash"][:, 0]
    return _repeats(sources) | _repeats(sources[::-1])[::-1]


def _repeats(values: np.ndarray) -> np.ndarray:
    repeated = np.ones(len(values), bool)
    repeated[np.unique(values, return_index=True)[1]] = False
    return repeated


def _extreme_ratios(characters: np.ndarray, judged: np.ndarray, limit: float) -> np.ndarray:
    """Relative to the median ratio, as Chinese takes a third of the characters of English."""
    if not judged.any():
        return judged
    source, target = characters.T.astype(np.float32)
    typical = np.median(source[judged] / target[judged])
    ratio = (source + _RATIO_SLACK) / (target * typical + _RATIO_SLACK)
    return judged & ((ratio > limit) | (ratio < 1 / limit))


def _shifted(corpus: Corpus) -> np.ndarray:
    """Stretches where sources fit the lengths of nearby targets, and not those of their own."""
    shifted = np.zeros(len(corpus), bool)
    window = min(_WINDOW, len(corpus))
    if window < _SMALLEST_WINDOW:
        return shifted
    source, target = np.sqrt(corpus.measures["characters"].T.astype(np.float32))
    starts = np.unique(np.minimum(np.arange(0, len(corpus), window), len(corpus) - window))
    rows = starts[:, None] + np.arange(window)  # [windows, window]
    rows = rows[_correlation(source[rows], target[rows]) < _UNRELATED]
    offsets = np.array([offset for offset in range(-_MAX_OFFSET, _MAX_OFFSET + 1) if offset])
    sources = source[rows]
    fits = np.stack([_correlation(sources, target.take(rows + o, mode="wrap")) for o in offsets])
    found = fits.max(axis=0) > _RELATED
    for start, offset in zip(rows[found, 0], offsets[fits.argmax(axis=0)[found]], strict=True):
        # The shift may begin or end in a neighbouring window that still looked sound.
        near = np.arange(max(0, start - 2 * window), min(len(corpus), start + 3 * window))
        scaled = source[near] * (target[near].mean() / source[near].mean())
        misfit, shifted_misfit = (
            np.abs(scaled - target.take(near + o, mode="wrap")) for o in (0, offset)
        )
        shifted[near[_best_stretch(misfit - shifted_misfit)]] = True
    return shifted


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[windows, window] twice -> [windows]; 0 where one side's lengths are all alike."""
    first, second = (side - side.mean(axis=1, keepdims=True) for side in (first, second))
    spread = np.sqrt((first * first).sum(axis=1) * (second * second).sum(axis=1))
    return (first * second).sum(axis=1) / np.maximum(spread, 1e-3)


def _best_stretch(gains: np.ndarray) -> slice:
    """The stretch with the largest sum."""
    totals = np.append(0, np.cumsum(gains))
    end = int((totals - np.minimum.accumulate(totals)).argmax())
    return slice(end - int(totals[end::-1].argmin()), end)
