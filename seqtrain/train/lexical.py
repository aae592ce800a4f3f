"""--lexical-init: a new model starts out as a rough word-for-word translator.

Tokens that occur together in pairs get similar embeddings, and the decoder's attention looks for
source tokens that are like its own state, and copies them. Only initial values change, so the model
is an ordinary Transformer.
"""

from typing import NamedTuple

import numpy as np
import torch

from seqtrain.data.dataset import Dataset, Sentences, spans, starts_of
from seqtrain.model.layers import Attention
from seqtrain.model.transformer import Transformer

_MOST_PAIRS, _MOST_LINKS = 100_000, 4_000_000
"""Bounds on the sample. A link is a source and a target token of one pair."""
_WEAKEST = 0.2
"""Of a target token's best score. Links below it would hardly move its embedding."""
_SIMILARITY = 0.8
"""The cosine of a target token's embedding and the mix of its translations' embeddings."""
_EMBEDDING_SCALE = 0.4
"""At their usual size, tied embeddings make a new model predict the token that it has just read."""
_KEY_GAIN = 1.5


class Lexicon(NamedTuple):
    """Likely translations, by target token."""

    targets: np.ndarray
    sources: np.ndarray
    scores: np.ndarray
    """Dice's coefficient: twice the pairs that hold both tokens, over those that hold each."""


@torch.no_grad()
def lexical_init(model: Transformer, pairs: Dataset) -> None:
    if not len(pairs) or pairs.target is None:
        return  # the data loader says what is wrong
    source, target = model.encoder.embed_tokens.weight, model.decoder.embed_tokens.weight
    sources, targets = _sample(pairs)
    # Where one table serves both sides, a token moves as far as it is a target's.
    share = np.bincount(targets[:, 1], minlength=len(target)).astype(np.float64)
    as_source = np.bincount(sources[:, 1], minlength=len(source)) if source is target else 0
    share /= (share + as_source).clip(1)
    similarity = _SIMILARITY * share[:, None]
    translations = _mixes(lexicon(sources, targets), source.numpy(), len(target))
    rows = target.numpy() * np.sqrt(1 - similarity**2) + translations * similarity
    target.copy_(torch.from_numpy(rows))
    for table in {source, target}:
        table.mul_(_EMBEDDING_SCALE)
    for layer in model.decoder.layers:
        attention = layer.encoder_attn
        assert isinstance(attention, Attention)
        attention.q_proj.weight.copy_(attention.k_proj.weight.mul_(_KEY_GAIN))
        attention.out_proj.weight.copy_(attention.v_proj.weight.T)


def lexicon(sources: np.ndarray, targets: np.ndarray) -> Lexicon:
    """Each side is [N, 2]: a pair's number and one of its distinct tokens, in order."""
    per_pair = np.bincount(sources[:, 0])
    lengths = per_pair[targets[:, 0]]
    linked = sources[spans(starts_of(per_pair)[targets[:, 0]], lengths), 1]
    links, together = np.unique(
        np.repeat(targets[:, 1], lengths) << 32 | linked, return_counts=True
    )
    target, source = np.divmod(links, 1 << 32)
    apart = np.bincount(targets[:, 1])[target] + np.bincount(sources[:, 1])[source]
    scores = 2 * together / (apart + 1)  # the 1 discounts tokens that were seen once
    best = np.zeros(target.max() + 1)
    np.maximum.at(best, target, scores)
    kept = scores >= _WEAKEST * best[target]
    return Lexicon(target[kept], source[kept], scores[kept])


def _sample(pairs: Dataset) -> tuple[np.ndarray, np.ndarray]:
    assert pairs.target is not None
    indices = np.random.default_rng(0).choice(len(pairs), min(len(pairs), _MOST_PAIRS), False)
    links = np.cumsum(
        pairs.source.lengths[indices].astype(np.int64) * pairs.target.lengths[indices]
    )
    indices = indices[: max(1, int(np.searchsorted(links, _MOST_LINKS)))]
    return _distinct_tokens(pairs.source, indices), _distinct_tokens(pairs.target, indices)


def _distinct_tokens(side: Sentences, indices: np.ndarray) -> np.ndarray:
    numbers = np.repeat(np.arange(len(indices)), side.lengths[indices])
    return np.stack(np.divmod(np.unique(numbers << 32 | side.gather(indices)), 1 << 32), axis=1)


def _mixes(entries: Lexicon, embeddings: np.ndarray, rows: int) -> np.ndarray:
    """[rows, D]: unit vectors, or zeros for a token with no entry.

    A matmul would round differently on each CPU, and all workers must get the same bits.
    """
    weights = entries.scores**2
    columns = [
        np.bincount(entries.targets, c[entries.sources] * weights, rows) for c in embeddings.T
    ]
    mixes = np.stack(columns, axis=1)
    unit: np.ndarray = mixes / np.sqrt(np.square(mixes).sum(1, keepdims=True)).clip(1e-12)
    return unit
