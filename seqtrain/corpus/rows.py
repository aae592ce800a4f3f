"""What the readers of all corpus formats share: what to take, and a record of what they did."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.errors import InputError
from seqtrain.io.text import BYTE_ORDER_MARK, OVERLONG, UNDECODABLE

Row = tuple[int, Sequence[str]]
"""Line number, and a text for each side that is read."""

Role = Literal["source", "target", "system"]
"""A target is a human translation, and a system's text is one to be scored."""

EXAMPLES = 5
"""How many places the report gives for each finding."""

_MAX_WARNINGS = 20
_LINE_ENDS = re.compile(r"[\r\n]+")


class Side(NamedTuple):
    role: Role
    language: str | None
    column: str | None
    """What the user chose, in place of the language."""

    @property
    def name(self) -> str:
        return self.column or self.language or self.role

    @property
    def label(self) -> str | None:
        """The language to look for in a file that has no numbered columns."""
        return self.column if self.column and not self.column.isdecimal() else self.language


@dataclass
class Occurrences:
    """How often something happened, and the first places."""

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
    """What the readers took from the files of one subset, for the report."""

    choices: dict[str, list[str]] = field(default_factory=dict)
    """The files of each choice of columns."""
    skipped: dict[str, Occurrences] = field(default_factory=dict)
    noted: dict[str, Occurrences] = field(default_factory=dict)
    """What was kept, and may still surprise."""
    warnings: list[str] = field(default_factory=list)

    def describe(self) -> Iterator[str]:
        for choice, paths in self.choices.items():
            more = f" and {len(paths) - EXAMPLES:,} more" if len(paths) > EXAMPLES else ""
            yield f"{', '.join(paths[:EXAMPLES])}{more}: {choice}" if any(paths) else choice
        for what, found in self.skipped.items():
            yield f"{what}: {found.count:,}, left out ({found.describe()})"
        for what, found in self.noted.items():
            yield f"{what}: {found.count:,}, kept ({found.describe()})"


@dataclass
class ReadContext:
    """What to take from the files of one subset. Each language pair has a context of its own."""

    options: CorpusOptions
    source_lang: str | None
    target_lang: str | None
    with_target: bool = True
    only: Role | None = None
    """Read just this side, and give every record a line, so that two sides stay aligned."""
    remove_malformed: Callable[[str, int, str], None] | None = None
    """Takes file, line and text. Without it, a malformed record is an error."""
    skips_blank: bool = False
    """Text in several languages has a blank where one of them is missing."""
    expects_sentences: bool = True
    """A glossary's columns may look like labels or codes."""
    how_to_choose: str = "Choose with --columns SRC TGT, by name or by number from 1."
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
    def wanted(self) -> str:
        """Such as "en and de"."""
        return " and ".join(side.name for side in self.sides)

    @property
    def lenient(self) -> bool:
        return self.remove_malformed is not None

    def took(self, path: str, places: Sequence[str]) -> None:
        """Record where in a file each side was found."""
        sides = self.sides if self.with_target else self.sides[:1]
        named = zip(sides, places, strict=False)
        choice = ", ".join(f"{side.language or side.role} from {place}" for side, place in named)
        if path not in (paths := self.log.choices.setdefault(choice, [])):
            paths.append(path)

    def skip(self, what: str, path: str, line: int) -> None:
        self.log.skipped.setdefault(what, Occurrences()).add(path, line)

    def note(self, what: str, path: str, line: int) -> None:
        self.log.noted.setdefault(what, Occurrences()).add(path, line)

    def warn(self, path: str, text: str) -> None:
        warning, earlier = f"{path}: {text}", self.log.warnings
        if len(earlier) < _MAX_WARNINGS and warning not in earlier:
            earlier.append(warning)

    def malformed(self, problem: str, remedy: str, path: str, line: int, text: str) -> None:
        if self.remove_malformed is None:
            remedy += " In training text, --remove malformed leaves such records out."
            raise InputError(problem, remedy, path, line)
        if UNDECODABLE in text:
            self.undecodable.add(path, line)
        shown = text.replace(UNDECODABLE, "\ufffd").replace(OVERLONG, "")
        self.remove_malformed(path, line, shown)
        self.skip("malformed rows", path, line)

    def is_damaged(self, texts: Sequence[str], path: str, line: int) -> bool:
        """Leaves out a record in which the lenient text reader has marked damage."""
        text = "\t".join(texts)
        if damaged := UNDECODABLE in text or OVERLONG in text:
            self.malformed("this is not text.", "Repair it.", path, line, text)
        return damaged


def one_line(text: str) -> str:
    """A field as the line that a plain text file would hold."""
    text = text.lstrip(BYTE_ORDER_MARK)
    return _LINE_ENDS.sub(" ", text) if "\n" in text or "\r" in text else text


def quote_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:8]) + (", ..." if len(names) > 8 else "")
