"""A batch with its padding taken out: all sentences end to end, in one row.

The model computes the same from it, as positions and dropout go by sentence and not by slot. It
needs an attention that goes sentence by sentence.
"""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.batch import Batch, Side

_SLOT_MULTIPLE = 16
_COUNTS_OF_SPANS = 16


class FlatSide(NamedTuple):
    """Stands in for a Side. Its tensors are [1, N], with a little padding at the end."""

    tokens: Tensor
    positions: Tensor
    segments: Tensor
    sentences: Tensor
    starts: Tensor
    """[spans + 1] int32. The spans are the sentences, then the padding, then empty ones."""
    longest: int
    """No span is longer."""


def flatten(batch: Batch, *, few_sizes: bool) -> Batch:
    """With `few_sizes`, the batches of one shape come out in few sizes, for a device's graphs."""
    sides = batch.source, batch.target
    real = [side.segments.numpy() > 0 for side in sides]
    starts = [
        np.flatnonzero(side.positions.numpy()[mask] == 0)
        for side, mask in zip(sides, real, strict=True)
    ]
    # Padding alone keeps its size, as the warm-up must show whether a full batch fits the memory.
    used = [int(mask.sum()) for mask in real]
    needed = [count or mask.size for count, mask in zip(used, real, strict=True)]
    multiples = [
        _slot_multiple(mask.size, mask.size - count) if few_sizes else _SLOT_MULTIPLE
        for count, mask in zip(needed, real, strict=True)
    ]
    longest = [max(mask.shape[1], 2 * _SLOT_MULTIPLE) for mask in real]

    # Attention must write the padding's results too. So the padding is cut into spans, each of
    # which has slots on both sides.
    padding_spans = max(
        -(-(needed[i] - used[i] + multiples[i]) // (longest[i] - 1)) for i in range(2)
    )
    spans = len(starts[0]) + padding_spans
    if few_sizes:
        spans = _round_up(spans, _multiple(spans // _COUNTS_OF_SPANS))

    def flat(index: int, tensor: Tensor) -> Tensor:
        slots = np.zeros(_round_up(needed[index] + padding_spans, multiples[index]), np.int32)
        slots[: used[index]] = tensor.numpy()[real[index]]
        return torch.from_numpy(slots[None])

    def flat_side(index: int) -> Side:
        side = sides[index].map(lambda tensor: flat(index, tensor))
        size, own = side.tokens.shape[1], starts[index]
        side.segments[0, : used[index]] = (side.positions[0, : used[index]] == 0).cumsum(0)
        padding = used[index] + np.arange(padding_spans) * (size - used[index]) // padding_spans
        ends = np.full(spans + 1 - len(own) - padding_spans, size)
        bounds = torch.from_numpy(np.concatenate([own, padding, ends]).astype(np.int32))
        return cast(Side, FlatSide(*side, bounds, longest[index]))

    return Batch(flat_side(0), flat_side(1), flat(1, batch.labels))


def _slot_multiple(slots: int, padding: int) -> int:
    """Batches with more padding vary more, so they round further: by up to a quarter of it."""
    return _multiple(max(slots // 512, padding // 8))


def _multiple(about: int) -> int:
    """The next power of two."""
    return max(_SLOT_MULTIPLE, 1 << about.bit_length())


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
