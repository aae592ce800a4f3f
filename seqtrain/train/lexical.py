"""Implements --lexical-init, which starts a new model as a rough word-for-word translator.

Tokens that co-occur in pairs get similar embeddings, and the decoder's cross-attention looks for
source tokens that resemble its state and copies them. Only initial values change, so the model is
an ordinary Transformer.
"""

from typing import NamedTuple

import numpy as np
import torch

from seqtrain.data.dataset import Dataset, Sentences, spans, starts_of
from seqtrain.model.layers import Attention
from seqtrain.model.transformer import Transformer

_MOST_PAIRS, _MOST_LINKS = 100_000, 4_000_000
"""Limits on the sample. A link is a source token and a target token of the same pair."""
_WEAKEST = 0.2
"""Links below this fraction of a target token's best score would hardly move its embedding."""
_SIMILARITY = 0.8
"""The cosine between a target token's embedding and the mix of its translations' embeddings."""
_EMBEDDING_SCALE = 0.4
"""At their usual size, tied embeddings make a new model predict the token that it has just read."""
_KEY_GAIN = 1.5


class Lexicon(NamedTuple):
    """The likely translations of each target token, as parallel arrays."""

    targets: np.ndarray
    sources: np.ndarray
    scores: np.ndarray
    """Dice's coefficient: twice the pairs with both tokens, over the sum of the pairs with each."""


@torch.no_grad()
def lexical_init(model: Transformer, pairs: Dataset) -> None:
    if not len(pairs) or pairs.target is None:
        return  # The data loader reports the problem.
    source, target = model.encoder.embed_tokens.weight, model.decoder.embed_tokens.weight
    sources, targets = _sample(pairs)
    # If both sides share the matrix, a token moves in proportion to its use as a target token.
    share = np.bincount(targets[:, 1], minlength=len(target)).astype(np.float64)
    as_source = np.bincount(sources[:, 1], minlength=len(source)) if source is target else 0
    share /= (share + as_source).clip(1)
    similarity = _SIMILARITY * share[:, None]
    translations = _mixes(lexicon(sources, targets), source.numpy(), len(target))
    rows = target.numpy() * np.sqrt(1 - similarity**2) + translations * similarity
    target.copy_(torch.from_numpy(rows))
    for matrix in {source, target}:
        matrix.mul_(_EMBEDDING_SCALE)
    for layer in model.decoder.layers:
        attention = layer.encoder_attn
        assert isinstance(attention, Attention)
        attention.q_proj.weight.copy_(attention.k_proj.weight.mul_(_KEY_GAIN))
        attention.out_proj.weight.copy_(attention.v_proj.weight.T)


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
    """Return each token's mix of translations as a unit vector, or zeros if it has none: [rows, D].

    This avoids a matmul, which would round differently on each CPU. All workers must get the same
    bits.
    """
    weights = entries.scores**2
    columns = [
        np.bincount(entries.targets, c[entries.sources] * weights, rows) for c in embeddings.T
    ]
    mixes = np.stack(columns, axis=1)
    unit: np.ndarray = mixes / np.sqrt(np.square(mixes).sum(1, keepdims=True)).clip(1e-12)
    return unit
