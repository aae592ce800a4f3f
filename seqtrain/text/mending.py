"""Edits text so that a translation has its source's items, where the model alone loses them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from seqtrain.text.items import Item, find_items
from seqtrain.text.words import is_unspaced

_FIRST_STAND_IN = 23
"""Writers seldom spell out a number of this size, and models of all sizes can copy it."""
_GAPS = re.compile(r"^|(?<=\s)|$")


class StandIns:
    """A source with a short number in place of each run of items, and the way back."""

    def __init__(self, source: str, items: Sequence[Item]) -> None:
        taken = {key for item in find_items(source) for key in item.keys}
        numbers = (str(n) for n in count(_FIRST_STAND_IN) if n % 10 and str(n) not in taken)
        self._source, self._runs = source, dict(zip(numbers, _runs(items), strict=False))
        spans = [(run[0].start, run[-1].end) for run in self._runs.values()]
        self.text = " ".join(_replaced(source, spans, [f" {n} " for n in self._runs]).split())

    def restored(self, translation: str) -> str | None:
        """Put the items back. Return None unless the translation has each number exactly once."""
        found = [
            list(re.finditer(rf"( *)(?<!\d){number}(?!\d)( *)", translation))
            for number in self._runs
        ]
        if any(len(matches) != 1 for matches in found):
            return None
        # From the end, so that an item's own digits are never taken for a stand-in.
        pairs = zip((matches[0] for matches in found), self._runs.values(), strict=True)
        limit = len(translation)
        for match, run in sorted(pairs, key=lambda pair: -pair[0].start()):
            start, end = match.start(), min(match.end(), limit)
            before = "" if _clings(self._source[: run[0].start][-1:]) else match[1]
            after = (
                ""
                if _clings(self._source[run[-1].end :][:1])
                else translation[match.start(2) : end]
            )
            text = "".join(item.text for item in run)
            translation, limit = (
                translation[:start] + before + text + after + translation[end:],
                start,
            )
        return translation


def without(text: str, items: Iterable[Item]) -> str:
    spans = sorted((item.start, item.end) for item in items)
    return " ".join(_replaced(text, spans, [" "] * len(spans)).split()) if spans else text


def refilled(translation: str, slots: Sequence[Item], items: Sequence[Item], source: str) -> str:
    """Put the source's `items` into the translation's `slots`, in order.

    Spare slots are deleted. If there are too few, each item goes as far into the translation as it
    stood in the source.
    """
    if len(slots) >= len(items):
        texts = [item.text for item in items] + [""] * (len(slots) - len(items))
        return _tidy(_replaced(translation, [(slot.start, slot.end) for slot in slots], texts))
    return with_items(without(translation, slots), items, source)


def with_items(translation: str, items: Sequence[Item], source: str) -> str:
    """Put each item between two words, as far into the translation as it stood in the source."""
    gaps = [match.start() for match in _GAPS.finditer(translation)]
    length, places, texts = max(1, len(without(source, items))), [], []
    for run in _runs(items):
        before = len(without(source[: run[0].start], (i for i in items if i.end <= run[0].start)))
        ideal = len(translation) * before / length
        places.append(min(gaps, key=lambda gap: abs(gap - ideal)))
        texts.append(f" {''.join(item.text for item in run)} ")
    return _tidy(_replaced(translation, [(place, place) for place in places], texts))


def _runs(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Group the items that touch each other, as in <b>%s</b>."""
    run: list[Item] = []
    for item in sorted(items, key=lambda item: item.start):
        if run and run[-1].end != item.start:
            yield run
            run = []
        run.append(item)
    if run:
        yield run


def _clings(neighbour: str) -> bool:
    return bool(neighbour.strip()) and not is_unspaced(neighbour)


def _replaced(text: str, spans: Sequence[tuple[int, int]], new: Sequence[str]) -> str:
    """The spans are in order, and do not overlap."""
    parts, done = [], 0
    for (start, end), part in zip(spans, new, strict=True):
        parts += [text[done:start], part]
        done = end
    return "".join(parts) + text[done:]


def _tidy(text: str) -> str:
    return re.sub("  +", " ", text).strip()
