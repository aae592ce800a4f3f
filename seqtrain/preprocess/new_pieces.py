"""Finds the characters and pieces that a SentencePiece model lacks for a text."""

import heapq
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import groupby, pairwise

from seqtrain.io.text import BYTE_ORDER_MARK
from seqtrain.text.pieces import Merge, ordinary_scores
from seqtrain.text.tokenizer import WORD_START, SentencePiece

# A rarer token would be trained too little to do better than its parts.
_FEWEST_USES = 5
_LONGEST_PIECE = 16

_Word = tuple[str, ...]


def missing_characters(model: SentencePiece, texts: Iterable[str]) -> list[str]:
    """Return the characters that the model lacks, the most frequent first.

    If the model has byte fallback, rare characters are left to that.
    """
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(model.normalize(text))
    # No model or dictionary can hold NUL or a byte order mark.
    known = {*model.pieces(), "\0", BYTE_ORDER_MARK}
    fewest = _FEWEST_USES if model.proto().trainer_spec.byte_fallback else 1
    frequent = (character for character, count in counts.most_common() if count >= fewest)
    return [c for c in frequent if c not in known and not c.isspace()]


def learn_merges(model: SentencePiece, sentences: Iterable[str], most: int) -> list[Merge]:
    """Continue BPE from the model's segmentation, so that each new piece joins existing ones."""
    proto, counts, tokens = model.proto(), Counter[_Word](), 0
    ordinary = ordinary_scores(proto)
    joinable = {piece for piece in ordinary if _is_alphabetic(piece)}
    for pieces in map(model.encode, sentences):
        counts.update(_words(pieces, joinable))
        tokens += len(pieces)
    reserved = {piece.piece for piece in proto.pieces} - ordinary.keys()
    merges: list[Merge] = []
    for left, right, count in _merges(counts, reserved):
        if count < _FEWEST_USES or len(merges) == most:
            break
        merges.append(Merge(left, right, count / tokens))
    return merges


def _is_alphabetic(piece: str) -> bool:
    """Whether a piece has only letters and marks. Digits and punctuation are never merged."""
    return all(unicodedata.category(c)[0] in "LM" for c in piece.removeprefix(WORD_START))


def _words(pieces: list[str], joinable: Container[str]) -> Iterator[_Word]:
    for can_join, group in groupby(pieces, joinable.__contains__):
        run = tuple(group) if can_join else ()
        starts = [i for i, piece in enumerate(run) if i == 0 or piece.startswith(WORD_START)]
        yield from (run[start:end] for start, end in pairwise([*starts, len(run)]))


def _merges(counts: Mapping[_Word, int], banned: Container[str]) -> Iterator[tuple[str, str, int]]:
    """Repeatedly merge the most frequent pair of adjacent pieces, and yield it with its count."""
    words, weights = list(counts), list(counts.values())
    pairs: Counter[tuple[str, str]] = Counter()
    holders: dict[tuple[str, str], set[int]] = defaultdict(set)
    heap: list[tuple[int, tuple[str, str]]] = []

    def recount(new_words: Mapping[int, _Word], *, replacing: bool) -> None:
        changes: Counter[tuple[str, str]] = Counter()
        for index, word in new_words.items():
            for pair in pairwise(words[index] if replacing else ()):
                changes[pair] -= weights[index]
            words[index] = word
            for pair in pairwise(word):
                changes[pair] += weights[index]
                holders[pair].add(index)
        for pair in filter(changes.get, changes):
            pairs[pair] += changes[pair]
            heapq.heappush(heap, (-pairs[pair], pair))

    recount(dict(enumerate(words)), replacing=False)
    while heap:
        negated, (left, right) = heapq.heappop(heap)
        is_current = 0 < -negated == pairs[left, right]
        if is_current and len(left + right) <= _LONGEST_PIECE and left + right not in banned:
            yield left, right, -negated
            joined = {i: _joined(words[i], left, right) for i in holders.pop((left, right))}
            recount(joined, replacing=True)


def _joined(word: _Word, left: str, right: str) -> _Word:
    parts: list[str] = []
    for part in word:
        if part == right and parts[-1:] == [left]:
            parts[-1] += part
        else:
            parts.append(part)
    return tuple(parts)
