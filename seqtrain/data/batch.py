"""The Batch type that every batching mode produces, and how sentences are laid out in it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.dataset import starts_of
from seqtrain.data.shapes import Shape
from seqtrain.text.vocabulary import Vocabulary


class Side(NamedTuple):
    """The source or target side of a batch. Every tensor is [B, L] int32.

    A sentence occupies consecutive columns of one row.
    """

    tokens: Tensor
    positions: Tensor
    """Each token's position in its sentence, counted from 0. It is 0 in padding."""
    segments: Tensor
    """Each token's sentence within its row, counted from 1 on both sides. It is 0 in padding."""
    sentences: Tensor
    """Each token's sentence number in the corpus, which keys dropout. It is 0 in padding."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Side":
        return Side(*map(change, self))


class Batch(NamedTuple):
    source: Side
    target: Side
    """The decoder's input: the vocabulary's start tokens, then the sentence."""
    labels: Tensor
    """The tokens to predict, [B, T] int32: the input from its second token, then the end marker."""

    @property
    def shape(self) -> Shape:
        rows, source_length = self.source.tokens.shape
        return Shape(rows, source_length, self.labels.shape[1])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(self.source.map(change), self.target.map(change), change(self.labels))


class JoinedIds(NamedTuple):
    """The token ids of one side of several pairs."""

    ids: np.ndarray
    """The sentences, concatenated."""
    lengths: np.ndarray

    @classmethod
    def of(cls, sentences: Sequence[Sequence[int]]) -> "JoinedIds":
        ids = [np.asarray(sentence, np.int32) for sentence in sentences]
        lengths = np.array([len(sentence) for sentence in ids], np.int64)
        return cls(np.concatenate([np.empty(0, np.int32), *ids]), lengths)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=1))

    def with_prefixes(self, prefixes: np.ndarray) -> "JoinedIds":
        """Prepend to each sentence its row of `prefixes`."""
        if not (count := prefixes.shape[1]):
            return self
        offsets = np.repeat(starts_of(self.lengths), count)
        return JoinedIds(np.insert(self.ids, offsets, prefixes.ravel()), self.lengths + count)

    def with_suffix(self, suffix: np.ndarray) -> "JoinedIds":
        """Append to each sentence its id in `suffix`."""
        return JoinedIds(np.insert(self.ids, self.lengths.cumsum(), suffix), self.lengths + 1)


def collate(
    source: JoinedIds,
    target: JoinedIds | None,
    numbers: np.ndarray,
    rows: np.ndarray,
    shape: Shape,
    vocabulary: Vocabulary,
    *,
    left_pad_source: bool = True,
    left_pad_target: bool = False,
    decoder_start: np.ndarray | None = None,
) -> Batch:
    """Build a batch. Pair k is number `numbers[k]` of the corpus, and goes into row `rows[k]`.

    `rows` must ascend. If directions are mixed, `decoder_start[k]` replaces the vocabulary's.
    """
    size, pad = (shape.rows, shape.source_length), vocabulary.source.pad
    sources = _side(source, numbers, rows, size, pad, left_pad=left_pad_source)
    size, pad = (shape.rows, shape.target_length), vocabulary.target.pad
    if target is None:
        return Batch(sources, _blank_side(size, pad), _blank(size, pad))
    if decoder_start is None:
        decoder_start = np.tile(vocabulary.in_default_direction().decoder_start, (len(rows), 1))
    target = target.with_prefixes(decoder_start[:, 1:])
    if vocabulary.placement.after_target:
        target = target.with_suffix(decoder_start[:, 0])
    labels = _side(target, numbers, rows, size, pad, left_pad=left_pad_target)
    inputs = labels.tokens.numpy().copy()
    inputs[:, 1:] = labels.tokens.numpy()[:, :-1]
    is_padding = labels.segments.numpy() == 0
    inputs[(labels.positions.numpy() == 0) & ~is_padding] = decoder_start[:, 0]
    inputs[is_padding] = pad
    return Batch(sources, labels._replace(tokens=torch.from_numpy(inputs)), labels.tokens)


def filler(shape: Shape, vocabulary: Vocabulary) -> Batch:
    """Return a batch of only padding, which adds nothing to the loss or the gradients."""
    source = _blank_side((shape.rows, shape.source_length), vocabulary.source.pad)
    size, pad = (shape.rows, shape.target_length), vocabulary.target.pad
    return Batch(source, _blank_side(size, pad), _blank(size, pad))


def source_side(
    sentences: Sequence[Sequence[int]],
    pad: int,
    *,
    length: int | None = None,
    left_pad: bool = True,
) -> Side:
    """Put one sentence in each row, padded up to `length` if that is given."""
    joined, numbers = JoinedIds.of(sentences), np.arange(len(sentences))
    size = len(sentences), length or joined.longest
    return _side(joined, numbers, numbers, size, pad, left_pad=left_pad)


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Stack the rows of several batches, whose lengths must agree."""
    sources, targets, labels = zip(*batches, strict=True)
    source, target = (
        Side(*map(torch.cat, zip(*sides, strict=True))) for sides in (sources, targets)
    )
    return Batch(source, target, torch.cat(labels))


def split_rows(batch: Batch) -> tuple[Batch, Batch]:
    """Return the two halves of a batch. The first gets the odd row."""
    half = (batch.shape.rows + 1) // 2
    return batch.map(lambda tensor: tensor[:half]), batch.map(lambda tensor: tensor[half:])


def _side(
    joined: JoinedIds,
    numbers: np.ndarray,
    rows: np.ndarray,
    size: tuple[int, int],
    pad: int,
    *,
    left_pad: bool,
) -> Side:
    height, width = size
    used = np.bincount(rows, joined.lengths, minlength=height)  # [B]
    if len(used) > height or used.max(initial=0) > width:
        raise ValueError(f"{len(used)} rows of up to {used.max():.0f} do not fit {height}x{width}")
    columns = np.arange(width)
    # [B, L] bool, True for a real token. In row-major order, these cells take the ids as they are.
    real = (columns[::-1] if left_pad else columns) < used[:, None]

    def spread(values: np.ndarray, padding: int = 0) -> torch.Tensor:
        array = np.full(size, padding, np.int32)
        array[real] = values
        return torch.from_numpy(array)

    starts = starts_of(joined.lengths)
    segments = np.arange(1, len(rows) + 1) - np.searchsorted(rows, rows)
    return Side(
        tokens=spread(joined.ids, pad),
        positions=spread(np.arange(len(joined.ids)) - np.repeat(starts, joined.lengths)),
        segments=spread(np.repeat(segments, joined.lengths)),
        sentences=spread(np.repeat(numbers, joined.lengths)),
    )


def _blank(size: tuple[int, int], value: int) -> torch.Tensor:
    return torch.full(size, value, dtype=torch.int32)


def _blank_side(size: tuple[int, int], pad: int) -> Side:
    return Side(_blank(size, pad), _blank(size, 0), _blank(size, 0), _blank(size, 0))
