"""Batch shapes, and how to choose a few of them for a corpus. This does not import torch.

Sizes are [N, 3] arrays of rows, source length and target length.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

ALIGNMENT = 8
"""The lengths that we choose are multiples of this, like the tiles of accelerators."""
_PEAK_ALLOWANCE = 1.5
"""The largest shape may be this many times the smallest possible, to save padding elsewhere."""

SizeT = TypeVar("SizeT", int, np.ndarray)


class Shape(NamedTuple):
    rows: int
    source_length: int
    target_length: int

    @property
    def padded_tokens(self) -> int:
        """The number of tokens on both sides together, including padding."""
        return self.rows * (self.source_length + self.target_length)

    def __str__(self) -> str:
        if self.source_length == self.target_length:
            return f"{self.rows}x{self.source_length}"
        return f"{self.rows}x({self.source_length},{self.target_length})"


def aligned(size: SizeT) -> SizeT:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def covering_shapes(sizes: np.ndarray, count: int) -> list[Shape]:
    """Return at most `count` shapes, shortest first, that fit all batches with the least padding.

    Each shape serves a range of lengths. A huge shape for rare long batches would cost little time,
    but would run out of memory, so the largest shape is bounded.
    """
    if not len(sizes):
        return []
    sizes = sizes.copy()
    for lengths in sizes.T[1:]:
        if lengths.max() > 1:  # A missing side keeps its length of 1.
            lengths[:] = aligned(lengths)
    _, group, batches = np.unique(sizes[:, 1:].max(axis=1), return_inverse=True, return_counts=True)
    largest = np.zeros((len(batches), 3), np.int64)
    np.maximum.at(largest, group, sizes)

    # Entry [first, end] is the size of the one shape for the groups first to end - 1.
    padded_tokens = np.full((len(batches) + 1,) * 2, np.inf)
    for first in range(len(batches)):
        padded_tokens[first, first + 1 :] = _padded_tokens(np.maximum.accumulate(largest[first:]))
    before = np.append(0, np.cumsum(batches))
    served = np.maximum(before[None, :] - before[:, None], 1)

    peak = max(padded_tokens[span] for span in cheapest_spans(padded_tokens, count, np.maximum))
    costs = np.where(padded_tokens <= _PEAK_ALLOWANCE * peak, padded_tokens * served, np.inf)
    spans = cheapest_spans(costs, count)
    return [Shape(*largest[first:end].max(axis=0).tolist()) for first, end in spans]


def cheapest_spans(
    costs: np.ndarray, count: int, combine: np.ufunc = np.add
) -> list[tuple[int, int]]:
    """Cut 0..N into at most `count` spans. `costs[first, end]` is infinite unless first < end."""
    costs = costs.copy()
    np.fill_diagonal(costs, 0)  # An empty span stands for an unused shape.
    best, firsts = costs[0], [np.zeros(len(costs), np.int64)]
    for _ in range(min(count, len(costs)) - 1):
        totals = combine(best[:, None], costs)
        improves = totals.min(axis=0) < best
        firsts.append(np.where(improves, totals.argmin(axis=0), np.arange(len(costs))))
        best = totals.min(axis=0)
    spans, end = [], len(costs) - 1
    for first in reversed(firsts):
        if first[end] < end:
            spans.append((int(first[end]), end))
        end = int(first[end])
    return spans[::-1]


def smallest_holding(shapes: Sequence[Shape], sizes: np.ndarray) -> np.ndarray:
    """Return the index of the smallest shape that fits each batch, or -1 if none does."""
    found = np.full(len(sizes), -1)
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index].padded_tokens):
        found[(sizes <= shapes[index]).all(axis=1)] = index
    return found


def costliest_shapes(sizes: np.ndarray) -> list[Shape]:
    """Return the shapes that need the most memory for activations, logits and attention."""
    if not len(sizes):
        return []
    rows, source, target = sizes.T
    measures = (
        _padded_tokens(sizes),
        rows * target,
        rows * (source**2 + source * target + target**2),
    )
    return list(dict.fromkeys(Shape(*sizes[measure.argmax()].tolist()) for measure in measures))


def _padded_tokens(sizes: np.ndarray) -> np.ndarray:
    return sizes[:, 0] * (sizes[:, 1] + sizes[:, 2])
