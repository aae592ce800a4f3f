"""Implements --lexical-init, which starts a new model as a rough word-for-word translator.

Tokens that co-occur in pairs get similar embeddings, and the decoder's cross-attention looks for
source tokens that resemble its state and copies them. Only initial values change, so the model is
an ordinary Transformer.
"""

import numpy as np
import torch

from seqtrain.data.dataset import Dataset
from seqtrain.data.lexicon import Lexicon, lexicon, occurrences
from seqtrain.model.layers import Attention
from seqtrain.model.transformer import Transformer

_SIMILARITY = 0.8
"""The cosine between a target token's embedding and the mix of its translations' embeddings."""
_EMBEDDING_SCALE = 0.4
"""At their usual size, tied embeddings make a new model predict the token that it has just read."""
_KEY_GAIN = 1.5


@torch.no_grad()
def lexical_init(model: Transformer, pairs: Dataset) -> None:
    if not len(pairs) or pairs.target is None:
        return  # The data loader reports the problem.
    source, target = model.encoder.embed_tokens.weight, model.decoder.embed_tokens.weight
    sources, targets = occurrences(pairs.source, pairs.target)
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
