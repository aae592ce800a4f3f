"""Counts what comes out of a file, through every layer of packing, against its stored size."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from seqtrain.io.cache import local_file
from seqtrain.io.text import check_expansion, name_of

Layer = Literal["declared", "bytes", "text"]
"""The sizes that a format declares, the bytes that are unpacked, or the text that is parsed."""

_CHECK_EVERY = 1 << 16


@dataclass
class Expansion:
    """All members and sheets of one file share this, so that they share one limit."""

    path: str
    piped_bytes: int = 0
    """How much has arrived, if the file is a pipe."""
    _parts: Counter[tuple[Layer, str]] = field(default_factory=Counter)
    _totals: Counter[Layer] = field(default_factory=Counter)

    @property
    def stored_bytes(self) -> int:
        return self.piped_bytes or self._file_bytes

    @cached_property
    def _file_bytes(self) -> int:
        return local_file(self.path).stat().st_size

    def check(self, layer: Layer, part: str, size: int) -> None:
        """Record that `part` has given `size` so far. A part that is read again counts once."""
        if (growth := size - self._parts[layer, part]) > 0:
            self._parts[layer, part] = size
            self._totals[layer] += growth
        check_expansion(name_of(self.path), self.stored_bytes, self._totals[layer])

    def counter(self, layer: Layer, part: str) -> Callable[[int], None]:
        """Return a function that takes the size of each piece, for one reading of `part`."""
        size = checked = 0

        def count(more: int) -> None:
            nonlocal size, checked
            size += more
            if size - checked > min(checked, _CHECK_EVERY):  # Many small parts add up too.
                checked = size
                self.check(layer, part, size)

        return count
