"""Implements --local-init, which starts some self-attention heads on a token's neighbours.

A small model takes long to find out that a word's pieces belong together, and on a small corpus it
learns the pairs by heart first. Only initial values change, so it stays an ordinary Transformer.
"""

import torch
from torch import Tensor

from seqtrain.model.embeddings import SinusoidalPositions
from seqtrain.model.layers import Attention
from seqtrain.model.transformer import Transformer

_ENCODER_OFFSETS, _DECODER_OFFSETS = (-1, 1, -2), (-1, -2)
"""Where the first heads of each layer look. The last head always stays as it is."""
_GAIN, _VALUE_GAIN = 1.5, 1.5
_TOKEN_SHARE = 0.1
"""Token embeddings shrink to this in the dimensions that those heads read positions from."""


@torch.no_grad()
def local_init(model: Transformer) -> None:
    fast_dimensions = {}
    for stack, offsets in ((model.encoder, _ENCODER_OFFSETS), (model.decoder, _DECODER_OFFSETS)):
        if not isinstance(positions := stack.embed_positions, SinusoidalPositions):
            continue
        for layer in stack.layers:
            attention = layer.self_attn
            assert isinstance(attention, Attention)
            size = attention.q_proj.out_features // attention.heads
            keys = _sinusoids(positions, size, 0)
            for head, offset in zip(range(attention.heads - 1), offsets, strict=False):
                rows = slice(head * size, (head + 1) * size)
                attention.q_proj.weight[rows] = _GAIN * _sinusoids(positions, size, offset)
                attention.k_proj.weight[rows] = _GAIN * keys
            attention.v_proj.weight.mul_(_VALUE_GAIN)
            fast_dimensions[stack.embed_tokens.weight] = keys.any(dim=0)
    for matrix, dimensions in fast_dimensions.items():
        matrix[:, dimensions] *= _TOKEN_SHARE


def _sinusoids(positions: SinusoidalPositions, size: int, offset: int) -> Tensor:
    """Return the matrix [size, D] that reads the fastest sinusoids as they are `offset` later.

    Moving on by a fixed offset turns each pair of a sine and a cosine by a fixed angle.
    """
    width, pairs = positions.table.shape[1], torch.arange(size // 2)
    angles = offset * positions.frequencies[pairs]
    cos, sin = angles.cos().float(), angles.sin().float()
    sines, cosines, matrix = pairs, width // 2 + pairs, torch.zeros(size, width)
    matrix[2 * pairs, sines], matrix[2 * pairs, cosines] = cos, sin
    matrix[2 * pairs + 1, sines], matrix[2 * pairs + 1, cosines] = -sin, cos
    return matrix
