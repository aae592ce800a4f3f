"""Reads every subset, holds pairs out of the training text, and removes pairs with problems."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np

from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.corpus.inputs import CorpusInput, find_named, split_names
from seqtrain.corpus.rows import Occurrences, ReadContext, ReadLog, one_line
from seqtrain.data import layout
from seqtrain.errors import InputError
from seqtrain.preprocess.corpus import Corpus, ProgressBars
from seqtrain.preprocess.filters import find_problems, overlap, shares_source

logger = logging.getLogger(__name__)


@dataclass
class Subset:
    corpus: Corpus
    problems: dict[str, Occurrences] = field(default_factory=dict)
    log: ReadLog = field(default_factory=ReadLog)
    held_out: bool = False


@dataclass
class PairInputs:
    """The input files of one language pair."""

    settings: PreprocessSettings
    """The settings, with this pair's languages as the source and the target."""
    inputs: dict[str, list[CorpusInput]] = field(default_factory=dict)
    """The inputs of each subset, by the subset's name."""
    corpora: list[int] = field(default_factory=list)
    """The number of training inputs that each name of --trainpref stands for."""

    @classmethod
    def find(cls, settings: PreprocessSettings) -> "PairInputs":
        pair, context = cls(settings), read_context(settings)
        for split, words in settings.text_by_split.items():
            pair.add(split, [find_named(name, context) for name in split_names(words, context)])
        return pair

    def add(self, split: str, groups: list[list[CorpusInput]]) -> None:
        """Add one group of inputs per name. Training groups are joined; others are numbered."""
        if split == "train":
            self.inputs[split] = list(itertools.chain(*groups))
            self.corpora = list(map(len, groups))
            return
        for shard, group in enumerate(filter(None, groups)):
            self.inputs[layout.numbered(split, shard)] = group


def read_context(settings: PreprocessSettings) -> ReadContext:
    counts_target = settings.joins_dictionaries and not (settings.srcdict or settings.tgtdict)
    with_target = not settings.only_source or bool(counts_target and settings.target_lang)
    context = ReadContext(settings, settings.source_lang, settings.target_lang, with_target)
    context.skips_blank = bool(settings.lang_pairs)
    if not (with_target or settings.target_lang or settings.columns):
        context.only = "source"
    return context


def check_format_flags(settings: PreprocessSettings, pairs: Sequence[PairInputs]) -> None:
    inputs = [source for pair in pairs for group in pair.inputs.values() for source in group]
    formats = {source.format for source in inputs}
    if settings.columns and not any(map(_has_columns, inputs)):
        raise InputError("--columns is for a file that holds both languages; none is given.")
    if settings.header is not None and not formats & {"tsv", "csv", "xlsx"}:
        raise InputError("--header is for TSV and CSV files and workbooks; none is given.")
    if settings.quoting is not None and not formats & {"tsv", "csv"}:
        raise InputError("--quoting is for TSV and CSV files; none is given.")
    if settings.encoding and formats and formats <= {"parquet", "xlsx"}:
        raise InputError("--encoding is for text files; Parquet and xlsx are always Unicode.")


def _has_columns(source: CorpusInput) -> bool:
    return source.format not in ("paired", "sgml") or source.documents[0].member is not None


def read_subsets(
    pair: PairInputs, scratch: Path, output: Path, progress: ProgressBars
) -> list[Subset]:
    """Return the subsets, any training subset first. Write removed pairs under `output`."""
    settings, subsets = pair.settings, []
    removed_path = (output if settings.remove else scratch) / layout.REMOVED
    with open(removed_path, "a", encoding="utf-8", errors="backslashreplace") as file:
        removed = _RemovedPairs(file)
        for name, sources in pair.inputs.items():
            context = read_context(settings)
            if name == "train" and settings.removes("malformed"):
                context.remove_malformed = removed.add_malformed
            corpus = Corpus.read(name, sources, context, scratch / f"{name}.text", progress)
            for warning in context.log.warnings:
                logger.warning("%s", warning)
            subsets.append(Subset(corpus, log=context.log))
        training = subsets.pop(0) if settings.trainpref else None
        for subset in subsets:
            found = find_problems(subset.corpus, settings.max_length_ratio)
            subset.problems = {
                kind: subset.corpus.occurrences(marked) for kind, marked in found.items()
            }
        return _split_and_filter(training, subsets, settings, removed) if training else subsets


def keep_held_out_apart(pairs: Sequence[list[Subset]]) -> None:
    """Remove each sentence that one language pair holds out from every pair's training text."""
    held = [s.corpus.measures["hash"].ravel() for subsets in pairs for s in subsets if s.held_out]
    for training, *_ in pairs if held and len(pairs) > 1 else ():
        corpus = training.corpus
        shared = np.logical_or(*np.isin(corpus.measures["hash"], np.concatenate(held)).T)
        if shared.all():
            problem = "every pair has a sentence that is held out for another pair of languages."
            raise InputError(problem, "Lower --valid-size and --test-size.", corpus.files[0])
        if shared.any():
            training.log.skipped["pairs with a held-out sentence"] = corpus.occurrences(shared)
            training.corpus = corpus.select(~shared)


def _split_and_filter(
    training: Subset, others: list[Subset], settings: PreprocessSettings, removed: "_RemovedPairs"
) -> list[Subset]:
    whole = training.corpus
    found = find_problems(whole, settings.max_length_ratio)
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
    problems = {kind: whole.occurrences(marked) for kind, marked in found.items()}
    return [Subset(whole.select(remaining), problems, training.log), *others]


def _hold_out(
    corpus: Corpus, has_problem: np.ndarray, settings: PreprocessSettings
) -> dict[str, np.ndarray]:
    """Draw held-out pairs at random, preferring those with no problem and a unique source."""
    sizes = {"valid": settings.valid_size, "test": settings.test_size}
    total = sum(sizes.values())
    if not total:
        return {}
    if total >= len(corpus):
        problem = f"holding out {total:,} of its {len(corpus):,} pairs leaves none to train on."
        raise InputError(problem, "Lower --valid-size and --test-size.", corpus.files[0])
    # RandomState's stream is the same in every numpy version.
    random = np.random.RandomState(settings.seed % 2**32)
    order = random.permutation(len(corpus))
    unfit = 2 * has_problem + shares_source(corpus)
    drawn = random.permutation(order[np.argsort(unfit[order], kind="stable")[:total]])
    parts = zip(sizes, np.split(drawn, [settings.valid_size]), strict=True)
    return {name: np.isin(np.arange(len(corpus)), part) for name, part in parts if len(part)}


class _RemovedPairs:
    """Writes removed.tsv."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        if not file.tell():
            self._write("reason", "file", "line", "source", "target")

    def add_malformed(self, path: str, line: int, text: str) -> None:
        self._write("malformed", path, str(line), text, "")

    def add(self, corpus: Corpus, problems: dict[str, np.ndarray]) -> np.ndarray:
        marked = np.logical_or.reduce(list(problems.values()))
        blocks = corpus.select(marked).blocks()
        pairs = itertools.chain.from_iterable(zip(*sides, strict=True) for sides in blocks)
        for index, texts in zip(np.flatnonzero(marked), pairs, strict=True):
            reasons = ",".join(kind for kind in problems if problems[kind][index])
            path, line = corpus.place(index)
            self._write(reasons, path, str(line), texts[0], texts[1] if len(texts) > 1 else "")
        return marked

    def _write(self, *fields: str) -> None:
        self._file.write("\t".join(one_line(text).replace("\t", " ") for text in fields) + "\n")
