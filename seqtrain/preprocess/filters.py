"""Finds problems in sentence pairs from their hashes and lengths alone.

Each public function marks pairs with an array of [N] bool.
"""

from collections.abc import Sequence

import numpy as np

from seqtrain.config.preprocess import HELD_OUT, PreprocessSettings
from seqtrain.preprocess.corpus import Corpus
from seqtrain.preprocess.shifts import find_shifts

LABELS = {
    "blank": "blank pairs",
    "duplicate": "duplicate pairs",
    "copied": "pairs whose target copies the source",
    "ratio": "pairs with an extreme length ratio",
    "shifted": "pairs in a likely shift of the alignment",
    "overlap": "pairs that are also in a validation or test set",
    HELD_OUT: "pairs that repeat a held-out pair",
}

# Added to both lengths, so that "No." against "Auf keinen Fall." is not an extreme ratio.
_RATIO_SLACK = 10


def find_problems(corpus: Corpus, settings: PreprocessSettings) -> dict[str, np.ndarray]:
    hashes, characters = corpus.measures["hash"], corpus.measures["characters"]
    blank = (characters[:, : corpus.side_count] == 0).any(axis=1)
    problems = {
        "blank": blank,
        "duplicate": _repeats(hashes[:, 0] * 1_000_003 + hashes[:, 1]) & ~blank,
    }
    if corpus.side_count == 2:
        problems["copied"] = (hashes[:, 0] == hashes[:, 1]) & ~blank
        problems["ratio"] = _extreme_ratios(characters, ~blank, settings.max_length_ratio)
        problems["shifted"] = find_shifts(characters, old_rules=settings.old_text_rules)
    return problems


def same_source(corpus: Corpus, others: Sequence[Corpus]) -> np.ndarray:
    """Mark the pairs whose source is also a source in `others`. It is the old rules' overlap."""
    known = np.concatenate([np.zeros(0, np.int64), *(o.measures["hash"][:, 0] for o in others)])
    shared = np.isin(corpus.measures["hash"][:, 0], known)
    return shared & (corpus.measures["characters"][:, 0] > 0)


def _repeats(values: np.ndarray) -> np.ndarray:
    repeated = np.ones(len(values), bool)
    repeated[np.unique(values, return_index=True)[1]] = False
    return repeated


def _extreme_ratios(characters: np.ndarray, judged: np.ndarray, limit: float) -> np.ndarray:
    """Mark length ratios far from the median ratio, which depends on the two languages."""
    if not judged.any():
        return judged
    source, target = characters.T.astype(np.float32)
    typical = np.median(source[judged] / target[judged])
    ratio = (source + _RATIO_SLACK) / (target * typical + _RATIO_SLACK)
    return judged & ((ratio > limit) | (ratio < 1 / limit))
