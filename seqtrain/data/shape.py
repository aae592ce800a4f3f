"""The size of a batch."""

from typing import NamedTuple, TypeVar

import numpy as np

ALIGNMENT = 8
"""Lengths that we choose are multiples of this, which accelerators' tiles are too."""

SizeT = TypeVar("SizeT", int, np.ndarray)


class Shape(NamedTuple):
    rows: int
    source_length: int
    target_length: int

    @property
    def slots(self) -> int:
        """On both sides together."""
        return self.rows * (self.source_length + self.target_length)

    def __str__(self) -> str:
        if self.source_length == self.target_length:
            return f"{self.rows}x{self.source_length}"
        return f"{self.rows}x({self.source_length},{self.target_length})"


def aligned(size: SizeT) -> SizeT:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
