"""Measures what a corpus's translations keep of their sources. Nothing else is taught or enforced.

A corpus may spell its numbers out, transliterate its names, or sum up a text and drop its tags.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from seqtrain.text.items import CODES, NUMBERS, blanked, find_items, is_small, keys_of
from seqtrain.text.words import WORD, script_of

SMALL_NUMBERS = "small_numbers"
WORDLESS_LINES = "wordless_lines"
NAMES = "names"
"""Words that the model has never seen."""
CAPITALS = "capitals"
"""A line in capitals has a translation in capitals."""

USUALLY_KEPT = frozenset({*CODES, NUMBERS, WORDLESS_LINES})
"""What is taken to be kept until a corpus shows otherwise."""

_ASSUMED_CASES = 4
"""The assumption weighs as much as this many cases in the corpus."""
# Most rare words are ordinary ones, so only a few of them stay even where all names do.
_LEAST_SHARES = dict.fromkeys([*USUALLY_KEPT, CAPITALS], 0.5) | {SMALL_NUMBERS: 0.8, NAMES: 0.015}
_SHORTEST_NAME = 4


def kept_by(pairs: Sequence[tuple[str, str]]) -> frozenset[str]:
    cases = {kind: [kind in USUALLY_KEPT] * _ASSUMED_CASES for kind in _LEAST_SHARES}
    for kind, is_kept in (*(case for pair in pairs for case in _cases(*pair)), *_names(pairs)):
        cases[kind].append(is_kept)
    small = cases[SMALL_NUMBERS][_ASSUMED_CASES:]
    if len(small) > _ASSUMED_CASES and not any(small):  # Larger ones would be spelled out too.
        cases[NUMBERS] += small
    return frozenset(kind for kind, least in _LEAST_SHARES.items() if fmean(cases[kind]) >= least)


def _cases(source: str, target: str) -> Iterator[tuple[str, bool]]:
    if items := find_items(source):
        found = find_items(target)
        for kind in (*CODES, NUMBERS):
            there = keys_of(found, kind)
            for key in keys_of(items, kind):
                yield SMALL_NUMBERS if kind == NUMBERS and is_small(key) else kind, key in there
    if not WORD.search(words := blanked(source, items)):
        yield WORDLESS_LINES, source.split() == target.split()
    elif words.isupper() and len(words.split()) > 1:
        yield CAPITALS, blanked(target, find_items(target)).isupper()


def _names(pairs: Sequence[tuple[str, str]]) -> Iterator[tuple[str, bool]]:
    """Yield whether each word that occurs only once is copied, within the same script."""
    words = [WORD.findall(source.lower()) for source, _ in pairs]
    counts = Counter(word for line in words for word in line)
    for line, (_, target) in zip(words, pairs, strict=True):
        for word in line:
            if counts[word] == 1 and len(word) >= _SHORTEST_NAME:
                yield NAMES, word in target.lower() and script_of(word) == script_of(target)
