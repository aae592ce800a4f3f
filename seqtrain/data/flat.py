"""Removes a batch's padding, by concatenating all its sentences in one row.

The model's results are the same, because positions and dropout depend on the sentence and not on
the column. The attention must support variable-length sentences.
"""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.batch import Batch, Side

_LENGTH_MULTIPLE = 16
_SPAN_COUNT_STEPS = 16


class FlatSide(NamedTuple):
    """A replacement for Side. Its tensors are [1, N], with a little padding at the end."""

    tokens: Tensor
    positions: Tensor
    segments: Tensor
    sentences: Tensor
    starts: Tensor
    """The spans' offsets, [spans + 1] int32: the sentences, then the padding, then empty spans."""
    longest: int
    """An upper bound on the length of a span."""


def flatten(batch: Batch, *, few_sizes: bool) -> Batch:
    """Flatten a batch. `few_sizes` rounds to a few sizes, so that device graphs can be reused."""
    sides = batch.source, batch.target
    real = [side.segments.numpy() > 0 for side in sides]
    starts = [
        np.flatnonzero(side.positions.numpy()[mask] == 0)
        for side, mask in zip(sides, real, strict=True)
    ]
    # A batch of only padding keeps its size, as the warm-up must show whether a full batch fits in
    # memory.
    used = [int(mask.sum()) for mask in real]
    needed = [count or mask.size for count, mask in zip(used, real, strict=True)]
    multiples = [
        _length_multiple(mask.size, mask.size - count) if few_sizes else _LENGTH_MULTIPLE
        for count, mask in zip(needed, real, strict=True)
    ]
    longest = [max(mask.shape[1], 2 * _LENGTH_MULTIPLE) for mask in real]

    # Attention must also write the padding's outputs. So the padding is cut into spans, and each
    # span has tokens on both sides.
    padding_spans = max(
        -(-(needed[i] - used[i] + multiples[i]) // (longest[i] - 1)) for i in range(2)
    )
    spans = len(starts[0]) + padding_spans
    if few_sizes:
        spans = _round_up(spans, _multiple(spans // _SPAN_COUNT_STEPS))

    def flat(index: int, tensor: Tensor) -> Tensor:
        row = np.zeros(_round_up(needed[index] + padding_spans, multiples[index]), np.int32)
        row[: used[index]] = tensor.numpy()[real[index]]
        return torch.from_numpy(row[None])

    def flat_side(index: int) -> Side:
        side = sides[index].map(lambda tensor: flat(index, tensor))
        size, sentence_starts = side.tokens.shape[1], starts[index]
        side.segments[0, : used[index]] = (side.positions[0, : used[index]] == 0).cumsum(0)
        padding = used[index] + np.arange(padding_spans) * (size - used[index]) // padding_spans
        ends = np.full(spans + 1 - len(sentence_starts) - padding_spans, size)
        bounds = torch.from_numpy(np.concatenate([sentence_starts, padding, ends]).astype(np.int32))
        return cast(Side, FlatSide(*side, bounds, longest[index]))

    return Batch(flat_side(0), flat_side(1), flat(1, batch.labels))


def _length_multiple(padded_tokens: int, padding: int) -> int:
    """Batches with more padding vary more, so round them further: by up to a quarter of it."""
    return _multiple(max(padded_tokens // 512, padding // 8))


def _multiple(about: int) -> int:
    """Return the next power of two, or at least _LENGTH_MULTIPLE."""
    return max(_LENGTH_MULTIPLE, 1 << about.bit_length())


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
