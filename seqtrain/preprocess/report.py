"""The data report, and the --input_shapes that it suggests."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from seqtrain.config.preprocess import HELD_OUT, PreprocessSettings, TrainingTextSettings
from seqtrain.data import layout
from seqtrain.data.packing import GOOD_FILL, trial_fill
from seqtrain.data.shapes import ALIGNMENT, aligned, cheapest_spans
from seqtrain.errors import InputError
from seqtrain.io.text import HOW_TO_COMPOSE, has_loose_accents
from seqtrain.preprocess.cleaning import CleanSubset
from seqtrain.preprocess.corpus import Corpus
from seqtrain.preprocess.filters import LABELS
from seqtrain.preprocess.tokens import END, Tokens
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.tokenizer import WORD_START

_SUSPECT_UNKNOWN_SHARE = 0.2
_SAMPLE_CHARACTERS = 100

_BATCH_TOKENS = 16384
"""The padded tokens on each side of a suggested batch. The TPU fork usually uses 256x64."""
_BUCKET_COUNT = 3
_MAX_POSITIONS = 1024
"""The default position limit."""
_RARE_SHARE = 0.001
"""The share of pairs that a suggestion may leave out to get much shorter rows."""


@dataclass(frozen=True)
class IndexedSide:
    """One language of a subset, with its dictionary."""

    language: str | None
    tokens: Tokens
    dictionary: Dictionary
    ids: np.ndarray  # The dictionary's id for each provisional id.


def subset_report(
    subset: CleanSubset, sides: Sequence[IndexedSide], settings: PreprocessSettings
) -> Iterator[str]:
    corpus = subset.corpus
    origin = "held out of" if subset.held_out else "from"
    unit = "pairs" if len(sides) == 2 else "sentences"
    yield f"{corpus.name}: {len(corpus):,} {unit} {origin} {', '.join(corpus.files)}"
    yield from (f"  {line}" for line in subset.log.describe())
    yield from (f"  warning: {warning}" for warning in subset.log.warnings)
    yield from _samples(corpus, sides)
    for index, side in enumerate(sides):
        yield from _side_report(corpus, side, index, settings)
    for kind, found in subset.problems.items():
        if found.count:
            action = _action(kind, subset, settings)
            yield f"  {LABELS[kind]}: {found.count:,} ({found.describe()}), {action}"
    if absent := [
        kind for kind, found in subset.problems.items() if not found.count and kind != HELD_OUT
    ]:
        yield f"  none found: {', '.join(absent)}"


def headline_of(line: str) -> str | None:
    """Return what a brief log shows of a report's line: a warning, or what was left out."""
    if removal := re.fullmatch(
        rf"  (.+?): ([\d,]+) \(.*\), removed, see {layout.REMOVED}(.*)", line
    ):
        problem, count, advice = removal.groups()
        return f"Left out: {problem} ({count}){advice}"
    return line.strip() if line.startswith("  warning: ") else None


def _action(kind: str, subset: CleanSubset, settings: PreprocessSettings) -> str:
    is_training = subset.corpus.name == "train"
    if kind not in subset.removed:
        advice = f"; --remove {settings.filter_of(kind)} leaves them out"
        return "kept" + (advice if is_training else "")
    flag = None if is_training and settings.removes(kind) else settings.flag_that_keeps(kind)
    return f"removed, see {layout.REMOVED}" + (f"; {flag} keeps them" if flag else "")


