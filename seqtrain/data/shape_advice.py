"""Suggests --input_shapes for a corpus. Needs no torch."""

import numpy as np

from seqtrain.data.covering import cheapest_spans
from seqtrain.data.row_length import GOOD_FILL, trial_fill
from seqtrain.data.shape import ALIGNMENT, aligned

TOKENS = 16384
"""Slots on each side of a suggested batch: those of 256x64, the TPU fork's usual size."""
BUCKETS = 3
LONGEST = 1024
"""The default position limit."""
RARE = 0.001
"""The share of pairs that a suggestion may leave out to get much shorter rows."""


def suggest_shapes(source_lengths: np.ndarray, target_lengths: np.ndarray) -> str:
    """One line for buckets and one for packing; empty if no pair could be trained on.

    Lengths include the end marker.
    """
    lengths = np.stack([source_lengths, target_lengths]).astype(np.int32)
    widths = lengths.max(axis=0)
    usable = widths[widths <= LONGEST]
    if not len(usable):
        return ""
    limit = _length_limit(usable)
    lines = []
    for suggest in (_buckets, _packed):
        flags, fill, longest = suggest(lengths[:, widths <= limit])
        line = f"{flags} fills {fill:.0%} of target slots"
        if skipped := int((widths > longest).sum()):
            line += f" and skips {skipped:,} of {len(widths):,} pairs as too long"
        lines.append(line)
    return "\n".join(lines)


def _length_limit(widths: np.ndarray) -> int:
    longest = aligned(int(widths.max()))
    usual = aligned(int(np.quantile(widths, 1 - RARE, method="higher")))
    return usual if 2 * usual <= longest else longest


def _shape(length: int) -> str:
    return f"{_rows(length)}x{length}"


def _rows(length: int) -> int:
    return TOKENS // length // ALIGNMENT * ALIGNMENT


def _buckets(lengths: np.ndarray) -> tuple[str, float, int]:
    widths, pairs = np.unique(aligned(lengths.max(axis=0)), return_counts=True)
    before, ends = np.append(0, np.cumsum(pairs)), np.append(0, widths)
    # [first, end]: the bucket for the widths first to end - 1, its last batch completed by filler
    members = before[None, :] - before[:, None]
    rows = np.array([1, *map(_rows, widths)])
    slots = np.ceil(members / rows) * rows * ends
    # A bucket must have fewer rows than the one before it, so only the last width with each
    # number of rows may end one.
    may_end = np.append(rows[:-1] != rows[1:], True)
    spans = cheapest_spans(np.where((members > 0) & may_end, slots, np.inf), BUCKETS)
    flags = "--input_shapes " + " ".join(_shape(int(ends[end])) for _, end in spans)
    return flags, lengths[1].sum() / sum(slots[span] for span in spans), int(widths[-1])


def _packed(lengths: np.ndarray) -> tuple[str, float, int]:
    # A TPU's tiles are 128 wide, so rows are 64 long or a multiple of 128.
    longest = int(lengths.max())
    fitting = [length for length in (64, *range(128, LONGEST + 1, 128)) if length >= longest]
    fills = {}
    for length in fitting[:3]:
        fills[length] = trial_fill(lengths, (length, length))
        if fills[length].max() >= GOOD_FILL:
            break
    best = max(fills, key=lambda length: fills[length].max())
    return f"--pack --input_shapes {_shape(best)}", float(fills[best][1]), best
