"""Tells from their text whether the two sides of a corpus are the right way round.

The language identifier, CLD2, knows about 160 languages and takes a rarer one for a relative. So
it is never asked whether a side is in its language, but only which of the two orders fits.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import pycld2

from seqtrain.text.language_names import is_language, is_same_language

# CLD2 needs a few words, so short lines are joined into passages.
_SHORTEST_PASSAGE = 60
_LONGEST_PASSAGE = 300
_LEAST_VOTES = 3
_LEAST_SHARE = 1 / 3
"""This share of the passages must speak for an order."""
_MAJORITY = 10
"""An order needs this many passages for each one that speaks against it."""


def direction_in_text(
    pairs: Iterable[Sequence[str]], source: str | None, target: str | None
) -> Literal["forward", "reverse"] | None:
    """Return the order of the two languages in a sample of pairs, or None unless it is clear."""
    if not (is_language(source) or is_language(target)) or is_same_language(source, target):
        return None
    votes: Counter[tuple[bool, bool]] = Counter()
    for passages in _passages(pairs):
        first, second = map(_identify, passages)
        forward = is_same_language(first, source) or is_same_language(second, target)
        reverse = is_same_language(first, target) or is_same_language(second, source)
        votes[forward, reverse] += 1
    needed = max(_LEAST_VOTES, _LEAST_SHARE * votes.total())
    if votes[True, False] >= max(needed, _MAJORITY * votes[False, True]):
        return "forward"
    if votes[False, True] >= max(needed, _MAJORITY * votes[True, False]):
        return "reverse"
    return None


def _passages(pairs: Iterable[Sequence[str]]) -> Iterator[tuple[str, str]]:
    first = second = ""
    for pair in pairs:
        if pair[0].strip() and pair[1].strip() and pair[0] != pair[1]:
            first += f"{pair[0][:_LONGEST_PASSAGE]} "
            second += f"{pair[1][:_LONGEST_PASSAGE]} "
        if max(len(first), len(second)) >= _SHORTEST_PASSAGE:
            yield first, second
            first = second = ""


def _identify(text: str) -> str | None:
    if not text.isprintable():  # CLD2 refuses control characters and noncharacters.
        text = "".join(character if character.isprintable() else " " for character in text)
    is_reliable, _, languages = pycld2.detect(text, isPlainText=True)
    return languages[0][1] if is_reliable else None
