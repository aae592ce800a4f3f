"""What all readers share: the sides to read, and a log of what was read and left out."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.errors import InputError
from seqtrain.io.text import BYTE_ORDER_MARK, OVERLONG, UNDECODABLE

Row = tuple[int, list[str]]
"""A line number, and the texts that start on that line."""

Role = Literal["source", "target", "system"]
"""A target is a human translation. A system's text is a translation that is to be scored."""

EXAMPLES = 5
"""How many places the report lists for each finding."""

_MAX_WARNINGS = 20
_LINE_ENDS = re.compile(r"[\r\n]+")


class Side(NamedTuple):
    role: Role
    language: str | None
    column: str | None
    """The name or the number of the column, if the user chose one."""

    @property
    def label(self) -> str | None:
        """The language to look for in a format whose columns have no numbers."""
        return self.column if self.column and not self.column.isdecimal() else self.language

    def __str__(self) -> str:
        return self.column or self.language or self.role


@dataclass
class Occurrences:
    """How often something happened, and the first few places where it did."""

    count: int = 0
    places: list[tuple[str, int]] = field(default_factory=list)

    def add(self, path: str, line: int) -> None:
        self.count += 1
        if len(self.places) < EXAMPLES:
            self.places.append((path, line))

    def describe(self) -> str:
        parts = []
        for file, places in itertools.groupby(self.places, key=lambda place: place[0]):
            lines = [str(line) for _, line in places]
            parts.append(f"{file}, line{'s' if len(lines) > 1 else ''} {', '.join(lines)}")
        return "; ".join(parts) + (", ..." if self.count > len(self.places) else "")


@dataclass
class ReadLog:
    """What the report says about the reading of one subset."""

    choices: dict[str, list[str]] = field(default_factory=dict)
    """For each choice of columns, the files that it was made for."""
    skipped: dict[str, Occurrences] = field(default_factory=dict)
    noted: dict[str, Occurrences] = field(default_factory=dict)
    """The records that were kept but may surprise the user."""
    warnings: list[str] = field(default_factory=list)
    unnamed_sides: int = 0
    """How many sides came from a column that is not named for their language."""

    def describe(self) -> Iterator[str]:
        for choice, paths in self.choices.items():
            more = f" and {len(paths) - EXAMPLES:,} more" if len(paths) > EXAMPLES else ""
            yield f"{', '.join(paths[:EXAMPLES])}{more}: {choice}" if any(paths) else choice
        for kind, found in self.skipped.items():
            yield f"{kind}: {found.count:,}, left out ({found.describe()})"
        for kind, found in self.noted.items():
            yield f"{kind}: {found.count:,}, kept ({found.describe()})"


@dataclass
class ReadContext:
    """What to read from the files of one subset, for one pair of languages."""

    options: CorpusOptions
    source_lang: str | None
    target_lang: str | None
    with_target: bool = True
    only: Role | None = None
    """The one side to read. A record that lacks it gives a blank line, to keep sides aligned."""
    remove_malformed: Callable[[str, int, str], None] | None = None
    """Is called with the file, line and text of a malformed record, which is otherwise an error."""
    skips_blank: bool = False
    """Whether a blank cell means that the row has no text in that language."""
    expects_sentences: bool = True
    """This is false for a glossary, whose terms may look like labels or codes."""
    how_to_choose: str = "Choose the columns with --columns SRC TGT, by name or by number from 1."
    log: ReadLog = field(default_factory=ReadLog)
    undecodable: Occurrences = field(default_factory=Occurrences)

    @cached_property
    def sides(self) -> list[Side]:
        source, target = self.options.columns or (None, None)
        if self.only == "source":
            return [Side("source", self.source_lang, source)]
        if self.only:
            return [Side(self.only, self.target_lang, target)]
        return [Side("source", self.source_lang, source), Side("target", self.target_lang, target)]

    @property
    def languages(self) -> tuple[str | None, str | None]:
        return self.source_lang, self.target_lang

    @property
    def side_names(self) -> str:
        return " and ".join(map(str, self.sides))

    @property
    def skips_malformed(self) -> bool:
        return self.remove_malformed is not None

    def log_choice(self, path: str, places: Sequence[str]) -> None:
        """Log where in the file each side was found."""
        found = zip(self.sides[: 1 + self.with_target], places, strict=False)
        choice = ", ".join(f"{side.language or side.role} from {place}" for side, place in found)
        if path not in (paths := self.log.choices.setdefault(choice, [])):
            paths.append(path)

    def log_left_out(self, path: str, kind: str, names: Sequence[str]) -> None:
        """Log the sheets or the members of a file that are not read."""
        self.log.choices.setdefault(f"{path}: {kind} are left out: {quote_names(names)}", [])

    def skip(self, kind: str, path: str, line: int) -> None:
        self.log.skipped.setdefault(kind, Occurrences()).add(path, line)

    def note(self, kind: str, path: str, line: int) -> None:
        self.log.noted.setdefault(kind, Occurrences()).add(path, line)

    def warn(self, path: str, text: str) -> None:
        warning, earlier = f"{path}: {text}", self.log.warnings
        if len(earlier) < _MAX_WARNINGS and warning not in earlier:
            earlier.append(warning)

    def reject(self, problem: str, remedy: str, path: str, line: int, text: str) -> None:
        """Raise an error for a malformed record, or log it as left out under --remove malformed."""
        if self.remove_malformed is None:
            remedy += " In training text, --remove malformed leaves such records out."
            raise InputError(problem, remedy, path, line)
        if UNDECODABLE in text:
            self.undecodable.add(path, line)
        self.remove_malformed(path, line, text.replace(UNDECODABLE, "\ufffd").replace(OVERLONG, ""))
        self.skip("malformed rows", path, line)

    def reject_if_damaged(self, texts: Sequence[str], path: str, line: int) -> bool:
        """Reject a record that the text reader marked as undecodable or too long."""
        text = "\t".join(texts)
        if damaged := UNDECODABLE in text or OVERLONG in text:
            self.reject("this is not text.", "Repair it.", path, line, text)
        return damaged


def one_line(text: str) -> str:
    """Replace the line breaks in a field by spaces."""
    text = text.lstrip(BYTE_ORDER_MARK)
    return _LINE_ENDS.sub(" ", text) if "\n" in text or "\r" in text else text


def quote_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:8]) + (", ..." if len(names) > 8 else "")
