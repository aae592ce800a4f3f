"""Finds the stretches of a corpus in which one side has slipped against the other."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

# The lengths of true translations correlate at about 0.9. In a window of 50 unrelated pairs, a
# correlation above 0.7 is too rare to occur by chance at one of 40 offsets. Larger offsets are
# many more, and so need a longer window.
_WINDOW = 50
_SMALLEST_WINDOW = 25
_MAX_OFFSET = 20
_LONG_WINDOW = 200
_MAX_FAR_OFFSET = 1000
_UNRELATED = 0.4
_RELATED = 0.7
_LEAST_MISFIT = 0.25
"""Pairs whose lengths' square roots differ by less than this fit as they are."""
_MOST_MISFIT = 0.7
"""An offset must reduce the typical difference in length to this share."""

_Shift = tuple[int, int, int]
"""The start and the size of a window, and the offset of the targets that fit its sources."""


def find_shifts(characters: np.ndarray, *, old_rules: bool) -> np.ndarray:
    """Mark ([N] bool) where the sources' lengths fit other targets, and not the paired ones.

    `characters` is [N, 2]. The old rules tried only small offsets, and did not confirm them.
    """
    shifted = np.zeros(len(characters), bool)
    if len(shifted) < _SMALLEST_WINDOW:
        return shifted
    source, target = np.sqrt(characters.T.astype(np.float32))
    far = () if old_rules else _far_shifts(source, target)
    for start, window, offset in chain(_near_shifts(source, target), far):
        if not (old_rules or _is_confirmed(source, target, np.arange(window) + start, offset)):
            continue
        # The shift may begin or end in a neighbouring window that still looked aligned.
        near = np.arange(max(0, start - 2 * window), min(len(shifted), start + 3 * window))
        scaled = source[near] * (target[near].mean() / source[near].mean())
        misfit, shifted_misfit = (
            np.abs(scaled - target.take(near + o, mode="wrap")) for o in (0, offset)
        )
        stretch = near[_best_stretch(misfit - shifted_misfit)]
        shifted[stretch] = True
        if not old_rules:  # The pairs that hold these sources' targets are wrong too.
            shifted[np.clip(stretch + offset, 0, len(shifted) - 1)] = True
    return shifted


def _near_shifts(source: np.ndarray, target: np.ndarray) -> Iterator[_Shift]:
    rows = _unrelated_windows(source, target, _WINDOW)
    offsets = np.array([offset for offset in range(-_MAX_OFFSET, _MAX_OFFSET + 1) if offset])
    sources = source[rows]
    fits = np.stack([_correlation(sources, target.take(rows + o, mode="wrap")) for o in offsets])
    found = fits.max(axis=0) > _RELATED
    for start, offset in zip(rows[found, 0], offsets[fits.argmax(axis=0)[found]], strict=True):
        yield start, rows.shape[1], offset


def _far_shifts(source: np.ndarray, target: np.ndarray) -> Iterator[_Shift]:
    most = min(_MAX_FAR_OFFSET, len(source) // 2)  # A larger offset would wrap around.
    if len(source) < _LONG_WINDOW:
        return
    for rows in _unrelated_windows(source, target, _LONG_WINDOW):
        reach = np.arange(rows[0] - most, rows[-1] + most + 1)
        around = target.take(reach, mode="wrap")
        offset = int(np.correlate(around, source[rows] - source[rows].mean()).argmax()) - most
        fit = _correlation(source[rows][None], target.take(rows + offset, mode="wrap")[None])
        if abs(offset) > _MAX_OFFSET and fit[0] > _RELATED:
            yield rows[0], len(rows), offset


def _unrelated_windows(source: np.ndarray, target: np.ndarray, size: int) -> np.ndarray:
    """Return the indices ([windows, size]) of the windows whose paired lengths do not correlate."""
    size = min(size, len(source))
    starts = np.unique(np.minimum(np.arange(0, len(source), size), len(source) - size))
    rows = starts[:, None] + np.arange(size)
    return rows[_correlation(source[rows], target[rows]) < _UNRELATED]


def _is_confirmed(source: np.ndarray, target: np.ndarray, rows: np.ndarray, offset: int) -> bool:
    """Whether the offset explains how the lengths change from each line to the next.

    In a corpus that is sorted by length, a trend or a single jump can give a high correlation.
    """
    scaled = source[rows] * (target[rows].mean() / source[rows].mean())
    if np.abs(scaled - target[rows]).mean() < _LEAST_MISFIT:
        return False
    steps = np.diff(scaled)
    misfit, shifted_misfit = (
        np.abs(steps - np.diff(target.take(rows + o, mode="wrap"))).mean() for o in (0, offset)
    )
    return bool(shifted_misfit < _MOST_MISFIT * min(misfit, np.abs(steps).mean()))


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Correlate two [windows, window] arrays row by row. A row of equal lengths gives 0."""
    first, second = (side - side.mean(axis=1, keepdims=True) for side in (first, second))
    spread = np.sqrt((first * first).sum(axis=1) * (second * second).sum(axis=1))
    return (first * second).sum(axis=1) / np.maximum(spread, 1e-3)


def _best_stretch(gains: np.ndarray) -> slice:
    """Return the contiguous slice with the largest sum."""
    totals = np.append(0, np.cumsum(gains))
    end = int((totals - np.minimum.accumulate(totals)).argmax())
    return slice(end - int(totals[end::-1].argmin()), end)
