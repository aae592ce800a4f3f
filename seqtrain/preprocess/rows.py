"""What the readers of all corpus formats share: their context, and finding columns by language."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.errors import InputError
from seqtrain.io.text import BYTE_ORDER_MARK

Row = tuple[int, str, str]
"""Line number, source, target."""

EXAMPLES = 5
"""How many places the report gives for each finding."""

_LINE_ENDS = re.compile(r"[\r\n]+")
_LANGUAGES = [
    names.split()
    for names in (
        "ar ara arabic", "cs ces czech", "da dan danish", "de deu ger german deutsch",
        "el ell greek", "en eng english englisch", "es spa spanish español", "fa fas persian",
        "fi fin finnish", "fr fra fre french français", "he heb hebrew", "hi hin hindi",
        "hu hun hungarian", "id ind indonesian", "it ita italian", "ja jpn japanese",
        "ko kor korean", "nl nld dutch", "pl pol polish", "pt por portuguese", "ro ron romanian",
        "ru rus russian", "sv swe swedish", "th tha thai", "tr tur turkish", "uk ukr ukrainian",
        "vi vie vietnamese", "zh zho chinese",
    )
]  # fmt: skip
_SIDES = (
    ("source", "src", "input", "original"),
    ("target", "tgt", "trg", "output", "translation", "reference"),
)
_FILLERS = {"text", "sentence", "sentences", "segment", "string", "phrase"}
_SUBTAGS = re.compile(r"([a-z]{2,3})(?:[-_](?:[a-z]{2}|[a-z]{4}|[0-9]{3}))+")


@dataclass
class Occurrences:
    """How often something happened, and the first places."""

    count: int = 0
    places: list[tuple[str, int]] = field(default_factory=list)

    def add(self, path: str, line: int) -> None:
        self.count += 1
        if len(self.places) < EXAMPLES:
            self.places.append((path, line))


@dataclass
class ReadContext:
    """What to take from the files of one subset, and a record of what was skipped."""

    options: CorpusOptions
    source_lang: str | None
    target_lang: str | None
    with_target: bool = True
    remove_malformed: Callable[[str, int, str], None] | None = None
    """Takes file, line and text. Without it, a malformed row is an error."""
    skipped: dict[str, Occurrences] = field(default_factory=dict)

    @property
    def wanted(self) -> list[str]:
        """What the user calls source and target."""
        return self.options.columns or [str(self.source_lang), str(self.target_lang)]

    def skip(self, what: str, path: str, line: int) -> None:
        self.skipped.setdefault(what, Occurrences()).add(path, line)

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


def quote_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:8]) + (", ..." if len(names) > 8 else "")


def _normalize(name: str) -> str:
    """`Text (EN)` gives `en`, and `en_US` gives `en-us`."""
    words = re.split(r"[\s_()\[\]-]+", name.lower())
    return "-".join(word for word in words if word and word not in _FILLERS)


def match_language(names: Sequence[str], language: str | None) -> list[int]:
    """The names that are `language`, or else those that are a synonym or a regional form of it."""
    wanted, plain = _normalize(language or ""), [_normalize(name) for name in names]
    if exact := [index for index, name in enumerate(plain) if name == wanted and wanted]:
        return exact
    synonyms = next((group for group in _LANGUAGES if wanted in group), [wanted])
    bases = (match[1] if (match := _SUBTAGS.fullmatch(name)) else name for name in plain)
    return [index for index, base in enumerate(bases) if base and base in synonyms]


def column_candidates(names: Sequence[str], context: ReadContext) -> list[list[int]]:
    """For source and target, the names that could stand for it."""
    if context.options.columns:
        return [_match_name(names, column) for column in context.options.columns]
    return [
        match_language(names, language)
        or [i for i, name in enumerate(names) if _normalize(name) in side]
        for language, side in zip((context.source_lang, context.target_lang), _SIDES, strict=True)
    ]


def find_columns(names: Sequence[str], context: ReadContext) -> tuple[int, int] | None:
    """The indices of source and target, if the names are unambiguous."""
    source, target = column_candidates(names, context)
    return (source[0], target[0]) if len(source) == len(target) == 1 and source != target else None


def look_like_header(names: Sequence[str]) -> bool:
    known = {name for group in (*_LANGUAGES, *_SIDES) for name in group}
    return sum(_normalize(name) in known for name in names) >= 2


def _match_name(names: Sequence[str], wanted: str) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [i for i, name in enumerate(names) if name.strip().lower() == wanted.lower()]
