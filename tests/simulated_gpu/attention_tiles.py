"""The scores that each attention kernel computes on its own tiles, and its workspace.

fairseq's Python imports this too, so it needs nothing but torch.
"""

from typing import NamedTuple

import numpy as np
import torch

FLASH_TILE, MEMORY_EFFICIENT_TILE = 128, 64


class Work(NamedTuple):
    """Scores are counted over all heads."""

    useful_scores: int
    scores: int
    flop: int
    kernels: int
    workspace: int = 0
    """The bytes that are written and read besides the operands and results."""


def of_our_kernel(name, given):
    """A tile of consecutive tokens visits all their sentences' tokens on the other side."""
    tile, heads = given["TILE"], given["WIDTH"] // given["HEAD"]
    first, stop = _bounds(given["query_segments"], given["key_starts"])
    if given["is_causal"]:
        stop = np.minimum(stop, np.arange(len(stop)) + 1)
    useful, by_queries = int((stop - first).sum()), _scores_of_tiles(first, stop, tile)
    if name == "attention_forward":
        return Work(useful * heads, by_queries * heads, 4 * by_queries * heads * given["BLOCK"], 1)
    first, stop = _bounds(given["key_segments"], given["query_starts"])
    if given["is_causal"]:
        first = np.maximum(first, np.arange(len(first)))
    by_keys = _scores_of_tiles(first, stop, tile)
    # It computes the weights twice, so it has seven products where torch's kernels have five.
    flop = (6 * by_queries + 8 * by_keys) * heads * given["BLOCK"]
    return Work(2 * useful * heads, (by_queries + by_keys) * heads, flop, 1)


def _bounds(segments, starts):
    segments, starts = segments.numpy()[0], starts.numpy()
    return starts[segments - 1] * (segments > 0), starts[segments] * (segments > 0)


def _scores_of_tiles(first, stop, tile):
    total = 0
    for start in range(0, len(first), tile):
        firsts, stops = first[start : start + tile], stop[start : start + tile]
        if (sees := firsts < stops).any():
            total += tile * _round_up(int(stops.max() - firsts[sees].min()), tile)
    return total


def of_torchs_kernel(name, given):
    """Each span has tiles of its own. `given` holds the operator's arguments by name."""
    query, key, is_flash = given["query"], given["key"], "flash" in name
    starts = [x.tolist() for x in given.values() if getattr(x, "dtype", None) == torch.int32]
    if starts:  # [..., N, H, Dh]
        heads, spans = query.shape[-2], [np.diff(side).tolist() for side in starts]
        longest = [given.get(f"max_{side}") or given[f"max_seqlen_{side}"] for side in "qk"]
    else:  # [B, H, L, Dh]
        heads, longest = query.shape[1], [query.shape[2], key.shape[2]]
        spans = [[length] * len(query) for length in longest]
    tile, width = FLASH_TILE if is_flash else MEMORY_EFFICIENT_TILE, heads * query.shape[-1]
    is_causal = given.get("is_causal") or given.get("custom_mask_type")
    useful = scores = rows = 0
    for queries, keys in zip(*spans, strict=True):
        high, wide = _round_up(queries, tile), _round_up(keys, tile)
        useful += queries * (queries + 1) // 2 if is_causal else queries * keys
        scores += high * (high + tile) // 2 if is_causal else high * wide
        # The queries' gradient is summed in fp32 rows. Flash attention clears them, adds to them
        # and reads them. The other kernel writes and reads them between two tiles of keys.
        rows += high * (4 if is_flash else 2 * (wide // tile - 1))
    if "backward" not in name:
        return Work(useful * heads, scores * heads, 4 * scores * width, 1)
    if not is_flash and longest[1] > 2 * tile:  # It splits the keys, and clears all rows first.
        rows += len(spans[0]) * _round_up(longest[0], tile)
    return Work(useful * heads, scores * heads, 10 * scores * width, 3, 4 * rows * width)


def _round_up(size, multiple):
    return size + -size % multiple
