"""Splits the held-out pairs off the training text, and leaves out the pairs with problems."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from seqtrain.config.preprocess import HELD_OUT, PreprocessSettings
from seqtrain.corpus.rows import Occurrences, ReadLog
from seqtrain.errors import InputError
from seqtrain.preprocess.corpus import Corpus
from seqtrain.preprocess.filters import LABELS, same_source
from seqtrain.preprocess.holding_out import fits, hold_out
from seqtrain.preprocess.leaks import Unseen
from seqtrain.preprocess.subsets import PairInputs, Subset
from seqtrain.text.tokenizer import Tokenizer

_REMEDIES = {
    "blank": "Check the files and their columns.",
    "shifted": "Look for a line that one side lacks, or has twice, where the shift begins.",
    "overlap": "Validate on other text, or hold out pairs with --valid-size.",
    HELD_OUT: "Lower --valid-size and --test-size.",
}


@dataclass
class CleanSubset:
    """A subset as it is written."""

    corpus: Corpus
    whole: Corpus
    """The pairs before any were held out or removed."""
    log: ReadLog = field(default_factory=ReadLog)
    problems: dict[str, Occurrences] = field(default_factory=dict)
    removed: dict[str, np.ndarray] = field(default_factory=dict)
    """The pairs of `whole` that were removed, for each problem that is not kept."""
    held_out: bool = False


def clean_subsets(
    pairs: Sequence[PairInputs],
    subsets: Sequence[list[Subset]],
    tokenizers: Sequence[Sequence[Tokenizer]],
) -> list[list[CleanSubset]]:
    """Return the subsets of each pair of languages, any training subset first."""
    settings = pairs[0].settings
    if not settings.trainpref:
        return [[_clean_given(subset, settings) for subset in given] for given in subsets]
    held = list(map(hold_out, pairs, (training for training, *_ in subsets), tokenizers))
    drawn = [
        [training.corpus.select(marked, name) for name, marked in parts.items()]
        for (training, *_), parts in zip(subsets, held, strict=True)
    ]
    unseen = {"overlap": Unseen([subset.corpus for _, *given in subsets for subset in given])}
    if any(drawn):
        unseen[HELD_OUT] = Unseen([corpus for corpora in drawn for corpus in corpora])
    cleaned = []
    for (training, *given), parts, corpora in zip(subsets, held, drawn, strict=True):
        whole = training.corpus
        if settings.old_text_rules:
            leaks = {"overlap": same_source(whole, [*(s.corpus for s in given), *corpora])}
        else:
            leaks = {kind: text.found_in(whole) for kind, text in unseen.items()}
        remaining = ~np.logical_or.reduce([np.zeros(len(whole), bool), *parts.values()])
        found = {kind: marked & remaining for kind, marked in (training.found | leaks).items()}
        cleaned.append(
            [
                _clean(training, found, remaining, settings),
                *(_clean_given(subset, settings) for subset in given),
                *(CleanSubset(corpus, corpus, held_out=True) for corpus in corpora),
            ]
        )
    _keep_held_out_apart(cleaned)
    return cleaned


def holds_out_long_pairs(
    pair: PairInputs, subsets: Sequence[CleanSubset], tokenizers: Sequence[Tokenizer]
) -> bool:
    texts = (texts for subset in subsets if subset.held_out for texts in subset.corpus.pairs())
    return not all(fits(each, tokenizers, pair.settings.length_limits) for each in texts)


def _clean_given(subset: Subset, settings: PreprocessSettings) -> CleanSubset:
    return _clean(subset, subset.found, np.ones(len(subset.corpus), bool), settings)


def _clean(
    subset: Subset,
    found: dict[str, np.ndarray],
    remaining: np.ndarray,
    settings: PreprocessSettings,
) -> CleanSubset:
    """Remove pairs from those that remain. A test set stays whole, as its score is published."""
    whole = subset.corpus
    asked = [kind for kind in found if whole.name == "train" and settings.removes(kind)]
    unasked = [k for k in found if k not in asked and settings.removes_by_default(k)]
    if whole.name.startswith("test"):
        unasked = []
    for kind in asked:
        remaining = remaining & ~found[kind]
    if not remaining.any():
        raise InputError("no training pair is left.", "Use fewer --remove filters.", whole.files[0])
    count = int(remaining.sum())
    sizes = {kind: int((found[kind] & remaining).sum()) for kind in unasked}
    for kind in unasked:
        remaining = remaining & ~found[kind]
    if 2 * (left := int(remaining.sum())) < count:
        kind = max(sizes, key=sizes.__getitem__)
        problem = (
            f"{count - left:,} of the {count:,} pairs of {whole.name} would be left out, above all "
            f"{LABELS[kind]} ({whole.occurrences(found[kind]).describe()})."
        )
        raise InputError(problem, _how_to_go_on(kind, whole.name, left > 0, settings))
    problems = {kind: whole.occurrences(marked) for kind, marked in found.items()}
    removed = {kind: marked for kind, marked in found.items() if kind in (*asked, *unasked)}
    return CleanSubset(whole.select(remaining), whole, subset.log, problems, removed)


def _how_to_go_on(kind: str, name: str, has_rest: bool, settings: PreprocessSettings) -> str:
    remedy = _REMEDIES[kind]
    if has_rest and name == "train":
        remedy += f" To go on with the rest, add --remove {settings.filter_of(kind)}."
    if flag := settings.flag_that_keeps(kind):
        remedy += f" To use these pairs all the same, add {flag}."
    return remedy


def _keep_held_out_apart(pairs: Sequence[list[CleanSubset]]) -> None:
    """Remove each sentence that one language pair holds out from every pair's training text."""
    held = [s.corpus.measures["hash"].ravel() for subsets in pairs for s in subsets if s.held_out]
    for training, *_ in pairs if held and len(pairs) > 1 else ():
        corpus = training.corpus
        shared = np.logical_or(*np.isin(corpus.measures["hash"], np.concatenate(held)).T)
        if shared.all():
            problem = "every pair has a sentence that is held out for another pair of languages."
            raise InputError(problem, _REMEDIES[HELD_OUT], corpus.files[0])
        if shared.any():
            skipped = {"pairs with a held-out sentence": corpus.occurrences(shared)}
            training.log = replace(training.log, skipped=training.log.skipped | skipped)
            training.corpus = corpus.select(~shared)
