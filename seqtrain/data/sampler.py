"""The batch sampler, which makes each epoch's batches and assigns them to workers."""

import logging
from collections import defaultdict
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seqtrain.config.data import BatchOptions
from seqtrain.config.model import PositionLimits
from seqtrain.data.batch import Batch, JoinedIds, Shape, collate, filler
from seqtrain.data.dataset import Dataset, Sentences
from seqtrain.data.grouping import Buckets, Dynamic, Grouping, Layout, Packed, fairseq_permutation
from seqtrain.data.packing import packed_shape, packed_shapes
from seqtrain.data.prefetch import ordered_map
from seqtrain.errors import InputError
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_PAIRS_NAMED = 10
"""The number of over-long pairs that a message lists."""


class _Limit(NamedTuple):
    tokens: int
    flag: str


@dataclass(frozen=True)
class _PairReader:
    """Reads a dataset's ids, taking some pairs from its original."""

    dataset: Dataset
    original: Dataset
    falls_back: np.ndarray
    """[N] bool, True for the pairs that are read from `original`."""

    def read(self, indices: np.ndarray) -> tuple[JoinedIds, JoinedIds | None]:
        source = self._side(self.dataset.source, self.original.source, indices)
        if self.dataset.target is None or self.original.target is None:
            return source, None
        return source, self._side(self.dataset.target, self.original.target, indices)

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
    """One epoch's batches, in order. Each batch is built on demand."""

    _reader: _PairReader
    _layout: Layout
    _options: BatchOptions
    _vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self._layout.spans)

    def shape(self, index: int) -> Shape:
        return Shape(*self._layout.shapes[index].tolist())

    def pair_indices(self, index: int) -> np.ndarray:
        """Return the indices of the batch's pairs, row by row."""
        return self._layout.order[slice(*self._layout.spans[index])]

    def batch(self, index: int, shape: Shape | None = None) -> Batch:
        """Build a batch on the CPU, padded up to `shape` if that is given."""
        indices, rows = self.pair_indices(index), self._layout.rows
        source, target = self._reader.read(indices)
        starts = self._reader.dataset.decoder_start
        return collate(
            source,
            target,
            indices,
            np.arange(len(indices)) if rows is None else rows[slice(*self._layout.spans[index])],
            shape or self.shape(index),
            self._vocabulary,
            left_pad_source=self._options.left_pad_source,
            left_pad_target=self._options.left_pad_target,
            decoder_start=None if starts is None else starts[indices],
        )

    def filler(self, index: int) -> Batch:
        """Return a batch of only padding, in the shape of batch `index`."""
        return filler(self.shape(index), self._vocabulary)


