"""The data report, as text."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.data import layout
from seqtrain.data.corpus.rows import Tally
from seqtrain.data.corpus.selection import Subset
from seqtrain.data.corpus.tokens import END, Tokens
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.subwords import WORD_START
from seqtrain.data.symbols import UNK
from seqtrain.text.accents import HOW_TO_COMPOSE, has_loose_accents

_FLAWS = {
    "blank": "blank pairs",
    "duplicate": "duplicate pairs",
    "copied": "pairs whose target copies the source",
    "ratio": "pairs with an extreme length ratio",
    "shifted": "pairs in a likely shift of the alignment",
    "overlap": "pairs whose source is also in a validation or test set",
}
_SUSPECT_UNKNOWN_SHARE = 0.2


@dataclass(frozen=True)
class Side:
    """One language of a subset, on its way into the data directory."""

    language: str | None
    tokens: Tokens
    dictionary: Dictionary
    ids: np.ndarray  # the dictionary's id for each provisional one


def subset_report(
    subset: Subset, sides: Sequence[Side], settings: PreprocessSettings
) -> Iterator[str]:
    corpus = subset.corpus
    origin = "held out of" if subset.held_out else "from"
    unit = "pairs" if len(sides) == 2 else "sentences"
    yield f"{corpus.name}: {len(corpus):,} {unit} {origin} {', '.join(corpus.files)}"
    for side in sides:
        yield from _side_report(subset, side)
    for what, tally in subset.skipped.items():
        yield f"  {what}: {tally.count:,}, left out ({_places(tally)})"
    for kind, tally in subset.flaws.items():
        if tally.count:
            fate = "kept" if corpus.name != "train" else f"kept; --remove {kind} leaves them out"
            if corpus.name == "train" and settings.removes(kind):
                fate = f"removed, see {layout.REMOVED}"
            yield f"  {_FLAWS[kind]}: {tally.count:,} ({_places(tally)}), {fate}"
    if absent := [kind for kind, tally in subset.flaws.items() if not tally.count]:
        yield f"  none found: {', '.join(absent)}"


def _side_report(subset: Subset, side: Side) -> Iterator[str]:
    lengths, label = side.tokens.lengths, side.language or "text"
    total = int(lengths.sum())
    unknown, holders = side.tokens.occurrences(side.ids == UNK)
    median, high = np.sort(lengths)[[len(lengths) // 2, len(lengths) * 99 // 100]]
    examples = f" ({_places(subset.corpus.tally(holders))})" if unknown else ""
    yield (
        f"  {label}: {total:,} tokens, end markers included; length median {median}, "
        f"99% {high}, longest {lengths.max()} (line {subset.corpus.place(lengths.argmax())[1]}); "
        f"{unknown / total:.2%} unknown{examples}"
    )
    if unknown > _SUSPECT_UNKNOWN_SHARE * total and _lacks_subwords(side):
        yield f"  {label}: the dictionary holds subwords, but the text is not split into them; "
        yield "    add --sentencepiece-model or --bpe-codes"
    special = side.ids < UNK
    special[END] = False
    count, holders = side.tokens.occurrences(special)
    if count:
        places = _places(subset.corpus.tally(holders))
        yield f"  {label}: <s>, <pad> or </s> in the text: {count:,} ({places}), read as markers"
    loose = np.array([has_loose_accents(symbol) for symbol in side.tokens.symbols])
    count, holders = side.tokens.occurrences(loose)
    if count:
        places = _places(subset.corpus.tally(holders))
        yield f"  {label}: tokens with accents as separate characters: {count:,} ({places}), kept"
        yield f"    They differ from the same words with composed letters. {HOW_TO_COMPOSE}"


def _lacks_subwords(side: Side) -> bool:
    def has_marks(symbols: list[str]) -> bool:
        return any(s.startswith(WORD_START) or s.endswith("@@") for s in symbols)

    return has_marks(side.dictionary.symbols) and not has_marks(side.tokens.symbols)


def _places(tally: Tally) -> str:
    parts = []
    for file, places in itertools.groupby(tally.places, key=lambda place: place[0]):
        lines = [str(line) for _, line in places]
        parts.append(f"{file}, line{'s' if len(lines) > 1 else ''} {', '.join(lines)}")
    return "; ".join(parts) + (", ..." if tally.count > len(tally.places) else "")
