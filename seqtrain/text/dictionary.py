"""Symbols and their ids, in fairseq's `dict.LANG.txt` format."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from seqtrain.errors import InputError
from seqtrain.io.text import BYTE_ORDER_MARK, read_lines


class SpecialIds(NamedTuple):
    bos: int
    pad: int
    eos: int
    unk: int


# Only the code for fairseq's file formats uses these ids. Other code asks a dictionary.
BOS, PAD, EOS, UNK = FAIRSEQ_IDS = SpecialIds(bos=0, pad=1, eos=2, unk=3)
SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
"""The special symbols, in the order of the fields of SpecialIds."""

_OVERWRITE = " #fairseq:overwrite"
_FILLER = "madeupword"
_COUNTED = re.compile(r"(.*)[ \t]([-+]?[0-9]{1,20})", re.DOTALL)
_SCORED = re.compile(r"([^\t]+)\t-?[0-9.]+([eE][-+]?[0-9]+)?")


class Dictionary:
    """The special symbols take `special_ids`, and the entries take the other ids in order.

    In a dictionary without <s>, such as Marian's, `bos` is the id of </s>.
    """

    special_symbols = SPECIAL_SYMBOLS

    def __init__(
        self, entries: Iterable[tuple[str, int]] = (), special_ids: SpecialIds = FAIRSEQ_IDS
    ) -> None:
        """Each entry is (symbol, count). A repeated symbol gets a new id; the old is unused."""
        self.special_ids = special_ids
        self.bos, self.pad, self.eos, self.unk = special_ids
        listed = list(entries)
        for index, symbol in sorted(dict(zip(special_ids, SPECIAL_SYMBOLS, strict=True)).items()):
            listed.insert(index, (symbol, 0))
        self.symbols = [symbol for symbol, _ in listed]
        self.counts = [count for _, count in listed]
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols)}

    @classmethod
    def from_counts(
        cls,
        counts: Mapping[str, int],
        threshold: int = 0,
        size: int = -1,
        padding_factor: int = 8,
        added: Sequence[str] = (),
    ) -> "Dictionary":
        """Rank the symbols by count, and by code point among equal counts.

        A positive `size` includes the special symbols. The `added` symbols always follow.
        """
        ranked = sorted(s for s, n in counts.items() if n >= threshold and s not in SPECIAL_SYMBOLS)
        ranked.sort(key=counts.__getitem__, reverse=True)
        if size > 0:
            del ranked[max(0, size - len(SPECIAL_SYMBOLS)) :]
        ranked += [symbol for symbol in added if symbol not in ranked]
        missing = -(len(SPECIAL_SYMBOLS) + len(ranked)) % max(1, padding_factor)
        taken = {symbol for symbol in ranked if symbol.startswith(_FILLER)}
        fillers = (s for n in itertools.count() if (s := f"{_FILLER}{n:04d}") not in taken)
        padding = [(symbol, 0) for symbol in itertools.islice(fillers, missing)]
        return cls([*((symbol, counts.get(symbol, 0)) for symbol in ranked), *padding])

    @classmethod
    def from_ids(cls, ids: Mapping[str, int], size: int) -> "Dictionary":
        """A filler takes each id that has no symbol, or whose symbol contains white space."""
        bos, pad, eos, unk = SPECIAL_SYMBOLS
        special_ids = SpecialIds(ids.get(bos, ids[eos]), ids[pad], ids[eos], ids[unk])
        symbols = {index: symbol for symbol, index in ids.items() if symbol.split() == [symbol]}
        fillers = (s for n in itertools.count() if (s := f"{_FILLER}{n:04d}") not in ids)
        entry_ids = (index for index in range(size) if index not in special_ids)
        return cls(((symbols.get(index) or next(fillers), 0) for index in entry_ids), special_ids)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Dictionary":
        """Read fairseq's format, or the `.vocab` file of a SentencePiece model."""
        lines = _strip_byte_order_marks(list(read_lines(path, keep_marks=True)))
        return cls(_parse(lines, os.fspath(path)))

    @classmethod
    def from_text(cls, text: str, special_ids: SpecialIds = FAIRSEQ_IDS) -> "Dictionary":
        return cls(_parse(text.split("\n"), "the stored dictionary"), special_ids)

    def to_text(self) -> str:
        seen, lines = set(SPECIAL_SYMBOLS), []
        for index in self.entry_ids:
            symbol = self.symbols[index]
            lines.append(f"{symbol} {self.counts[index]}{_OVERWRITE if symbol in seen else ''}\n")
            seen.add(symbol)
        return "".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_bytes(self.to_text().encode())

    def extended(self, symbols: Iterable[str]) -> "Dictionary":
        """Return this dictionary with the `symbols` that it lacks appended."""
        new = [(symbol, 0) for symbol in dict.fromkeys(symbols) if symbol not in self]
        if not new:
            return self
        return Dictionary([*self.entries, *new], self.special_ids)

    def with_special_ids_of(self, other: "Dictionary") -> "Dictionary":
        """Return the same entries, with the special symbols placed as in `other`.

        Each special symbol goes after the last of the entries that precede it in `other`.
        """
        if self.special_ids == other.special_ids:
            return self
        entries, specials = self.entries, sorted(set(other.special_ids))
        ranks = {symbol: rank for rank, (symbol, _) in enumerate(entries, 1)}
        ids = {
            index: max((ranks.get(s, 0) for s in other.symbols[:index]), default=0) + earlier
            for earlier, index in enumerate(specials)
        }
        return Dictionary(entries, SpecialIds(*(ids[index] for index in other.special_ids)))

    def extends(self, other: "Dictionary") -> bool:
        """Whether each id of `other` stands for the same symbol in this dictionary."""
        same_start = self.symbols[: len(other)] == other.symbols
        return same_start and self.special_ids == other.special_ids

    @property
    def entry_ids(self) -> list[int]:
        """The ids of all symbols except the special ones."""
        return [index for index in range(len(self)) if index not in self.special_ids]

    @property
    def entries(self) -> list[tuple[str, int]]:
        return [(self.symbols[index], self.counts[index]) for index in self.entry_ids]

    @property
    def words(self) -> list[str]:
        """The symbols, without the special symbols and the fillers that round up the size."""
        symbols = (self.symbols[index] for index in self.entry_ids)
        return [symbol for symbol in symbols if not symbol.startswith(_FILLER)]

    def __len__(self) -> int:
        return len(self.symbols)

    def __eq__(self, other: object) -> bool:
        """Equal dictionaries give the same ids, whatever their counts."""
        return (
            isinstance(other, Dictionary)
            and self.symbols == other.symbols
            and self.special_ids == other.special_ids
        )

    def __contains__(self, symbol: object) -> bool:
        return symbol in self._ids

    def index(self, symbol: str) -> int:
        return self._ids.get(symbol, self.unk)

    def indices(self, symbols: Iterable[str]) -> list[int]:
        return list(map(self._ids.get, symbols, itertools.repeat(self.unk)))

    def encode(self, tokens: Sequence[str]) -> list[int]:
        return [*self.indices(tokens), self.eos]

    def decode(self, ids: Iterable[int], unk: str = "<unk>") -> list[str]:
        dropped = self.bos, self.pad, self.eos
        kept = (index for index in map(int, ids) if index not in dropped)
        return [unk if index == self.unk else self.symbols[index] for index in kept]


