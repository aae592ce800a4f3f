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
LANES_AT_ONCE = 512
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
    mean = lengths.mean(axis=1)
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
    queue = np.full((steps + POOL) * lanes, -1)
    queue[: len(pairs)] = pairs
    sizes = np.full((2, len(queue)), max(room) + 1, np.float32)
    sizes[:, : len(pairs)] = lengths[:, pairs]
    queue, sizes = queue.reshape(-1, lanes), sizes.reshape(2, -1, lanes)
    pool, pool_sizes = queue[:POOL].T.copy(), sizes[:, :POOL].transpose(0, 2, 1).copy()
    empty_row = np.array(room, np.float32)[:, None]
    gap = np.zeros((2, lanes), np.float32)
    lane = np.arange(lanes)
    placed, opens_row = np.empty((steps, lanes), np.int64), np.empty((steps, lanes), bool)
    for step in range(steps):
        fits = (pool_sizes <= gap[:, :, None]).all(axis=0)
        full = opens_row[step] = ~fits.any(axis=1)
        gap[:, full] = empty_row
        fits[full] = pool[full] >= 0
        choice = (pool_sizes.sum(axis=0) * fits).argmax(axis=1)
        placed[step] = pool[lane, choice]
        gap -= pool_sizes[:, lane, choice]
        pool[lane, choice], pool_sizes[:, lane, choice] = queue[POOL + step], sizes[:, POOL + step]
    real = placed.T >= 0
    return placed.T[real], opens_row.T[real]
