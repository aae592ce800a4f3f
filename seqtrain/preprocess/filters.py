"""Finds problems in sentence pairs from their hashes and lengths alone.

Each public function marks pairs with an array of [N] bool.
"""

from collections.abc import Sequence

import numpy as np

from seqtrain.preprocess.corpus import Corpus

# Added to both lengths, so that "No." against "Auf keinen Fall." is not an extreme ratio.
_RATIO_SLACK = 10

# The lengths of true translations correlate at about 0.9. In a window of 50 unrelated pairs, a
# correlation above 0.7 is too rare to occur by chance at one of 40 offsets.
_WINDOW = 50
_SMALLEST_WINDOW = 25
_MAX_OFFSET = 20
_UNRELATED = 0.4
_RELATED = 0.7


def find_problems(corpus: Corpus, max_length_ratio: float) -> dict[str, np.ndarray]:
    hashes, characters = corpus.measures["hash"], corpus.measures["characters"]
    blank = (characters[:, : corpus.side_count] == 0).any(axis=1)
    problems = {
        "blank": blank,
        "duplicate": _repeats(hashes[:, 0] * 1_000_003 + hashes[:, 1]) & ~blank,
    }
    if corpus.side_count == 2:
        problems["copied"] = (hashes[:, 0] == hashes[:, 1]) & ~blank
        problems["ratio"] = _extreme_ratios(characters, ~blank, max_length_ratio)
        problems["shifted"] = _shifted(corpus)
    return problems


def overlap(corpus: Corpus, others: Sequence[Corpus]) -> np.ndarray:
    """Mark the pairs whose source is also a source in `others`."""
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
    """Mark length ratios far from the median ratio, which depends on the two languages."""
    if not judged.any():
        return judged
    source, target = characters.T.astype(np.float32)
    typical = np.median(source[judged] / target[judged])
    ratio = (source + _RATIO_SLACK) / (target * typical + _RATIO_SLACK)
    return judged & ((ratio > limit) | (ratio < 1 / limit))


def _shifted(corpus: Corpus) -> np.ndarray:
    """Mark stretches where the sources' lengths fit nearby targets and not the paired ones."""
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
        # The shift may begin or end in a neighbouring window that still looked aligned.
        near = np.arange(max(0, start - 2 * window), min(len(corpus), start + 3 * window))
        scaled = source[near] * (target[near].mean() / source[near].mean())
        misfit, shifted_misfit = (
            np.abs(scaled - target.take(near + o, mode="wrap")) for o in (0, offset)
        )
        shifted[near[_best_stretch(misfit - shifted_misfit)]] = True
    return shifted


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Correlate two [windows, window] arrays row by row. A row of equal lengths gives 0."""
    first, second = (side - side.mean(axis=1, keepdims=True) for side in (first, second))
    spread = np.sqrt((first * first).sum(axis=1) * (second * second).sum(axis=1))
    return (first * second).sum(axis=1) / np.maximum(spread, 1e-3)


def _best_stretch(gains: np.ndarray) -> slice:
    """Return the contiguous slice with the largest sum."""
    totals = np.append(0, np.cumsum(gains))
    end = int((totals - np.minimum.accumulate(totals)).argmax())
    return slice(end - int(totals[end::-1].argmin()), end)
