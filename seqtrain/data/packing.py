"""Packs pairs into rows that have a fixed number of slots on each side.

The pairs are dealt at random into lanes. A lane fills one row after another, choosing each pair
from a small pool that it refills from its share. All lanes move together, one pair a step, so
the Python loop is as long as a lane however large the corpus is.
"""

from typing import NamedTuple

import numpy as np

LANE = 2048
"""Most pairs in a lane. Each lane leaves one row part empty."""
POOL = 64
"""Pairs that a lane chooses from."""
IMPATIENCE = 0.001
"""Mean lengths of misfit forgiven per step of waiting, so that awkward pairs never clog a pool."""
LANES_AT_ONCE = 256
"""Keeps the pools in the processor's cache."""


class Packing(NamedTuple):
    order: np.ndarray
    """The pairs, row after row."""
    rows: np.ndarray
    """The row of each pair in `order`, counted from 0."""

    @property
    def row_count(self) -> int:
        return int(self.rows[-1]) + 1 if len(self.rows) else 0


def pack(lengths: np.ndarray, room: tuple[int, int], rng: np.random.Generator) -> Packing:
    """A random packing, its rows in random order. `lengths` is [2, N]: sources, then targets."""
    count = lengths.shape[1]
    if count == 0:
        return Packing(np.empty(0, np.int64), np.empty(0, np.int64))
    if (lengths.max(axis=1) > room).any():
        raise ValueError(f"a pair is longer than a row of {room}")
    mean = np.maximum(lengths.mean(axis=1, keepdims=True), 1e-6).astype(np.float32)  # [2, 1]
    shares = np.array_split(rng.permutation(count), -(-count // (LANE * LANES_AT_ONCE)))
    packed = [_pack_lanes(share, lengths, room, mean) for share in shares]
    order, opens_row = (np.concatenate(parts) for parts in zip(*packed, strict=True))
    return _shuffle_rows(order, opens_row, rng)


def _shuffle_rows(order: np.ndarray, opens_row: np.ndarray, rng: np.random.Generator) -> Packing:
    starts = np.flatnonzero(opens_row)
    drawn = rng.permutation(len(starts))
    sizes = np.diff(starts, append=len(order))[drawn]
    moves = starts[drawn] - (np.cumsum(sizes) - sizes)
    places = np.arange(len(order)) + np.repeat(moves, sizes)
    return Packing(order[places], np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))


def _pack_lanes(
    pairs: np.ndarray, lengths: np.ndarray, room: tuple[int, int], mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs in the order of their placing, and whether each opens a row."""
    lanes = -(-len(pairs) // LANE)
    steps = -(-len(pairs) // lanes)
    # Each queue ends in blanks: pairs numbered -1, which fit nowhere.
    queue = np.full((steps + POOL, lanes), -1)
    queue.flat[: len(pairs)] = pairs
    sizes = np.where(queue >= 0, lengths[:, queue], max(room) + 1).astype(np.float32)

    pool = queue[:POOL].T.copy()  # [lanes, POOL]
    pool_sizes = sizes[:, :POOL].transpose(0, 2, 1).copy()  # [2, lanes, POOL]
    youth = np.zeros(pool.shape, np.float32)
    gap = np.zeros((2, lanes), np.float32)  # free slots in each lane's open row
    empty_row, lane = np.array(room, np.float32)[:, None], np.arange(lanes)
    placed, opens_row = np.empty((steps, lanes), np.int64), np.empty((steps, lanes), bool)
    for step in range(steps):
        fits = (pool_sizes[0] <= gap[0, :, None]) & (pool_sizes[1] <= gap[1, :, None])
        full = opens_row[step] = ~fits.any(axis=1)
        gap[:, full], fits[full] = empty_row, pool[full] >= 0
        cost = _misfit(pool_sizes, gap, mean) + youth
        choice = np.where(fits, cost, np.float32("inf")).argmin(axis=1)
        placed[step] = pool[lane, choice]
        gap -= pool_sizes[:, lane, choice]
        pool[lane, choice], pool_sizes[:, lane, choice] = queue[POOL + step], sizes[:, POOL + step]
        youth[lane, choice] = step * IMPATIENCE * mean.max()
    real = placed.T >= 0
    return placed.T[real], opens_row.T[real]


def _misfit(pool_sizes: np.ndarray, gap: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """[lanes, POOL]. How far each pair is from leaving room for a whole number of mean pairs."""
    later = np.maximum(np.floor((gap / mean).min(axis=0) - 0.5), 0)  # pairs after this one
    off = pool_sizes - (gap - later * mean)[:, :, None]  # [2, lanes, POOL]
    # Size matters for a row's last pair and a little for the one before. Until then it is enough
    # to keep the two sides level.
    weight = np.where(later == 0, np.float32(1), np.float32(0.1) * (later == 1))
    return weight[:, None] * np.abs(off[0] + off[1]) + 0.1 * np.abs(off[0] - off[1])