class BatchSampler:
    """Batches a dataset so that each epoch has every pair once, unless the pair is too long.

    `static_shapes` pads dynamic batches to a few shapes. `like` is an earlier sampler with the same
    options, whose shapes are reused where they fit. A pair that is too long only as this epoch
    has varied it is taken from `dataset.original`.
    """

    def __init__(
        self,
        dataset: Dataset,
        vocabulary: Vocabulary,
        options: BatchOptions,
        limits: PositionLimits,
        *,
        seed: int,
        training: bool,
        static_shapes: bool,
        like: "BatchSampler | None" = None,
    ) -> None:
        if not options.has_size_limit:
            raise InputError(
                "no flag says how large a batch is.",
                "Give --max-tokens (4096, say), --batch-size or --input-shapes.",
            )
        if training and not len(dataset):
            raise InputError(f"{dataset.name} has no pairs to train on.")
        self._dataset, self._options, self._seed, self._training = dataset, options, seed, training
        self._vocabulary = vocabulary
        self._latest: tuple[int | None, Layout] | None = None
        bounds = _length_limits(options, limits, training=training)
        room = bounds[0].tokens, bounds[1].tokens

        original = dataset if dataset.original is None else dataset.original
        lengths = _lengths(dataset, vocabulary)
        plain = lengths if original is dataset else _lengths(original, vocabulary)
        packed = []
        if options.pack:
            # The shape decides which pairs share a batch, so it must not depend on `like`, which a
            # resumed run lacks. The original lengths of all pairs give the same shape in every
            # epoch.
            whole = dataset.drawn_from
            if like and like._dataset.corpus is dataset.corpus:
                packed = like._packed
            else:
                usual = plain if whole is None else _lengths(whole, vocabulary)
                packed = self._packed_shapes(usual[:, ~_exceeds(usual, room)])
            room = min(room[0], packed[-1].source_length), min(room[1], packed[-1].target_length)
        self._packed: list[Shape] = packed
        falls_back = _exceeds(lengths, room)
        self._reader = _PairReader(dataset, original, falls_back)
        self._lengths = np.where(falls_back, plain, lengths)
        self._kept = ~_exceeds(self._lengths, room)

        self.too_long: np.ndarray = np.flatnonzero(~self._kept)
        if len(self.too_long) and not (like and like._skips_the_same(self)):
            may_skip = training or options.skip_invalid_size_inputs_valid_test
            _report_overlong(dataset, self._lengths, self.too_long, bounds, may_skip=may_skip)

        self._grouping = self._group(packed, static_shapes, like.shapes if like else [])
        self.shapes: list[Shape] = self._grouping.shapes
        """Every shape that a batch can have, or for unpadded dynamic batches the costliest ones."""
        self._lists_all_shapes = static_shapes or not isinstance(self._grouping, Dynamic)

    def batches(self, epoch: int) -> EpochBatches:
        """Return the batches, a pure function of data, seed and epoch. Evaluation ignores epoch."""
        return EpochBatches(self._reader, self._layout(epoch), self._options, self._vocabulary)

    def describe(self) -> str:
        """Return a log line about the most recently requested epoch, or else the first."""
        layout = self._latest[1] if self._latest else self._layout(1)
        side = 0 if self._dataset.target is None else 1
        padded_tokens = int((layout.shapes[:, 0] * layout.shapes[:, 1 + side]).sum())
        fill = self._lengths[side, self._kept].sum() / max(padded_tokens, 1)
        shapes = " ".join(["of" if self._lists_all_shapes else "up to", *map(str, self.shapes)])
        return (
            f"{self._dataset.name}: {len(layout.order):,} pairs in {len(layout.spans):,} "
            f"{self._grouping.name} batches {shapes}, {fill:.1%} of the padded "
            f"{('source', 'target')[side]} tokens are real"
        )

    def _layout(self, epoch: int) -> Layout:
        key = epoch if self._training else None
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._grouping.layout(key)
        return self._latest[1]

    def _skips_the_same(self, other: "BatchSampler") -> bool:
        same_text = self._reader.original is other._reader.original
        return same_text and np.array_equal(self._kept, other._kept)

    def _packed_shapes(self, lengths: np.ndarray) -> list[Shape]:
        max_tokens = self._options.max_tokens
        if max_tokens is None:
            return self._given_shapes()[:1]
        if self._options.one_packed_shape:
            shapes = [packed_shape(lengths, max_tokens)]
        else:
            shapes = packed_shapes(lengths, max_tokens)
        if self._dataset.target is None:
            return [shape._replace(target_length=1) for shape in shapes]
        return shapes

    def _given_shapes(self) -> list[Shape]:
        return [
            Shape(rows, length, 1 if self._dataset.target is None else length)
            for rows, length in self._options.buckets
        ]

    def _group(self, packed: list[Shape], static_shapes: bool, known: list[Shape]) -> Grouping:
        options, lengths, seed = self._options, self._lengths, self._seed
        if packed:
            return Packed(lengths, np.flatnonzero(self._kept), packed, seed)
        if options.input_shapes:
            return Buckets(lengths, np.flatnonzero(self._kept), self._given_shapes(), seed)
        # fairseq breaks ties in length at random, except in the subset that is called test.
        count = len(self._dataset)
        order = (
            np.arange(count) if self._dataset.name == "test" else fairseq_permutation(count, seed)
        )
        dynamic = Dynamic(lengths, order[self._kept[order]], options, seed)
        if static_shapes:
            varies = self._dataset.original is not None or self._dataset.drawn_from is not None
            dynamic.pad_to_few_shapes(known, lengths_vary=varies)
        return dynamic


class Step(NamedTuple):
    batches: list[list[Batch]]
    """For each round, one batch per rank. Every worker has the same number of rounds."""
    end: int
    """The position in the epoch after this step."""


