"""Recognises the names that columns, keys and TMX variants give to a language or a side."""

import re
from collections.abc import Sequence

from seqtrain.data.corpus.rows import Reading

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


def _plain(name: str) -> str:
    """`Text (EN)` gives `en`, and `en_US` gives `en-us`."""
    words = re.split(r"[\s_()\[\]-]+", name.lower())
    return "-".join(word for word in words if word and word not in _FILLERS)


def matching(names: Sequence[str], language: str | None) -> list[int]:
    """The names that are `language`, or else those that are a synonym or a regional form of it."""
    wanted, plain = _plain(language or ""), [_plain(name) for name in names]
    if exact := [index for index, name in enumerate(plain) if name == wanted and wanted]:
        return exact
    synonyms = next((group for group in _LANGUAGES if wanted in group), [wanted])
    bases = (match[1] if (match := _SUBTAGS.fullmatch(name)) else name for name in plain)
    return [index for index, base in enumerate(bases) if base and base in synonyms]


def candidates(names: Sequence[str], reading: Reading) -> list[list[int]]:
    """For source and target, the names that could stand for it."""
    if reading.options.columns:
        return [_called(names, column) for column in reading.options.columns]
    return [
        matching(names, language) or [i for i, name in enumerate(names) if _plain(name) in side]
        for language, side in zip((reading.source_lang, reading.target_lang), _SIDES, strict=True)
    ]


def chosen(names: Sequence[str], reading: Reading) -> tuple[int, int] | None:
    """The places of source and target, if the names leave no doubt."""
    source, target = candidates(names, reading)
    return (source[0], target[0]) if len(source) == len(target) == 1 and source != target else None


def look_like_header(names: Sequence[str]) -> bool:
    known = {name for group in (*_LANGUAGES, *_SIDES) for name in group}
    return sum(_plain(name) in known for name in names) >= 2


def _called(names: Sequence[str], wanted: str) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [i for i, name in enumerate(names) if name.strip().lower() == wanted.lower()]
