"""The shapes of batches, and how a few are chosen for a corpus. Needs no torch.

Sizes are [N, 3] arrays of rows, source length and target length.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

ALIGNMENT = 8
"""Lengths that we choose are multiples of this, which accelerators' tiles are too."""
_PEAK_ALLOWANCE = 1.5
"""How far the largest shape may exceed the least possible, to save padding elsewhere."""

SizeT = TypeVar("SizeT", int, np.ndarray)


class Shape(NamedTuple):
    rows: int
    source_length: int
    target_length: int

    @property
    def slots(self) -> int:
        """On both sides together."""
        return self.rows * (self.source_length + self.target_length)

    def __str__(self) -> str:
        if self.source_length == self.target_length:
            return f"{self.rows}x{self.source_length}"
        return f"{self.rows}x({self.source_length},{self.target_length})"


def aligned(size: SizeT) -> SizeT:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def covering_shapes(sizes: np.ndarray, count: int) -> list[Shape]:
    """At most `count` shapes, shortest first, that hold all the batches with the fewest slots.

    Each serves a range of lengths. Rare long batches would cost little time in a huge shape, but
    would exhaust the memory, so the largest shape is bounded.
    """
    if not len(sizes):
        return []
    sizes = sizes.copy()
    for lengths in sizes.T[1:]:
        if lengths.max() > 1:  # a missing side keeps its one slot
            lengths[:] = aligned(lengths)
    _, group, batches = np.unique(sizes[:, 1:].max(axis=1), return_inverse=True, return_counts=True)
    largest = np.zeros((len(batches), 3), np.int64)
    np.maximum.at(largest, group, sizes)

    # [first, end]: the one shape for the groups first to end - 1
    slots = np.full((len(batches) + 1,) * 2, np.inf)
    for first in range(len(batches)):
        slots[first, first + 1 :] = _slots(np.maximum.accumulate(largest[first:]))
    before = np.append(0, np.cumsum(batches))
    served = np.maximum(before[None, :] - before[:, None], 1)

    peak = max(slots[span] for span in cheapest_spans(slots, count, np.maximum))
    costs = np.where(slots <= _PEAK_ALLOWANCE * peak, slots * served, np.inf)
    spans = cheapest_spans(costs, count)
    return [Shape(*largest[first:end].max(axis=0).tolist()) for first, end in spans]


def cheapest_spans(
    costs: np.ndarray, count: int, combine: np.ufunc = np.add
) -> list[tuple[int, int]]:
    """Cuts 0..N into at most `count` spans; `costs[first, end]` is infinite unless first < end."""
    costs = costs.copy()
    np.fill_diagonal(costs, 0)  # an empty span stands for a shape that is not used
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
    """[N]. For each batch, the index of the smallest shape that holds it, or -1."""
    found = np.full(len(sizes), -1)
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index].slots):
        found[(sizes <= shapes[index]).all(axis=1)] = index
    return found


def costliest_shapes(sizes: np.ndarray) -> list[Shape]:
    """The batches that need the most memory: for activations, for logits, and for attention."""
    if not len(sizes):
        return []
    rows, source, target = sizes.T
    measures = (_slots(sizes), rows * target, rows * (source**2 + source * target + target**2))
    return list(dict.fromkeys(Shape(*sizes[measure.argmax()].tolist()) for measure in measures))


def _slots(sizes: np.ndarray) -> np.ndarray:
    return sizes[:, 0] * (sizes[:, 1] + sizes[:, 2])
