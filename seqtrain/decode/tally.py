"""Counts the lines whose translations may have lost text, and warns about them."""

import logging
from collections.abc import Callable, Iterable, Sequence

from seqtrain.decode.guard import Translation
from seqtrain.decode.search import Hypothesis
from seqtrain.decode.soundness import LOOP, NUMBER, PLACEMENT
from seqtrain.decode.text import Source
from seqtrain.text.vocabulary import DirectedVocabulary

logger = logging.getLogger(__name__)

_PLACES_SHOWN = 5


class Tally:
    """Counts one kind of event, and remembers the first lines where it happened."""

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
        """Log the count. A stream may never end, so warn at the first cases and at the end."""
        if self._count == self._reported or (self._reported and not is_final):
            return
        self._reported = self._count
        places = [self._locate(number) for number in self._first[:_PLACES_SHOWN]]
        places += ["..."] * (len(self._first) > _PLACES_SHOWN)
        logger.warning(self._message.format(count=f"{self._count:,}", places="; ".join(places)))


class DecodingTally:
    """Counts unknown source tokens, and translations that reached the length limit."""

    def __init__(self, vocabulary: DirectedVocabulary, locate: Callable[[int], str]) -> None:
        self._unk = vocabulary.source.unk
        self._unknown = Tally(
            "{count} source token(s) are unknown to the model, and may be missing from the "
            "translations ({places})",
            locate,
        )
        self._at_limit = Tally(
            "{count} translation(s) reached the length limit, and may be cut short ({places}). "
            "--max-len-b raises the limit, up to the model's maximum target length.",
            locate,
        )

    def add(self, source: Source, results: Sequence[Hypothesis | Translation]) -> None:
        self._unknown.add(source.number, source.ids.count(self._unk))
        self._at_limit.add(source.number, sum(result.reached_limit for result in results))

    def warn(self, *, is_final: bool = True) -> None:
        self._unknown.warn(is_final=is_final)
        self._at_limit.warn(is_final=is_final)


class GuardTally:
    """Counts the lines that the guard could only patch, or not mend at all."""

    def __init__(self, locate: Callable[[int], str]) -> None:
        messages = {
            LOOP: "{count} translation(s) looped, and the repeats were cut ({places})",
            NUMBER: "{count} translation(s) lack a number of their source ({places})",
            PLACEMENT: "in {count} translation(s), the model lost a placeholder, a term or the "
            "like, which was put back by its position in the source ({places})",
        }
        self._tallies = {fault: Tally(message, locate) for fault, message in messages.items()}

    def add(self, number: int, faults: Iterable[str]) -> None:
        for fault in faults:
            self._tallies[fault].add(number)

    def warn(self, *, is_final: bool) -> None:
        for tally in self._tallies.values():
            tally.warn(is_final=is_final)
