"""A corpus that is read once. Its text is in a scratch file, and its statistics in memory."""

import dataclasses
import itertools
import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqtrain.corpus.inputs import CorpusInput
from seqtrain.corpus.rows import EXAMPLES, Occurrences, ReadContext
from seqtrain.data.layout import Origins
from seqtrain.errors import InputError
from seqtrain.preprocess.spelling import letter_sums

_ALPHABET_SAMPLE_BYTES = 20_000_000
# The hashes come from Python's `hash`. They differ between processes, so use them only to test
# equality. `letters` holds the sums of spelling.py.
_MEASURES = np.dtype(
    [
        ("file", "i4"),
        ("line", "i8"),
        ("hash", "i8", 2),
        ("characters", "i4", 2),
        ("letters", "u4", 2),
    ]
)


class TextSize(NamedTuple):
    """The size of a training text before it is tokenized."""

    pairs: int
    bytes: int
    """The bytes of the longer side."""
    alphabet: int
    """The number of different characters."""

    @classmethod
    def of(cls, corpora: Iterable["Corpus"]) -> "TextSize":
        """Measure all the text that was read, including pairs that were held out or removed."""
        pairs, size, alphabet = 0, 0, set[str]()
        for corpus in corpora:
            for block in dataclasses.replace(corpus, kept=np.ones_like(corpus.kept)).blocks():
                sides = ["\n".join(side) for side in block]
                pairs += len(block[0])
                if size < _ALPHABET_SAMPLE_BYTES:
                    alphabet.update(*sides)
                size += max(len(side.encode()) for side in sides)
        return cls(pairs, size, len(alphabet))


@dataclass(frozen=True)
class ProgressBars:
    shown: bool

    @contextmanager
    def bar(self, label: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
        """Yield the function that advances the bar."""
        if not self.shown:
            yield lambda count: None
            return
        from tqdm import tqdm

        with tqdm(desc=label, total=total, unit=" pairs", unit_scale=True, leave=False) as bar:
            yield bar.update


@dataclass(frozen=True, eq=False)
class Corpus:
    """A selection of the pairs in a scratch file (the spool). Several selections share one file."""

    name: str
    files: Sequence[str]
    target_files: Sequence[str]
    side_count: int
    measures: np.ndarray  # [N] _MEASURES; fields of two numbers are for the source and the target
    spool: Path
    kept: np.ndarray  # [pairs in the spool] bool, True for the N selected pairs

    @classmethod
    def read(
        cls,
        name: str,
        inputs: Sequence[CorpusInput],
        context: ReadContext,
        spool: Path,
        progress: ProgressBars,
    ) -> "Corpus":
        parts = [np.zeros(0, _MEASURES)]
        with open(spool, "wb") as file, progress.bar(f"reading {name}") as advance:
            for number, source in enumerate(inputs):
                earlier = len(parts)
                for lines, sides in source.blocks(context):
                    marshal.dump((len(lines), ["\n".join(side).encode() for side in sides]), file)
                    parts.append(_measure(number, lines, sides))
                    advance(len(lines))
                if len(parts) == earlier:
                    raise _no_text(source.files[0], context)
        measures, files = np.concatenate(parts), [source.files[0] for source in inputs]
        targets = [source.files[-1] for source in inputs]
        kept = np.ones(len(measures), bool)
        return cls(name, files, targets, 1 + context.with_target, measures, spool, kept)

    def __len__(self) -> int:
        return len(self.measures)

    def select(self, chosen: np.ndarray, name: str | None = None) -> "Corpus":
        """Return the pairs for which `chosen` ([N] bool) is True."""
        kept = self.kept.copy()
        kept[self.kept] = chosen
        measures = self.measures[chosen]
        return dataclasses.replace(self, name=name or self.name, measures=measures, kept=kept)

    def marks(self, indices: np.ndarray) -> np.ndarray:
        """Return [N] bool, which is True at the indices."""
        marked = np.zeros(len(self), bool)
        marked[indices] = True
        return marked

    def blocks(self) -> Iterator[list[list[str]]]:
        """Yield the text in blocks. A block has the sources, and then the targets if any."""
        for sides, kept in self._stored_blocks():
            yield [list(itertools.compress(side.decode().split("\n"), kept)) for side in sides]

    def encoded_blocks(self) -> Iterator[list[list[bytes]]]:
        for sides, kept in self._stored_blocks():
            yield [list(itertools.compress(side.split(b"\n"), kept)) for side in sides]

    def pairs(self) -> Iterator[list[str]]:
        """Yield the sides of each pair. For a small selection, this is quicker than `blocks`."""
        for block in self.encoded_blocks():
            yield from ([text.decode() for text in pair] for pair in zip(*block, strict=True))

    def _stored_blocks(self) -> Iterator[tuple[list[bytes], list[bool]]]:
        """Yield each block that has a selected pair, and which of its pairs are selected."""
        with open(self.spool, "rb") as file:
            done = 0
            while self.kept[done:].any():
                count, sides = marshal.load(file)
                kept = self.kept[done : done + count]
                done += count
                if kept.any():
                    yield sides, kept.tolist()

    def place(self, index: int | np.integer, side: int = 0) -> tuple[str, int]:
        files = self.target_files if side else self.files
        return files[self.measures["file"][index]], int(self.measures["line"][index])

    def occurrences(self, marked: np.ndarray, side: int = 0) -> Occurrences:
        indices = np.flatnonzero(marked)
        return Occurrences(len(indices), [self.place(i, side) for i in indices[:EXAMPLES]])

    def origins(self) -> Origins:
        return Origins.of(self.files, self.measures["file"], self.measures["line"])


def _no_text(path: str, context: ReadContext) -> InputError:
    kinds = [what for what, found in context.log.skipped.items() if path in dict(found.places)]
    besides = f", apart from {' and '.join(kinds)}" if kinds else ""
    return InputError(f"there is no text here{besides}.", "Check the file.", path)


def _measure(file: int, lines: Sequence[int], sides: Sequence[Sequence[str]]) -> np.ndarray:
    measures = np.zeros(len(lines), _MEASURES)
    measures["file"], measures["line"] = file, lines
    for side, texts in enumerate(sides):
        stripped = list(map(str.strip, texts))
        measures["hash"][:, side] = np.fromiter(map(hash, stripped), np.int64)
        measures["characters"][:, side] = np.fromiter(map(len, stripped), np.int32)
        measures["letters"][:, side] = letter_sums(stripped)
    return measures
