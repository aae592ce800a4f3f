"""A glossary. The terms that it finds in a sentence become constraints on the translation."""

import logging
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from seqtrain.corpus.sides import read_terms
from seqtrain.errors import InputError
from seqtrain.io.text import composed, name_of
from seqtrain.text.vocabulary import DirectedVocabulary

logger = logging.getLogger(__name__)

_WORD_START = "\u2581"  # SentencePiece's word boundary marker.
# The scripts that put no space between words, by how their Unicode character names start.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")

_Words = tuple[str, ...]


class _Entry(NamedTuple):
    translation: str
    line: int


class Glossary:
    """The terms of one direction, with their translations."""

    def __init__(self, path: str, source_lang: str, target_lang: str) -> None:
        self._name = name_of(path)
        self._entries: dict[_Words, _Entry] = {}
        self._unspellable: set[_Entry] = set()
        for number, term, translation in read_terms(path, source_lang, target_lang):
            self._add(term.strip(), translation.strip(), number)
        if not self._entries:
            problem = f"this glossary has no terms from {source_lang} to {target_lang}."
            raise InputError(problem, path=self._name)
        self._longest = max(map(len, self._entries))

    def constraints(self, sentence: str, vocabulary: DirectedVocabulary) -> list[list[int]]:
        """Return the token ids of the translations of the sentence's terms, in source order.

        Where terms overlap, the one that starts first wins, and then the longest. A term without
        capitals matches in any case.
        """
        words, found, start = tuple(_words(sentence)), [], 0
        while start < len(words):
            length, entry = self._longest_term(words[start : start + self._longest])
            start += length
            if entry is None:
                continue
            ids = phrase_ids(entry.translation, vocabulary)
            if ids and vocabulary.target.unk not in ids:
                found.append(ids)
            elif entry not in self._unspellable:
                self._unspellable.add(entry)
                logger.warning(
                    f"{self._name}, line {entry.line}: the model's dictionary cannot spell "
                    f"{entry.translation!r}, so it is not enforced"
                )
        return found

    def _longest_term(self, words: _Words) -> tuple[int, _Entry | None]:
        lower = tuple(word.lower() for word in words)
        for length in range(len(words), 0, -1):
            if entry := self._entries.get(words[:length]) or self._entries.get(lower[:length]):
                return length, entry
        return 1, None

    def _add(self, term: str, translation: str, number: int) -> None:
        earlier = self._entries.setdefault(tuple(_words(term)), _Entry(translation, number))
        if earlier.translation != translation:
            problem = f"line {earlier.line} has another translation of {term!r}."
            raise InputError(problem, "Keep one of them.", self._name, number)


def phrase_ids(phrase: str, vocabulary: DirectedVocabulary) -> list[int]:
    """Encode a target phrase, without an end marker."""
    tokens = vocabulary.target_tokenizer.encode(phrase)
    if tokens[:1] == [_WORD_START] and _is_unspaced(phrase.lstrip()[:1] or " "):
        tokens = tokens[1:]  # The marker would force a space into the translation.
    return vocabulary.target.indices(tokens)


def _words(text: str) -> Iterator[str]:
    """Yield runs of letters and digits, and singly all other or unspaced characters."""
    for is_word, characters in groupby(composed(text), _joins_a_word):
        if is_word:
            yield "".join(characters)
        else:
            yield from (character for character in characters if not character.isspace())


def _joins_a_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _is_unspaced(character)


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)
