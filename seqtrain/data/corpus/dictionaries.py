"""Chooses the dictionaries of a new data directory: the given ones, or ones built from counts."""

import logging
from collections import Counter
from collections.abc import Sequence

from seqtrain.config.options import flag_of
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.data.corpus.tokens import Tokens
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.subwords import sentencepiece_processor
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)


def given_dictionaries(settings: PreprocessSettings) -> list[Dictionary | None]:
    """For each side that is written, its dictionary, or None if that has to be built."""
    paths = [settings.srcdict, settings.tgtdict]
    if settings.joined_dictionary:
        paths = [settings.srcdict or settings.tgtdict] * 2
    given = [Dictionary.load(path) if path else None for path in paths[: len(settings.languages)]]
    for path, dictionary in zip(paths, given, strict=False):
        if dictionary == Dictionary():
            raise InputError("this dictionary is empty.", "Check the file.", path)
    if None in given and not settings.trainpref:
        flag = "--tgtdict" if given[0] else "--srcdict"
        raise InputError(f"without {flag}, a dictionary is built from --trainpref.", "Give one.")
    _explain_idle_limits(settings, given)
    return given


def _explain_idle_limits(settings: PreprocessSettings, given: list[Dictionary | None]) -> None:
    builds_target = given[1:] == [None] and not settings.joins_dictionaries
    idle = [] if given[0] is None else ["thresholdsrc", "nwordssrc"]
    idle += [] if builds_target else ["thresholdtgt", "nwordstgt"]
    idle += [] if None in given else ["padding_factor"]
    for name in filter(settings.given.__contains__, idle):
        logger.warning(
            "%s has no effect: a given dictionary stays as it is, and a joined one follows the "
            "source's limits",
            flag_of(name),
        )


def build_dictionaries(
    settings: PreprocessSettings,
    given: Sequence[Dictionary | None],
    training: Sequence[Tokens],
    learned_model: bytes | None,
) -> list[Dictionary]:
    limits = [
        (settings.thresholdsrc, settings.nwordssrc, settings.padding_factor),
        (settings.thresholdtgt, settings.nwordstgt, settings.padding_factor),
    ]
    if settings.joins_dictionaries and given[0] is None:
        counts: Counter[str] = Counter()
        for side in training:
            counts.update(side.counts())
        entries = _piece_counts(learned_model, counts) if learned_model else counts
        return [Dictionary.from_counts(entries, *limits[0])] * len(given)
    return [
        dictionary or Dictionary.from_counts(training[side].counts(), *limits[side])
        for side, dictionary in enumerate(given)
    ]


def _piece_counts(model: bytes, counts: Counter[str]) -> dict[str, int]:
    """Every piece gets an entry: new text and sampling use some that the training text did not."""
    processor = sentencepiece_processor(model)
    pieces = map(processor.id_to_piece, range(processor.get_piece_size()))
    return {piece: counts[piece] for piece in pieces if piece.split() == [piece]}
