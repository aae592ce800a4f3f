"""Finds the faults that a score hardly notices: loops, empty and copied lines, and lost items.

Each function takes a source and its translation, and its result is true if there is a fault.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

# A loop is a character six times in a row, a short stretch four times, or a phrase three times.
_LOOP = re.compile(r"(\w)\1{5}|(\w.{1,8}?)\2{3}|(\w.{9,99}?)\3{2}")
_NUMBER = re.compile(r"\d{1,3}(?:[,.'’ \u00a0\u202f\u066c]\d{3})+(?!\d)|\d+")
_PLACEHOLDER = re.compile(
    r"""
    %% | % (?:\d+\$|\(\w+\))? [-+\#]? [\d*]{0,3} (?:\.[\d*]+)? [hlzjtL]{0,2} [cdefgiorsuxEFGX@]
    | %\d+                        # Qt's
    | \{\{ [^{}]* \}\}            # Jinja's and Mustache's
    | [$%]? \{ [^{}\s]* \}        # Python's, Ruby's and the shell's
    | \$ [A-Za-z_]\w*
    """,
    re.VERBOSE | re.ASCII,
)
_ARGUMENT_NUMBER = re.compile(r"(?<=%)\d+\$")
_TAG = re.compile(r"</?[A-Za-z][^<>]*>")
_CODE = re.compile(f"({_TAG.pattern}|{_PLACEHOLDER.pattern})", _PLACEHOLDER.flags)


def loops(source: str, translation: str) -> bool:
    """Whether the translation repeats itself, although the source does not."""
    return bool(_LOOP.search(f"{translation} ")) and not _LOOP.search(f"{source} ")


def is_empty(source: str, translation: str) -> bool:
    return bool(source.strip()) and not translation.strip()


def is_copied(source: str, translation: str) -> bool:
    """Whether the source's words came back untranslated."""
    is_same = source.casefold().split() == translation.casefold().split()
    return is_same and any(map(str.isalpha, source))


def lost_numbers(source: str, translation: str) -> Counter[str]:
    """Return the digits of the missing numbers. Their script and their separators may change."""
    return _numbers(source) - _numbers(translation)


def lost_placeholders(source: str, translation: str) -> Counter[str]:
    """Return the missing placeholders, such as %s and {name}. %s may become %2$s."""
    return _placeholders(source) - _placeholders(translation)


def lost_tags(source: str, translation: str) -> Counter[str]:
    """Return the missing tags of HTML or XML."""
    return Counter(_TAG.findall(source)) - Counter(_TAG.findall(translation))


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


def split_at_codes(text: str) -> list[str]:
    """Return the text's parts. Those at odd indices are its tags and placeholders."""
    return _CODE.split(text)


def _numbers(text: str) -> Counter[str]:
    numbers = _NUMBER.findall(_CODE.sub("|", text))
    return Counter("".join(str(unicodedata.decimal(c, "")) for c in number) for number in numbers)


def _placeholders(text: str) -> Counter[str]:
    return Counter(_ARGUMENT_NUMBER.sub("", found) for found in _PLACEHOLDER.findall(text))
