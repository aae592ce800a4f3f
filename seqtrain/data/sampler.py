"""From a dataset to each epoch's batches."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seqtrain.config.data import BatchOptions
from seqtrain.config.model import PositionLimits
from seqtrain.data.batch import Batch, JoinedIds, Shape, collate
from seqtrain.data.dataset import Dataset, Sentences
from seqtrain.data.grouping import Buckets, Dynamic, Grouping, Layout, Packed, fairseq_permutation
from seqtrain.data.shapes import packed_shape
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Text:
    """The pairs' ids, some of them taken from a second version of the same pairs."""

    pairs: Dataset
    fallback: Dataset
    falls_back: np.ndarray
    """[N] bool, True = read from `fallback`."""

    def read(self, indices: np.ndarray) -> tuple[JoinedIds, JoinedIds | None]:
        source = self._side(self.pairs.source, self.fallback.source, indices)
        if self.pairs.target is None or self.fallback.target is None:
            return source, None
        return source, self._side(self.pairs.target, self.fallback.target, indices)

    def _side(self, usual: Sentences, other: Sentences, indices: np.ndarray) -> JoinedIds:
        swapped = self.falls_back[indices]
        if not swapped.any():
            return JoinedIds(usual.gather(indices), usual.lengths[indices].astype(np.int64))
        lengths = np.where(swapped, other.lengths[indices], usual.lengths[indices]).astype(np.int64)
        from_other = np.repeat(swapped, lengths)
        ids = np.empty(len(from_other), np.int32)
        ids[from_other] = other.gather(indices[swapped])
        ids[~from_other] = usual.gather(indices[~swapped])
        return JoinedIds(ids, lengths)


@dataclass(frozen=True)
class EpochBatches:
    """One epoch's batches, in order. A batch is built when it is asked for."""

    _text: _Text
    _layout: Layout
    _options: BatchOptions

    def __len__(self) -> int:
        return len(self._layout.spans)

    def shape(self, index: int) -> Shape:
        return Shape(*self._layout.shapes[index].tolist())

    def pair_indices(self, index: int) -> np.ndarray:
        """The batch's pairs, row by row."""
        return self._layout.order[slice(*self._layout.spans[index])]

    def batch(self, index: int, shape: Shape | None = None) -> Batch:
        """On the CPU, padded up to `shape` if that is given."""
        pairs, rows = self.pair_indices(index), self._layout.rows
        return collate(
            *self._text.read(pairs),
            pairs,
            np.arange(len(pairs)) if rows is None else rows[slice(*self._layout.spans[index])],
            shape or self.shape(index),
            left_pad_source=self._options.left_pad_source,
            left_pad_target=self._options.left_pad_target,
        )


