"""Finds the faults that a score hardly notices: loops, empty and copied lines, and lost items.

Each function takes a source and its translation, and its result is true if there is a fault.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from seqtrain.text.items import NUMBERS, PLACEHOLDERS, TAGS, find_items, keys_of

# A loop is a character six times in a row, a short stretch four times, or a phrase three times.
_LOOP = re.compile(r"(\w)\1{5,}|(\w.{1,8}?)\2{3,}|(\w.{9,99}?)\3{2,}")


def loops(source: str, translation: str) -> bool:
    """Whether the translation repeats itself, although the source does not."""
    return bool(_LOOP.search(f"{translation} ")) and not _LOOP.search(f"{source} ")


def without_loops(text: str) -> str:
    """Keep one round of each loop."""
    text += " "
    while _LOOP.search(text):
        text = _LOOP.sub(lambda loop: loop[loop.lastindex or 0], text)
    return text.strip()


def is_empty(source: str, translation: str) -> bool:
    return bool(source.strip()) and not translation.strip()


def is_copied(source: str, translation: str) -> bool:
    """Whether the source's words came back untranslated."""
    is_same = source.casefold().split() == translation.casefold().split()
    return is_same and any(map(str.isalpha, source))


def lost_numbers(source: str, translation: str) -> Counter[str]:
    """Return the digits of the missing numbers. Their script and their separators may change."""
    return _lost(NUMBERS, source, translation)


def lost_placeholders(source: str, translation: str) -> Counter[str]:
    """Return the missing placeholders, and those that would now take another argument."""
    return _lost(PLACEHOLDERS, source, translation)


def lost_tags(source: str, translation: str) -> Counter[str]:
    """Return the missing tags of HTML or XML."""
    return _lost(TAGS, source, translation)


FAULTS: dict[str, Callable[[str, str], Any]] = {
    "loops": loops,
    "empty_lines": is_empty,
    "copied_lines": is_copied,
    "lost_numbers": lost_numbers,
    "lost_placeholders": lost_placeholders,
    "lost_tags": lost_tags,
}


def confirmed_faults(source: str, translation: str, reference: str) -> list[str]:
    """Name the translation's faults, except those that the reference has too."""
    return [
        name
        for name, find in FAULTS.items()
        if (found := find(source, translation)) and not found <= find(source, reference)
    ]


def _lost(kind: str, source: str, translation: str) -> Counter[str]:
    return keys_of(find_items(source), kind) - keys_of(find_items(translation), kind)
