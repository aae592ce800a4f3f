"""Which file and line each pair came from, kept so that training can name them."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqtrain.data import layout


@dataclass(frozen=True)
class Origins:
    files: Sequence[str]
    runs: Sequence[Sequence[int]]
    """(first pair, file, first line) of each stretch of consecutive lines."""
    count: int

    @classmethod
    def of(cls, files: Sequence[str], file_numbers: np.ndarray, lines: np.ndarray) -> "Origins":
        breaks = (np.diff(file_numbers, prepend=-1) != 0) | (np.diff(lines, prepend=0) != 1)
        firsts = np.flatnonzero(breaks)
        runs = np.stack([firsts, file_numbers[firsts], lines[firsts]], axis=1)
        return cls(files, runs.tolist(), len(lines))

    @classmethod
    def load(cls, path: Path) -> "Origins":
        return cls(**layout.read_json(path, "origins", dict))

    def save(self, path: Path) -> None:
        layout.write_json(path, {"origins": vars(self)})

    def locate(self, index: int) -> str:
        first, file, line = self.runs[bisect.bisect(self.runs, index, key=lambda run: run[0]) - 1]
        return f"{self.files[file]}, line {line + index - first}"
