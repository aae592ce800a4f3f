"""A glossary, which finds its terms in a sentence and their translations in a hypothesis."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from seqtrain.corpus.sides import read_terms
from seqtrain.errors import InputError
from seqtrain.io.text import composed, name_of
from seqtrain.text.items import Item
from seqtrain.text.tokenizer import WORD_START
from seqtrain.text.vocabulary import DirectedVocabulary
from seqtrain.text.words import IN_WORD, is_unspaced

TERMS = "terms"

_WORD = regex.compile(rf"{IN_WORD}+|\S\p{{M}}*")
"""A run of letters and digits, or any other character alone, as are those of unspaced scripts."""

_Words = tuple[str, ...]


class _Entry(NamedTuple):
    translation: str
    line: int


class Glossary:
    """The terms of one direction, with their translations."""

    def __init__(self, path: str, source_lang: str, target_lang: str) -> None:
        self._name = name_of(path)
        self._entries: dict[_Words, _Entry] = {}
        for number, term, translation in read_terms(path, source_lang, target_lang):
            self._add(term.strip(), translation.strip(), number)
        if not self._entries:
            problem = f"this glossary has no terms from {source_lang} to {target_lang}."
            raise InputError(problem, path=self._name)
        self._longest = max(map(len, self._entries))

    def terms_in(self, sentence: str) -> list[Item]:
        """Return the sentence's terms in order, each with its translation as its text.

        Where terms overlap, the one that starts first wins, and then the longest. A term without
        capitals matches in any case.
        """
        matches, found, start = list(_WORD.finditer(sentence)), [], 0
        words = tuple(composed(match[0]) for match in matches)
        while start < len(words):
            length, entry = self._longest_term(words[start : start + self._longest])
            if entry is not None:
                span = matches[start].start(), matches[start + length - 1].end()
                found.append(Item(TERMS, *span, entry.translation, _words(entry.translation)))
            start += length
        return found

    def _longest_term(self, words: _Words) -> tuple[int, _Entry | None]:
        lower = tuple(word.lower() for word in words)
        for length in range(len(words), 0, -1):
            if entry := self._entries.get(words[:length]) or self._entries.get(lower[:length]):
                return length, entry
        return 1, None

    def _add(self, term: str, translation: str, number: int) -> None:
        earlier = self._entries.setdefault(_words(term), _Entry(translation, number))
        if earlier.translation != translation:
            problem = f"line {earlier.line} has another translation of {term!r}."
            raise InputError(problem, "Keep one of them.", self._name, number)


def missing_terms(terms: Sequence[Item], translation: str, *, ordered: bool) -> list[Item]:
    """Return the terms that the translation does not hold as whole words. No word serves two."""
    words: list[str | None] = list(_words(translation)) if terms else []
    missing, earliest = [], 0
    for term in terms if ordered else sorted(terms, key=lambda term: -len(term.keys)):
        size = len(term.keys)
        starts = range(earliest, len(words))
        start = next((at for at in starts if tuple(words[at : at + size]) == term.keys), None)
        if start is None:
            missing.append(term)
        else:
            words[start : start + size] = [None] * size
            earliest = start if ordered else 0
    return sorted(missing, key=lambda term: term.start)


def phrase_ids(phrase: str, vocabulary: DirectedVocabulary, after: str = "") -> list[int]:
    """Encode a target phrase, without an end marker. No space parts it from the mark `after`."""
    encode = vocabulary.target_tokenizer.encode
    tokens, mark, joined = encode(phrase), encode(after), encode(after + phrase)
    if mark and joined[: len(mark)] == mark:
        tokens = joined[len(mark) :]
    elif tokens[:1] == [WORD_START] and is_unspaced(phrase.lstrip()[:1]):
        tokens = tokens[1:]  # The marker would force a space into the translation.
    return vocabulary.target.indices(tokens)


def _words(text: str) -> _Words:
    return tuple(_WORD.findall(composed(text)))
