"""Finds the pairs that are too long to batch, and says so."""

import logging
from typing import NamedTuple

import numpy as np

from seqtrain.config.batching import BatchOptions
from seqtrain.config.model import PositionLimits
from seqtrain.data.sentences import Pairs
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)

PAIRS_NAMED = 10


class Limit(NamedTuple):
    tokens: int
    flag: str


def length_limits(
    options: BatchOptions, positions: PositionLimits, training: bool
) -> tuple[Limit, Limit]:
    """The tightest limit on sources, and on targets."""
    both = []
    if options.input_shapes:
        both.append(Limit(options.buckets[-1][1], "--input-shapes"))
    if options.max_tokens and training:
        both.append(Limit(options.max_tokens, "--max-tokens"))
    return (
        min([Limit(positions.max_source_positions, "--max-source-positions"), *both]),
        min([Limit(positions.max_target_positions, "--max-target-positions"), *both]),
    )


def exceeds(lengths: np.ndarray, room: tuple[int, int]) -> np.ndarray:
    """[N] bool, True = a side of the pair is longer than its room. `lengths` is [2, N]."""
    return (lengths[0] > room[0]) | (lengths[1] > room[1])


def report_overlong(
    pairs: Pairs,
    lengths: np.ndarray,
    indices: np.ndarray,
    limits: tuple[Limit, Limit],
    *,
    may_skip: bool,
) -> None:
    """Warn that these pairs are left out, or refuse to go on without them."""
    share = f"{len(indices):,} of {len(pairs):,} pairs"
    lines = [
        f"  {pairs.locate(index)}: {_excess(lengths[:, index], limits)}"
        for index in indices[:PAIRS_NAMED].tolist()
    ]
    if len(indices) > PAIRS_NAMED:
        lines.append(f"  and {len(indices) - PAIRS_NAMED:,} more")
    details = "too long (the end marker counts as a token):\n" + "\n".join(lines)
    if len(indices) == len(pairs):
        raise InputError(f"every pair of {pairs.name} is {details}", "Raise the limit.")
    if not may_skip:
        raise InputError(
            f"{pairs.name} has {share} {details}",
            "Raise the limit, or leave them out with --skip-invalid-size-inputs-valid-test.",
        )
    logger.warning("%s: skipping %s as %s", pairs.name, share, details)


def _excess(lengths: np.ndarray, limits: tuple[Limit, Limit]) -> str:
    return "; ".join(
        f"the {side} has {length} tokens, and {limit.flag} allows {limit.tokens}"
        for side, length, limit in zip(("source", "target"), lengths, limits, strict=True)
        if length > limit.tokens
    )