def load_steps(
    epoch: EpochBatches, *, start: int, world_size: int, ranks: range, update_freq: int, ahead: int
) -> Generator[Step, None, None]:
    """Yield steps of `world_size * update_freq` batches, assigned to ranks round-robin.

    A thread builds them `ahead` steps early. Several `ranks` run as one program, so each of their
    rounds must have one shape. A step that mixes shapes may then have more than `update_freq`
    rounds.
    """
    stride = world_size * update_freq

    def prepare(first: int) -> Step:
        taken = range(first, min(first + stride, len(epoch)))
        groups = _by_shape(epoch, taken) if len(ranks) > 1 else [taken]
        rounds = [g[i : i + world_size] for g in groups for i in range(0, len(g), world_size)]
        return Step([_batches_for(ranks, epoch, indices) for indices in rounds], taken.stop)

    with ThreadPoolExecutor(1, thread_name_prefix="batches") as thread:
        yield from ordered_map(thread, prepare, range(start, len(epoch), stride), ahead=ahead)


def _by_shape(epoch: EpochBatches, indices: range) -> Sequence[Sequence[int]]:
    groups: dict[Shape, list[int]] = defaultdict(list)
    for index in indices:
        groups[epoch.shape(index)].append(index)
    return list(groups.values())


def _batches_for(ranks: range, epoch: EpochBatches, indices: Sequence[int]) -> list[Batch]:
    return [
        epoch.batch(indices[rank]) if rank < len(indices) else epoch.filler(indices[0])
        for rank in ranks
    ]


def _lengths(dataset: Dataset, vocabulary: Vocabulary) -> np.ndarray:
    """Return the source and target lengths, [2, N]. Missing targets have length 0."""
    lengths = np.zeros((2, len(dataset)), np.int32)
    lengths[0] = dataset.source.lengths
    if dataset.target is not None:
        lengths[1] = dataset.target.lengths + vocabulary.added_to_target
    return lengths


def _length_limits(
    options: BatchOptions, positions: PositionLimits, *, training: bool
) -> tuple[_Limit, _Limit]:
    """Return the tightest limit on the sources, and that on the targets."""
    both = []
    if options.input_shapes:
        both.append(_Limit(options.buckets[-1][1], "--input-shapes"))
    if options.max_tokens and training:
        both.append(_Limit(options.max_tokens, "--max-tokens"))
    return (
        min([_Limit(positions.max_source_positions, "--max-source-positions"), *both]),
        min([_Limit(positions.max_target_positions, "--max-target-positions"), *both]),
    )


def _exceeds(lengths: np.ndarray, room: tuple[int, int]) -> np.ndarray:
    """Mark the pairs ([N] bool) that have a side longer than its `room`. `lengths` is [2, N]."""
    return (lengths[0] > room[0]) | (lengths[1] > room[1])


def _report_overlong(
    dataset: Dataset,
    lengths: np.ndarray,
    indices: np.ndarray,
    limits: tuple[_Limit, _Limit],
    *,
    may_skip: bool,
) -> None:
    """Warn that these pairs are skipped, or raise an error if they may not be."""
    share = f"{len(indices):,} of {len(dataset):,} pairs"
    lines = [
        f"  {dataset.locate(index)}: {_excess(lengths[:, index], limits)}"
        for index in indices[:_PAIRS_NAMED].tolist()
    ]
    if len(indices) > _PAIRS_NAMED:
        lines.append(f"  and {len(indices) - _PAIRS_NAMED:,} more")
    details = "too long (the end marker counts as a token):\n" + "\n".join(lines)
    if len(indices) == len(dataset):
        raise InputError(f"every pair of {dataset.name} is {details}", "Raise the limit.")
    if not may_skip:
        raise InputError(
            f"{dataset.name} has {share} {details}",
            "Raise the limit, or leave them out with --skip-invalid-size-inputs-valid-test.",
        )
    logger.warning("%s: skipping %s as %s", dataset.name, share, details)


def _excess(lengths: np.ndarray, limits: tuple[_Limit, _Limit]) -> str:
    return "; ".join(
        f"the {side} has {length} tokens, and {limit.flag} allows {limit.tokens}"
        for side, length, limit in zip(("source", "target"), lengths, limits, strict=True)
        if length > limit.tokens
    )
