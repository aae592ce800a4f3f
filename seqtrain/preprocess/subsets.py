"""Finds the inputs of every subset, and reads them."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.corpus.inputs import CorpusInput, find_named, split_names
from seqtrain.corpus.rows import ReadContext, ReadLog
from seqtrain.data import layout
from seqtrain.errors import InputError
from seqtrain.preprocess.corpus import Corpus, ProgressBars
from seqtrain.preprocess.filters import find_problems
from seqtrain.preprocess.removed import RemovedPairs
from seqtrain.text.identify import direction_in_text

logger = logging.getLogger(__name__)

_LANGUAGE_SAMPLE = 200


@dataclass
class Subset:
    """A subset as it was read."""

    corpus: Corpus
    found: dict[str, np.ndarray]
    """The pairs ([N] bool) that have each problem."""
    log: ReadLog

    def marked(self, *problems: str) -> np.ndarray:
        found = (marked for kind, marked in self.found.items() if kind in problems)
        return np.logical_or.reduce([np.zeros(len(self.corpus), bool), *found])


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
    pair: PairInputs, scratch: Path, removed: RemovedPairs, progress: ProgressBars
) -> list[Subset]:
    """Return the subsets, any training subset first."""
    settings, subsets = pair.settings, []
    for name, sources in pair.inputs.items():
        context = read_context(settings)
        if name == "train" and settings.removes("malformed"):
            context.remove_malformed = removed.add_malformed
        corpus = Corpus.read(name, sources, context, scratch / f"{name}.text", progress)
        for warning in context.log.warnings:
            logger.warning("%s", warning)
        if corpus.side_count == 2 and not (settings.no_language_check or settings.old_text_rules):
            _refuse_swapped_sides(corpus, sources, settings)
        subsets.append(Subset(corpus, find_problems(corpus, settings), context.log))
    return subsets


def _refuse_swapped_sides(
    corpus: Corpus, inputs: Sequence[CorpusInput], settings: PreprocessSettings
) -> None:
    """Judge each input by an even sample. Columns without names have been put right already."""
    source, target = settings.source_lang, settings.target_lang
    starts = np.searchsorted(corpus.measures["file"], np.arange(len(inputs) + 1))
    samples = [
        np.linspace(start, end, min(end - start, _LANGUAGE_SAMPLE), endpoint=False, dtype=int)
        for start, end in itertools.pairwise(starts)
    ]
    texts = corpus.select(corpus.marks(np.concatenate(samples))).pairs()
    for found, sample in zip(inputs, samples, strict=True):
        pairs = list(itertools.islice(texts, len(sample)))
        if direction_in_text(pairs, source, target) != "reverse":
            continue
        middle = len(pairs) // 2
        problem = (
            f"the sides are swapped: by their text, they go from {target} to {source}. Here "
            f"{pairs[middle][0][:60]!r} is given as {source}, and {pairs[middle][1][:60]!r} as "
            f"{target}."
        )
        remedy = "Correct the languages' names in the file, or swap its sides with --columns."
        if len(found.files) > 1:
            remedy = f"Swap the names of {' and '.join(found.files)}."
        remedy += " If the sides are right, add --no-language-check."
        raise InputError(problem, remedy, *corpus.place(sample[middle]))
