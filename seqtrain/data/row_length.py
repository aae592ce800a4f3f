"""Chooses the shape of packed batches from a number of tokens."""

import math

import numpy as np

from seqtrain.data.packing import LANE, pack
from seqtrain.data.shape import ALIGNMENT, Shape, aligned

GOOD_FILL = 0.96
UNEVEN = 0.8
"""A side whose mean length is below this share of the other's gets shorter rows."""


def packed_shape(lengths: np.ndarray, max_tokens: int) -> Shape:
    """The shortest rows that hold every pair and pack well, since attention's cost grows with them.

    `lengths` is [2, N]: sources, then targets.
    """
    if not lengths.size:
        return Shape(1, 1, 1)
    longest, mean = lengths.max(axis=1), lengths.mean(axis=1)
    fills = {}
    for length in _candidates(int(longest.max()), float(mean.max()), max_tokens):
        shape = Shape(max(max_tokens // length, 1), *_room(length, longest, mean))
        fills[shape] = trial_fill(lengths, shape[1:]).max()
        if fills[shape] >= GOOD_FILL:
            break
    return max(fills, key=fills.__getitem__)


def trial_fill(lengths: np.ndarray, room: tuple[int, int]) -> np.ndarray:
    """[2]. The real share of source and target slots when a sample of the pairs is packed."""
    rng = np.random.default_rng(0)
    sample = lengths[:, rng.choice(lengths.shape[1], min(LANE, lengths.shape[1]), replace=False)]
    return sample.sum(axis=1) / (pack(sample, room, rng).row_count * np.array(room))


def _candidates(longest: int, mean: float, max_tokens: int) -> list[int]:
    """A few lengths, short ones first, but each after a near divisor of `max_tokens`."""
    if aligned(longest) > max_tokens:
        return [max(longest, max_tokens)]
    found: list[int] = []
    length = aligned(longest)
    # Rows for more than eight pairs gain next to nothing.
    while length <= max_tokens and (not found or length <= 8 * mean):
        near = range(length, length * 4 // 3 + 1, ALIGNMENT)
        found += [other for other in near if max_tokens % other == 0][:1]
        # As many rows of this length fit, so a shorter one would only leave tokens unused.
        found.append(max_tokens // (max_tokens // length) // ALIGNMENT * ALIGNMENT)
        length = aligned(found[-1] * 9 // 8)
    return list(dict.fromkeys(found))


def _room(length: int, longest: np.ndarray, mean: np.ndarray) -> tuple[int, int]:
    def side(index: int) -> int:
        share = mean[index] / mean.max()
        if share >= UNEVEN:
            return length
        # Some slack, so that the shorter side is seldom what ends a row.
        needed = max(int(longest[index]), math.ceil(1.1 * share * length), 1)
        return min(length, aligned(needed))

    return side(0), side(1)