def _strip_byte_order_marks(lines: list[str]) -> list[str]:
    """Remove each byte order mark, unless it is all that distinguishes two tokens.

    fairseq takes a corpus's mark for a part of its first word, which then gets an id of its own.
    """
    if not any(line.startswith(BYTE_ORDER_MARK) for line in lines):
        return lines
    tokens = [re.split(r"[ \t]", line)[0] for line in lines]
    if tokens[0] in tokens[1:]:  # The first line's mark then belongs to the file, not the token.
        lines = [lines[0].removeprefix(BYTE_ORDER_MARK), *lines[1:]]
    bare = [token.lstrip(BYTE_ORDER_MARK) for token in tokens]
    listed = Counter([*bare, *SPECIAL_SYMBOLS, ""])
    stripped = (line.lstrip(BYTE_ORDER_MARK) for line in lines)
    return [
        line if listed[token] > 1 and without.strip() else without
        for line, without, token in zip(lines, stripped, bare, strict=True)
    ]


def _parse(lines: list[str], name: str) -> list[tuple[str, int]]:
    # Blank lines take no id. They cannot come from fairseq, which refuses them.
    numbered = [(n, line.rstrip()) for n, line in enumerate(lines, 1) if line.strip()]
    scored = _is_sentencepiece_vocabulary([line for _, line in numbered])
    first_seen = dict.fromkeys(SPECIAL_SYMBOLS, 0)
    entries = []
    for number, line in numbered:
        if scored:
            symbol, count = _strip_blanks(line.partition("\t")[0]), 1
            if symbol in SPECIAL_SYMBOLS:
                continue
        else:
            symbol, count = _symbol_and_count(line.removesuffix(_OVERWRITE), name, number)
        if symbol in first_seen and not line.endswith(_OVERWRITE):
            raise _duplicate_error(symbol, first_seen[symbol], name, number)
        first_seen[symbol] = number
        entries.append((symbol, count))
    return entries


def _is_sentencepiece_vocabulary(lines: list[str]) -> bool:
    """Each line of a .vocab file holds a piece, a tab and a score, and one line lists <unk>."""
    return all(map(_SCORED.fullmatch, lines)) and any(
        line.startswith("<unk>\t") or "\t-" in line for line in lines
    )


def _symbol_and_count(line: str, name: str, number: int) -> tuple[str, int]:
    if not (match := _COUNTED.fullmatch(line)):
        looks_like = " This looks like JSON." if number == 1 and line.startswith("{") else ""
        raise InputError(
            f'expected "<token> <count>", found {line[:60]!r}.{looks_like}',
            "Add the count after the token, or rebuild the dictionary.",
            name,
            number,
        )
    return _strip_blanks(match[1]), int(match[2])


def _strip_blanks(symbol: str) -> str:
    """Strip the spaces and tabs around a symbol, unless the symbol consists only of them."""
    return symbol.strip(" \t") or symbol


def _duplicate_error(symbol: str, earlier: int, name: str, number: int) -> InputError:
    problem = (
        f"{symbol!r} is listed twice, on lines {earlier} and {number}."
        if earlier
        else f"{symbol!r} is a special symbol, which every dictionary has without listing it."
    )
    remedy = f'Delete the line, or end it with "{_OVERWRITE}" to give the symbol a new id.'
    return InputError(problem, remedy, name, number)
