"""Packs pairs into rows of a fixed length on each side, and chooses that length.

The pairs are split at random into shards. Each shard fills one row after another, and picks each
pair from a small pool of its next pairs. All shards advance together by one pair per step, so the
Python loop is only as long as a shard, however large the corpus is.
"""

import math
from typing import NamedTuple

import numpy as np

from seqtrain.data.shapes import ALIGNMENT, Shape, aligned

_SHARD_SIZE = 2048
"""The maximum number of pairs in a shard. Each shard leaves one row partly empty."""
_POOL = 64
"""The number of pairs that a shard picks from."""
_AGE_BONUS = 0.001
"""A pair's cost falls by this many mean lengths per step of waiting, so that all get placed."""
_SHARDS_AT_ONCE = 256
"""This many shards' pools fit in the processor's cache."""
GOOD_FILL = 0.96
"""Packed rows are long enough when this share of their tokens is real."""
_RARE_SHARE = 0.01
"""At most this share of all tokens may be in pairs that are too long for the usual rows."""
_UNEVEN = 0.8
"""A side whose mean length is below this share of the other's gets shorter rows."""


class Packing(NamedTuple):
    order: np.ndarray
    """The pairs' indices, row after row."""
    rows: np.ndarray
    """The row of each pair in `order`, counted from 0."""

    @property
    def row_count(self) -> int:
        return int(self.rows[-1]) + 1 if len(self.rows) else 0


