"""The one kind of batch that every batching mode makes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from seqtrain.data.shape import Shape

__all__ = ["Batch", "Shape", "Side"]


class Side(NamedTuple):
    """The source or target side of a batch. Every tensor is [B, L] int32.

    A sentence occupies neighbouring slots of one row.
    """

    tokens: Tensor
    positions: Tensor
    """Counts from 0 within each sentence; 0 in padding."""
    segments: Tensor
    """Numbers the sentences of a row from 1, alike on both sides; 0 is padding."""
    sentences: Tensor
    """Each token's sentence number in the corpus, from which dropout draws; 0 in padding."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Side":
        return Side(*map(change, self))


class Batch(NamedTuple):
    source: Side
    target: Side
    """What the decoder reads: the end marker, then the sentence."""
    labels: Tensor
    """[B, T] int32. What it must predict: the sentence, then the end marker."""

    @property
    def shape(self) -> Shape:
        rows, source_length = self.source.tokens.shape
        return Shape(rows, source_length, self.labels.shape[1])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(self.source.map(change), self.target.map(change), change(self.labels))
