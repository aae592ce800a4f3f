"""Finds the likely translations of tokens or words, from how often they occur in the same pair."""

from typing import NamedTuple

import numpy as np

from seqtrain.data.dataset import Sentences, spans, starts_of

_MOST_PAIRS, _MOST_LINKS = 100_000, 4_000_000
"""Limits on the sample. A link is a source token and a target token of the same pair."""
_WEAKEST = 0.2
"""Links below this fraction of a target token's best score are dropped."""


class Lexicon(NamedTuple):
    """The likely translations of each target token, as parallel arrays."""

    targets: np.ndarray
    sources: np.ndarray
    scores: np.ndarray
    """Dice's coefficient: twice the pairs with both tokens, over the sum of the pairs with each."""


def occurrences(source: Sentences, target: Sentences) -> tuple[np.ndarray, np.ndarray]:
    """Sample the pairs, and return the two arguments of `lexicon`."""
    indices = np.random.default_rng(0).choice(len(source), min(len(source), _MOST_PAIRS), False)
    links = np.cumsum(source.lengths[indices].astype(np.int64) * target.lengths[indices])
    indices = indices[: max(1, int(np.searchsorted(links, _MOST_LINKS)))]
    return _distinct_tokens(source, indices), _distinct_tokens(target, indices)


def lexicon(sources: np.ndarray, targets: np.ndarray) -> Lexicon:
    """Score token co-occurrence. Each side is a sorted [N, 2] of (pair number, distinct token)."""
    per_pair = np.bincount(sources[:, 0])
    lengths = per_pair[targets[:, 0]]
    linked = sources[spans(starts_of(per_pair)[targets[:, 0]], lengths), 1]
    links, together = np.unique(
        np.repeat(targets[:, 1], lengths) << 32 | linked, return_counts=True
    )
    target, source = np.divmod(links, 1 << 32)
    apart = np.bincount(targets[:, 1])[target] + np.bincount(sources[:, 1])[source]
    scores = 2 * together / (apart + 1)  # The 1 discounts tokens that were seen once.
    best = np.zeros(target.max() + 1)
    np.maximum.at(best, target, scores)
    kept = scores >= _WEAKEST * best[target]
    return Lexicon(target[kept], source[kept], scores[kept])


def _distinct_tokens(side: Sentences, indices: np.ndarray) -> np.ndarray:
    numbers = np.repeat(np.arange(len(indices)), side.lengths[indices])
    return np.stack(np.divmod(np.unique(numbers << 32 | side.gather(indices)), 1 << 32), axis=1)