def pack(lengths: np.ndarray, room: tuple[int, int], rng: np.random.Generator) -> Packing:
    """Pack at random, and shuffle the rows. `lengths` is [2, N]: sources, then targets."""
    count = lengths.shape[1]
    if count == 0:
        return Packing(np.empty(0, np.int64), np.empty(0, np.int64))
    if (lengths.max(axis=1) > room).any():
        raise ValueError(f"a pair is longer than a row of {room}")
    mean = np.maximum(lengths.mean(axis=1, keepdims=True), 1e-6).astype(np.float32)  # [2, 1]
    chunks = np.array_split(rng.permutation(count), -(-count // (_SHARD_SIZE * _SHARDS_AT_ONCE)))
    packed = [_pack_shards(chunk, lengths, room, mean) for chunk in chunks]
    order, opens_row = (np.concatenate(parts) for parts in zip(*packed, strict=True))
    return _shuffle_rows(order, opens_row, rng)


def packed_shapes(lengths: np.ndarray, max_tokens: int) -> list[Shape]:
    """Return one shape, and a second if rare pairs would make its rows over twice as long."""
    whole = packed_shape(lengths, max_tokens)
    widths = np.sort(lengths.max(axis=0))
    if not len(widths):
        return [whole]
    tokens = np.cumsum(widths, dtype=np.int64)
    common = widths[np.searchsorted(tokens, (1 - _RARE_SHARE) * tokens[-1])]
    if widths[-1] <= 2 * common:
        return [whole]
    usual = packed_shape(lengths[:, lengths.max(axis=0) <= common], max_tokens)
    if widths[-1] <= 2 * max(usual[1:]):
        return [whole]
    rare = lengths[:, (lengths > np.array(usual[1:])[:, None]).any(axis=0)]
    return [usual, whole._replace(rows=min(whole.rows, rare.shape[1]))]


def packed_shape(lengths: np.ndarray, max_tokens: int) -> Shape:
    """Return the shortest rows that fit every pair and pack well, as attention's cost grows.

    `lengths` is [2, N]: sources, then targets.
    """
    if not lengths.size:
        return Shape(1, 1, 1)
    longest, mean = lengths.max(axis=1), lengths.mean(axis=1)
    fills = {}
    for length in _row_lengths(int(longest.max()), float(mean.max()), max_tokens):
        shape = Shape(max(max_tokens // length, 1), *_room(length, longest, mean))
        fills[shape] = trial_fill(lengths, shape[1:]).max()
        if fills[shape] >= GOOD_FILL:
            break
    return max(fills, key=fills.__getitem__)


def trial_fill(lengths: np.ndarray, room: tuple[int, int]) -> np.ndarray:
    """Pack a sample of the pairs, and return the share of real tokens on each side, [2]."""
    rng = np.random.default_rng(0)
    sample = lengths[
        :, rng.choice(lengths.shape[1], min(_SHARD_SIZE, lengths.shape[1]), replace=False)
    ]
    return sample.sum(axis=1) / (pack(sample, room, rng).row_count * np.array(room))


def _row_lengths(longest: int, mean: float, max_tokens: int) -> list[int]:
    """List row lengths to try, short ones first, each preceded by a nearby divisor of the limit."""
    if aligned(longest) > max_tokens:
        return [max(longest, max_tokens)]
    found: list[int] = []
    length = aligned(longest)
    # Rows for more than eight pairs gain almost nothing.
    while length <= max_tokens and (not found or length <= 8 * mean):
        near = range(length, length * 4 // 3 + 1, ALIGNMENT)
        found += [other for other in near if max_tokens % other == 0][:1]
        # Take the longest length with the same number of rows, or tokens would go unused.
        found.append(max_tokens // (max_tokens // length) // ALIGNMENT * ALIGNMENT)
        length = aligned(found[-1] * 9 // 8)
    return list(dict.fromkeys(found))


def _room(length: int, longest: np.ndarray, mean: np.ndarray) -> tuple[int, int]:
    def side(index: int) -> int:
        share = mean[index] / mean.max()
        if share >= _UNEVEN:
            return length
        # Leave some slack, so that the shorter side seldom ends a row.
        needed = max(int(longest[index]), math.ceil(1.1 * share * length), 1)
        return min(length, aligned(needed))

    return side(0), side(1)


def _shuffle_rows(order: np.ndarray, opens_row: np.ndarray, rng: np.random.Generator) -> Packing:
    starts = np.flatnonzero(opens_row)
    drawn = rng.permutation(len(starts))
    sizes = np.diff(starts, append=len(order))[drawn]
    moves = starts[drawn] - (np.cumsum(sizes) - sizes)
    positions = np.arange(len(order)) + np.repeat(moves, sizes)
    return Packing(order[positions], np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))


def _pack_shards(
    indices: np.ndarray, lengths: np.ndarray, room: tuple[int, int], mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs in the order that they are placed, and whether each starts a row."""
    shards = -(-len(indices) // _SHARD_SIZE)
    steps = -(-len(indices) // shards)
    # Each queue ends in dummy pairs numbered -1, which fit nowhere.
    queue = np.full((steps + _POOL, shards), -1)
    queue.flat[: len(indices)] = indices
    sizes = np.where(queue >= 0, lengths[:, queue], max(room) + 1).astype(np.float32)

    pool = queue[:_POOL].T.copy()  # [shards, pool]
    pool_sizes = sizes[:, :_POOL].transpose(0, 2, 1).copy()  # [2, shards, pool]
    arrival = np.zeros(pool.shape, np.float32)
    gap = np.zeros((2, shards), np.float32)  # the free space in each shard's open row
    empty_row, shard = np.array(room, np.float32)[:, None], np.arange(shards)
    placed, opens_row = np.empty((steps, shards), np.int64), np.empty((steps, shards), bool)
    for step in range(steps):
        fits = (pool_sizes[0] <= gap[0, :, None]) & (pool_sizes[1] <= gap[1, :, None])
        full = opens_row[step] = ~fits.any(axis=1)
        gap[:, full], fits[full] = empty_row, pool[full] >= 0
        cost = _misfit(pool_sizes, gap, mean) + arrival
        choice = np.where(fits, cost, np.float32("inf")).argmin(axis=1)
        placed[step] = pool[shard, choice]
        gap -= pool_sizes[:, shard, choice]
        pool[shard, choice], pool_sizes[:, shard, choice] = (
            queue[_POOL + step],
            sizes[:, _POOL + step],
        )
        arrival[shard, choice] = step * _AGE_BONUS * mean.max()
    real = placed.T >= 0
    return placed.T[real], opens_row.T[real]


def _misfit(pool_sizes: np.ndarray, gap: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return each pair's distance from leaving room for whole average pairs, [shards, pool]."""
    later = np.maximum(np.floor((gap / mean).min(axis=0) - 0.5), 0)  # pairs after this one
    off = pool_sizes - (gap - later * mean)[:, :, None]  # [2, shards, pool]
    # Size matters for a row's last pair, and a little for the one before. Until then it is enough
    # to keep the two sides balanced.
    weight = np.where(later == 0, np.float32(1), np.float32(0.1) * (later == 1))
    return weight[:, None] * np.abs(off[0] + off[1]) + 0.1 * np.abs(off[0] - off[1])
