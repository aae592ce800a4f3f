"""Adds pieces to a trained SentencePiece model, or removes them, and keeps its other rules."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from seqtrain.text.tokenizer import WORD_START, SentencePiece

# A unigram model chooses a new piece over its parts only if it scores higher than they do together.
_MARGIN = 0.1


class Merge(NamedTuple):
    left: str
    right: str
    share: float
    """The pair's count, divided by the number of tokens in the text."""


def ordinary_scores(proto: Any) -> dict[str, float]:
    """Return the score of each piece that is not a byte, a special or a user-defined symbol."""
    return {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}


def with_characters(model: SentencePiece, characters: Iterable[str]) -> SentencePiece:
    proto = model.proto()
    lowest = min(ordinary_scores(proto).values())
    return _with_added(proto, dict.fromkeys(characters, lowest))


def with_merges(model: SentencePiece, merges: Iterable[Merge]) -> SentencePiece:
    """Add a piece for each merge. A BPE model applies them in order, after its old merges."""
    proto = model.proto()
    scores, added = ordinary_scores(proto), {}
    lowest = min(scores.values())
    for rank, (left, right, share) in enumerate(merges, 1):
        if model.is_bpe:
            score = lowest - rank
        else:
            score = max(math.log(share), scores[left] + scores[right] + _MARGIN)
        if left + right not in scores:
            added[left + right] = scores[left + right] = score
    return _with_added(proto, added)


def with_only(model: SentencePiece, kept: Container[str]) -> SentencePiece:
    """Remove the ordinary pieces that are not in `kept`."""
    proto, smaller = model.proto(), model.proto()
    del smaller.pieces[:]
    smaller.pieces.extend(p for p in proto.pieces if p.type != p.NORMAL or p.piece in kept)
    return _rebuilt(smaller)


def with_intermediate_pieces(model: SentencePiece, pieces: Collection[str]) -> set[str]:
    """Return `pieces`, and the intermediate pieces from which a BPE model builds them."""
    proto = model.proto()
    scores = ordinary_scores(proto) if model.is_bpe else {}
    return {*pieces, *(step for p in pieces if p in scores for step in _bpe_steps(p, scores))}


def split_pieces(model: SentencePiece, pieces: Sequence[str]) -> list[list[str]]:
    """Split each piece of another model with this one. The pieces need not start a word."""
    proto = model.proto()
    proto.ClearField("normalizer_spec")
    proto.normalizer_spec.add_dummy_prefix = False
    proto.normalizer_spec.remove_extra_whitespaces = False
    splitter = _rebuilt(proto)
    return [splitter.encode(piece.replace(WORD_START, " ")) for piece in pieces]


def _bpe_steps(piece: str, scores: Mapping[str, float]) -> Iterator[str]:
    parts = list(piece)
    yield from parts
    while positions := [i for i, (a, b) in enumerate(pairwise(parts)) if a + b in scores]:
        best = max(positions, key=lambda i: scores[parts[i] + parts[i + 1]])
        parts[best : best + 2] = [parts[best] + parts[best + 1]]
        yield parts[best]


def _with_added(proto: Any, scores: Mapping[str, float]) -> SentencePiece:
    for piece, score in scores.items():
        proto.pieces.add(piece=piece, score=score)
    return _rebuilt(proto)


def _rebuilt(proto: Any) -> SentencePiece:
    proto.trainer_spec.vocab_size = len(proto.pieces)
    return SentencePiece(proto.SerializeToString())
