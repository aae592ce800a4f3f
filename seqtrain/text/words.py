"""Finds words in text of any script. Python's own patterns would end a word at a vowel sign."""

import unicodedata

import regex

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
"""A pattern for a character of a script that puts no space between words."""
IN_WORD = rf"(?:(?!{UNSPACED})[\p{{L}}\p{{M}}\p{{N}}])"
"""A pattern for a character that forms one word with its like on either side."""

WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")
"""A run of letters. In a script without spaces, that is a whole phrase."""

_UNSPACED, _IN_WORD = regex.compile(UNSPACED), regex.compile(IN_WORD)


def is_unspaced(character: str) -> bool:
    return bool(_UNSPACED.match(character))


def joins_a_word(character: str) -> bool:
    return bool(_IN_WORD.match(character))


def script_of(text: str) -> str:
    """Name the script of the text's first letter, such as LATIN. The name is empty without one."""
    word = WORD.search(text)
    return unicodedata.name(word[0][0], "").partition(" ")[0] if word else ""
