"""Counts the lines on which a translation may have lost text, and warns of them."""

import logging
from collections.abc import Callable, Sequence

from seqtrain.decode.search import Hypothesis
from seqtrain.decode.text import Source
from seqtrain.text.vocabulary import DirectedVocabulary

logger = logging.getLogger(__name__)

_PLACES_SHOWN = 5


class Tally:
    """How often one thing has happened, and the first lines where it did."""

    def __init__(self, message: str, locate: Callable[[int], str]) -> None:
        """`message` has the fields {count} and {places}."""
        self._message, self._locate = message, locate
        self._count = self._reported = 0
        self._first: list[int] = []

    def add(self, number: int, count: int = 1) -> None:
        if count:
            self._count += count
            self._first = sorted({*self._first, number})[: _PLACES_SHOWN + 1]

    def warn(self, *, is_final: bool) -> None:
        """Of a stream, which may never end, at the first cases and again with the total."""
        if self._count == self._reported or (self._reported and not is_final):
            return
        self._reported = self._count
        places = [self._locate(number) for number in self._first[:_PLACES_SHOWN]]
        places += ["..."] * (len(self._first) > _PLACES_SHOWN)
        logger.warning(self._message.format(count=f"{self._count:,}", places="; ".join(places)))


class DecodingTally:
    """Source tokens that the model does not know, and translations that the limit ended."""

    def __init__(self, vocabulary: DirectedVocabulary, locate: Callable[[int], str]) -> None:
        self._unk = vocabulary.source.unk
        self._unknown = Tally(
            "{count} source token(s) are unknown to the model, and may be missing from the "
            "translations ({places})",
            locate,
        )
        self._at_limit = Tally(
            "{count} translation(s) reached the length limit, and may be cut short ({places}). "
            "--max-len-b raises the limit, as far as the model's positions go.",
            locate,
        )

    def add(self, source: Source, hypotheses: Sequence[Hypothesis]) -> None:
        self._unknown.add(source.number, source.ids.count(self._unk))
        self._at_limit.add(source.number, sum(each.reached_limit for each in hypotheses))

    def warn(self, *, is_final: bool = True) -> None:
        self._unknown.warn(is_final=is_final)
        self._at_limit.warn(is_final=is_final)