def _samples(corpus: Corpus, sides: Sequence[IndexedSide]) -> Iterator[str]:
    """Yield a few pairs of the first block, quoted so that no character controls a terminal."""
    block = next(corpus.blocks())
    for index in sorted({0, len(block[0]) // 2, len(block[0]) - 1}):
        yield "  sample: {}, line {}".format(*corpus.place(index))
        for side, texts in zip(sides, block, strict=False):
            cut = " ..." if len(texts[index]) > _SAMPLE_CHARACTERS else ""
            yield f"    {side.language or 'text'}: {texts[index][:_SAMPLE_CHARACTERS]!r}{cut}"


def _side_report(
    corpus: Corpus, side: IndexedSide, index: int, settings: PreprocessSettings
) -> Iterator[str]:
    def places_of(sentences: np.ndarray) -> str:
        return corpus.occurrences(sentences, index).describe()

    lengths, label = side.tokens.lengths, side.language or "text"
    total = int(lengths.sum())
    unknown, sentences = side.tokens.occurrences(side.ids == side.dictionary.unk)
    median, high = np.sort(lengths)[[len(lengths) // 2, len(lengths) * 99 // 100]]
    examples = f" ({places_of(sentences)})" if unknown else ""
    yield (
        f"  {label}: {total:,} tokens, end markers included; length median {median}, "
        f"99% {high}, longest {lengths.max()} (line {corpus.place(lengths.argmax())[1]}); "
        f"{unknown / total:.2%} unknown{examples}"
    )
    if unknown > _SUSPECT_UNKNOWN_SHARE * total and _lacks_subwords(side):
        if isinstance(settings, TrainingTextSettings) and not settings.old_text_rules:
            raise InputError(
                f"{unknown / total:.0%} of the tokens are unknown, as the dictionary holds "
                "subwords, but the text is not split into them.",
                "Add --sentencepiece-model or --bpe-codes.",
                corpus.place(0, index)[0],
            )
        yield f"  {label}: the dictionary holds subwords, but the text is not split into them; "
        yield "    add --sentencepiece-model or --bpe-codes"
    special = np.isin(side.ids, [side.dictionary.bos, side.dictionary.pad, side.dictionary.eos])
    special[END] = False
    count, sentences = side.tokens.occurrences(special)
    if count:
        places = places_of(sentences)
        yield f"  {label}: <s>, <pad> or </s> in the text: {count:,} ({places}), read as markers"
    loose = np.array([has_loose_accents(symbol) for symbol in side.tokens.symbols])
    count, sentences = side.tokens.occurrences(loose)
    if count:
        places = places_of(sentences)
        yield f"  {label}: tokens with accents as separate characters: {count:,} ({places}), kept"
        yield f"    They differ from the same words with composed letters. {HOW_TO_COMPOSE}"


def _lacks_subwords(side: IndexedSide) -> bool:
    def has_marks(symbols: list[str]) -> bool:
        return any(s.startswith(WORD_START) or s.endswith("@@") for s in symbols)

    return has_marks(side.dictionary.symbols) and not has_marks(side.tokens.symbols)


def suggest_shapes(source_lengths: np.ndarray, target_lengths: np.ndarray) -> str:
    """Suggest flags for buckets and for packing, a line each, or "" if all pairs are too long.

    Lengths include the end marker.
    """
    lengths = np.stack([source_lengths, target_lengths]).astype(np.int32)
    widths = lengths.max(axis=0)
    usable = widths[widths <= _MAX_POSITIONS]
    if not len(usable):
        return ""
    limit = _length_limit(usable)
    lines = []
    for suggest in (_buckets, _packed):
        flags, fill, longest = suggest(lengths[:, widths <= limit])
        line = f"{flags} fills {fill:.0%} of the padded target tokens"
        if skipped := int((widths > longest).sum()):
            line += f" and skips {skipped:,} of {len(widths):,} pairs as too long"
        lines.append(line)
    return "\n".join(lines)


def _length_limit(widths: np.ndarray) -> int:
    longest = aligned(int(widths.max()))
    usual = aligned(int(np.quantile(widths, 1 - _RARE_SHARE, method="higher")))
    return usual if 2 * usual <= longest else longest


def _shape(length: int) -> str:
    return f"{_rows(length)}x{length}"


def _rows(length: int) -> int:
    return _BATCH_TOKENS // length // ALIGNMENT * ALIGNMENT


def _buckets(lengths: np.ndarray) -> tuple[str, float, int]:
    widths, pairs = np.unique(aligned(lengths.max(axis=0)), return_counts=True)
    before, ends = np.append(0, np.cumsum(pairs)), np.append(0, widths)
    # Entry [first, end] is the bucket for the widths first to end - 1. Its last batch is padded
    # with empty rows.
    members = before[None, :] - before[:, None]
    rows = np.array([1, *map(_rows, widths)])
    padded_tokens = np.ceil(members / rows) * rows * ends
    # A bucket must have fewer rows than the one before it. So of the widths with the same number of
    # rows, only the last may end a bucket.
    may_end = np.append(rows[:-1] != rows[1:], True)
    spans = cheapest_spans(np.where((members > 0) & may_end, padded_tokens, np.inf), _BUCKET_COUNT)
    flags = "--input_shapes " + " ".join(_shape(int(ends[end])) for _, end in spans)
    return flags, lengths[1].sum() / sum(padded_tokens[span] for span in spans), int(widths[-1])


def _packed(lengths: np.ndarray) -> tuple[str, float, int]:
    # A TPU's tiles are 128 wide, so rows are 64 long or a multiple of 128.
    longest = int(lengths.max())
    fitting = [length for length in (64, *range(128, _MAX_POSITIONS + 1, 128)) if length >= longest]
    fills = {}
    for length in fitting[:3]:
        fills[length] = trial_fill(lengths, (length, length))
        if fills[length].max() >= GOOD_FILL:
            break
    best = max(fills, key=lambda length: fills[length].max())
    return f"--pack --input_shapes {_shape(best)}", float(fills[best][1]), best