class BatchSampler:
    """Plans epochs in which every pair that is not too long comes exactly once.

    `static_shapes` pads dynamic batches to a few shapes. `like` is an earlier Batcher under the
    same options, whose shapes such padding keeps where they fit. `fallback` holds the same pairs
    without subword sampling; a pair that only sampling made too long is taken from there.
    """

    def __init__(
        self,
        pairs: Dataset,
        options: BatchOptions,
        limits: PositionLimits,
        *,
        seed: int,
        training: bool,
        static_shapes: bool,
        like: "BatchSampler | None" = None,
        fallback: Dataset | None = None,
    ) -> None:
        if not options.sizes_batches:
            raise InputError(
                "nothing says how large a batch is.",
                "Give --max-tokens (4096, say), --batch-size or --input-shapes.",
            )
        if training and not len(pairs):
            raise InputError(f"{pairs.name} has no pairs to train on.")
        self._pairs, self._options, self._seed, self._training = pairs, options, seed, training
        self._latest: tuple[int | None, Layout] | None = None
        bounds = length_limits(options, limits, training)
        room = bounds[0].tokens, bounds[1].tokens

        lengths = _lengths(pairs)
        plain = lengths if fallback is None else _lengths(fallback)
        row = None
        if options.pack:
            # The shape decides which pairs share a batch, so it must not depend on `like`, which
            # a resumed run lacks. The unsampled lengths give the same shape in every epoch.
            row = self._packed_shape(plain[:, ~exceeds(plain, room)])
            room = min(room[0], row.source_length), min(room[1], row.target_length)
        falls_back = exceeds(lengths, room)
        self._text = _Text(pairs, pairs if fallback is None else fallback, falls_back)
        self._lengths = np.where(falls_back, plain, lengths)
        self._kept = ~exceeds(self._lengths, room)

        self.too_long: np.ndarray = np.flatnonzero(~self._kept)
        if len(self.too_long) and not (like and like._skips_the_same(self)):
            may_skip = training or options.skip_invalid_size_inputs_valid_test
            report_overlong(pairs, self._lengths, self.too_long, bounds, may_skip=may_skip)
        if unsampled := int(falls_back.sum()) - len(self.too_long):
            logger.info("%s: %d pairs stay unsampled, so as to fit", pairs.name, unsampled)

        self._grouping = self._group(row, static_shapes, like.shapes if like else [])
        self.shapes: list[Shape] = self._grouping.shapes
        """Every shape that a batch can have; for unpadded dynamic batches, the costliest."""
        self._lists_all_shapes = static_shapes or not isinstance(self._grouping, Dynamic)

    def plan(self, epoch: int) -> EpochBatches:
        """A pure function of data, seed and epoch. Evaluation has one order for all epochs."""
        return EpochBatches(self._text, self._layout(epoch), self._options)

    def describe(self) -> str:
        """One line for the log: of the epoch planned last, else of the first."""
        layout = self._latest[1] if self._latest else self._layout(1)
        side = 0 if self._pairs.target is None else 1
        slots = int((layout.shapes[:, 0] * layout.shapes[:, 1 + side]).sum())
        fill = self._lengths[side, self._kept].sum() / max(slots, 1)
        shapes = " ".join(["of" if self._lists_all_shapes else "up to", *map(str, self.shapes)])
        return (
            f"{self._pairs.name}: {len(layout.order):,} pairs in {len(layout.spans):,} "
            f"{self._grouping.name} batches {shapes}, "
            f"{fill:.1%} of {('source', 'target')[side]} slots filled"
        )

    def _layout(self, epoch: int) -> Layout:
        key = epoch if self._training else None
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._grouping.layout(key)
        return self._latest[1]

    def _skips_the_same(self, other: "BatchSampler") -> bool:
        same_text = self._text.fallback is other._text.fallback
        return same_text and np.array_equal(self._kept, other._kept)

    def _packed_shape(self, lengths: np.ndarray) -> Shape:
        if self._options.max_tokens is None:
            return self._given_shapes()[0]
        shape = packed_shape(lengths, self._options.max_tokens)
        return shape._replace(target_length=1) if self._pairs.target is None else shape

    def _given_shapes(self) -> list[Shape]:
        return [
            Shape(rows, length, 1 if self._pairs.target is None else length)
            for rows, length in self._options.buckets
        ]

    def _group(self, row: Shape | None, static_shapes: bool, known: list[Shape]) -> Grouping:
        options, lengths, seed = self._options, self._lengths, self._seed
        if row is not None:
            return Packed(lengths, np.flatnonzero(self._kept), row, seed)
        if options.input_shapes:
            return Buckets(lengths, np.flatnonzero(self._kept), self._given_shapes(), seed)
        # fairseq breaks ties in length at random, except in the subset that is called test.
        count = len(self._pairs)
        order = np.arange(count) if self._pairs.name == "test" else fairseq_permutation(count, seed)
        dynamic = Dynamic(lengths, order[self._kept[order]], options, seed)
        if static_shapes:
            dynamic.pad_to_few_shapes(known, lengths_vary=self._text.fallback is not self._pairs)
        return dynamic


def _lengths(pairs: Dataset) -> np.ndarray:
    """[2, N]: sources, then targets, which count as empty where there are none."""
    lengths = np.zeros((2, len(pairs)), np.int32)
    lengths[0] = pairs.source.lengths
    if pairs.target is not None:
        lengths[1] = pairs.target.lengths
    return lengths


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
    pairs: Dataset,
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
