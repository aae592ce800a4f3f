"""Removes a batch's padding, by concatenating all its sentences in one row.

The model's results are the same, because positions and dropout depend on the sentence and not on
the column. The attention must support variable-length sentences.
"""

import math
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.batch import Batch, Shape, Side

_LENGTH_MULTIPLE = 16
# Where sizes must be few, a side takes the batch's whole capacity, or so many sixteenths of it. The
# steps are smallest where most batches are, and unusual batches take larger ones.
_USUAL_SIXTEENTHS = (8, 10, 12, 13, 14, 15)
_UNUSUAL_SIXTEENTHS = (8, 12, 14)
# In a usual batch, no span is longer than the first, and the mean is at least the second.
_USUAL_LONGEST, _USUAL_MEAN = 128, 8
# From this capacity on, padding takes too much time for the larger steps.
_LARGE_CAPACITY = 4096
# Packed batches are nearly full and vary little, so their last sixteenth can have small steps.
_PACKED_STEP = 128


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


class _Sizes(NamedTuple):
    tokens: list[int]
    longest: list[int]
    """These two have an entry for each side."""
    spans: int = 0
    """The least size of the table of spans."""


def flatten(batch: Batch, *, few_sizes: bool, max_tokens: int | None = None) -> Batch:
    """Flatten a batch. `few_sizes` rounds to a few sizes, so that device graphs can be reused.

    The sizes follow from the batch and from `max_tokens`, the limit of the job's batches. So they
    need no plan, and are the same in every epoch and after a resume.
    """
    sides = batch.source, batch.target
    real = [side.segments.numpy() > 0 for side in sides]
    starts = [
        np.flatnonzero(side.positions.numpy()[mask] == 0)
        for side, mask in zip(sides, real, strict=True)
    ]
    # A batch of only padding keeps its size, as the warm-up must show whether a full batch fits in
    # memory.
    used, sentences = [int(mask.sum()) for mask in real], len(starts[0])
    needed = [count or mask.size for count, mask in zip(used, real, strict=True)]
    if few_sizes:
        sizes = _rounded_sizes(batch.shape, needed, sentences, max_tokens)
    else:
        sizes = _tight_sizes(batch.shape, needed)

    # Attention must also write the padding's outputs. So the padding is cut into spans, and each
    # span has tokens on both sides.
    padding_spans = max(-(-(sizes.tokens[i] - used[i]) // sizes.longest[i]) for i in range(2))
    empty_spans = max(0, sizes.spans - sentences - padding_spans)

    def flat(index: int, tensor: Tensor) -> Tensor:
        row = np.zeros(sizes.tokens[index], np.int32)
        row[: used[index]] = tensor.numpy()[real[index]]
        return torch.from_numpy(row[None])

    def flat_side(index: int) -> Side:
        side, size = sides[index].map(lambda tensor: flat(index, tensor)), sizes.tokens[index]
        side.segments[0, : used[index]] = (side.positions[0, : used[index]] == 0).cumsum(0)
        padding = used[index] + np.arange(padding_spans) * (size - used[index]) // padding_spans
        bounds = np.concatenate([starts[index], padding, np.full(empty_spans + 1, size)])
        table = torch.from_numpy(bounds.astype(np.int32))
        return cast(Side, FlatSide(*side, table, sizes.longest[index]))

    return Batch(flat_side(0), flat_side(1), flat(1, batch.labels))


def _tight_sizes(shape: Shape, needed: list[int]) -> _Sizes:
    return _Sizes(
        [_round_up(count + 1, _LENGTH_MULTIPLE) for count in needed],
        [max(length, _LENGTH_MULTIPLE) for length in shape[1:]],
    )


def _rounded_sizes(
    shape: Shape, needed: list[int], sentences: int, max_tokens: int | None
) -> _Sizes:
    """The capacity is `max_tokens`, or half of it, a quarter and so on for a smaller batch."""
    capacity = _scaled_to_hold(shape.rows * max(shape[1:]), max_tokens or 1)
    longest = max(_USUAL_LONGEST, _scaled_to_hold(max(shape[1:]), 1))
    # This many spans hold any padding of a batch with sentences, and each needs a token.
    spare = capacity // (2 * _USUAL_LONGEST - 8) + 2
    spans = usual_spans = _round_up(capacity // _USUAL_MEAN + spare, _LENGTH_MULTIPLE)
    while spans < sentences + spare:
        spans *= 4
    is_large = capacity == max_tokens or capacity >= _LARGE_CAPACITY
    # The warm-up's padding takes the larger steps, so that no later batch outgrows it.
    is_usual = sentences and is_large and (longest, spans) == (_USUAL_LONGEST, usual_spans)
    smaller = _USUAL_SIXTEENTHS if is_usual else _UNUSUAL_SIXTEENTHS
    steps = [*(capacity * sixteenths // 16 for sixteenths in smaller), capacity + spare]
    if sentences > shape.rows:
        steps += range(capacity * 15 // 16, capacity, _PACKED_STEP)
    steps = sorted(_round_up(step, _LENGTH_MULTIPLE) for step in steps)
    tokens = [next(step for step in steps if step >= count + spare) for count in needed]
    return _Sizes(tokens, [longest, longest], spans)


def _scaled_to_hold(size: int, unit: int) -> int:
    """Double or halve `unit` to the least value that is at least `size`."""
    return math.ceil(unit * 2.0 ** math.ceil(math.log2(size / unit)))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
