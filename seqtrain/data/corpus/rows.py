"""What the readers of every corpus format share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.errors import InputError
from seqtrain.text.lines import BYTE_ORDER_MARK

Row = tuple[int, str, str]
"""Line number, source, target."""

EXAMPLES = 5
_LINE_ENDS = re.compile(r"[\r\n]+")


@dataclass
class Tally:
    """How often something happened, and the first places."""

    count: int = 0
    places: list[tuple[str, int]] = field(default_factory=list)

    def add(self, path: str, line: int) -> None:
        self.count += 1
        if len(self.places) < EXAMPLES:
            self.places.append((path, line))


@dataclass
class Reading:
    """What to take from the files of one subset, and a record of what was passed over."""

    options: CorpusOptions
    source_lang: str | None
    target_lang: str | None
    with_target: bool = True
    remove_malformed: Callable[[str, int, str], None] | None = None
    """Takes file, line and text. Without it, a malformed row is an error."""
    skipped: dict[str, Tally] = field(default_factory=dict)

    @property
    def wanted(self) -> list[str]:
        """What the user calls source and target."""
        return self.options.columns or [str(self.source_lang), str(self.target_lang)]

    def skip(self, what: str, path: str, line: int) -> None:
        self.skipped.setdefault(what, Tally()).add(path, line)

    def malformed(self, problem: str, remedy: str, path: str, line: int, text: str) -> None:
        if self.remove_malformed is None:
            remedy += " In training text, --remove malformed leaves such rows out."
            raise InputError(problem, remedy, path, line)
        self.remove_malformed(path, line, text)
        self.skip("malformed rows", path, line)


def one_line(text: str) -> str:
    """A field as the line that a plain text file would hold."""
    text = text.lstrip(BYTE_ORDER_MARK)
    return _LINE_ENDS.sub(" ", text) if "\n" in text or "\r" in text else text


def quoted(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:8]) + (", ..." if len(names) > 8 else "")
