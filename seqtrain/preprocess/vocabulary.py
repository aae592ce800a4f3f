"""Learns the subword model and builds the dictionaries of a new data directory."""

import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from seqtrain.config.options import flag_of
from seqtrain.config.preprocess import DictionaryOptions, PreprocessSettings
from seqtrain.data.dictionary import FAIRSEQ_IDS, Dictionary
from seqtrain.data.tokenizer import SentencePiece, Tokenizer
from seqtrain.errors import InputError
from seqtrain.preprocess.corpus import Corpus
from seqtrain.preprocess.tokens import Tokens

logger = logging.getLogger(__name__)

_SENTENCE_CHARACTERS = 1000
# A unigram model depends on how its sums are split among threads, so that must not vary.
_THREADS = 8


def learn_sentencepiece(
    corpus: Corpus, word_tokenizers: Sequence[Tokenizer], options: DictionaryOptions
) -> SentencePiece:
    import sentencepiece

    sentences = _sample(corpus, word_tokenizers, options.spm_sample_size)
    size = options.spm_vocab_size or 0
    logger.info(
        "learning %d %s pieces from %d sentences", size, options.spm_model_type, len(sentences)
    )
    alphabet = set(itertools.chain.from_iterable(sentences))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=options.spm_model_type,
            vocab_size=size,
            hard_vocab_limit=False,  # a small corpus gets as many pieces as it can fill
            # Rare characters are left out only where they would crowd out the subwords.
            character_coverage=1.0 if len(alphabet) <= max(256, size // 2) else 0.9995,
            bos_id=FAIRSEQ_IDS.bos,
            pad_id=FAIRSEQ_IDS.pad,
            eos_id=FAIRSEQ_IDS.eos,
            unk_id=FAIRSEQ_IDS.unk,
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            problem = f"--spm-vocab-size is {size}, but the characters alone need {needed[1]}."
            raise InputError(problem, "Raise it; 8000 suits a small corpus.") from None
        problem = f"SentencePiece could not learn from this text ({error})."
        raise InputError(problem, "Check that it holds sentences.", corpus.files[0]) from None
    return SentencePiece(model.getvalue())


def _sample(corpus: Corpus, word_tokenizers: Sequence[Tokenizer], limit: int) -> list[str]:
    chosen = np.random.RandomState(0).permutation(len(corpus)) < limit // corpus.side_count
    return [
        " ".join(tokens)[:_SENTENCE_CHARACTERS]
        for sides in corpus.select(chosen).blocks()
        for side, tokenizer in zip(sides, word_tokenizers, strict=True)
        for tokens in tokenizer.encode_all(side)
        if tokens
    ]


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
    _warn_of_unused_limits(settings, given)
    return given


def _warn_of_unused_limits(settings: PreprocessSettings, given: list[Dictionary | None]) -> None:
    builds_target = given[1:] == [None] and not settings.joins_dictionaries
    unused = [] if given[0] is None else ["thresholdsrc", "nwordssrc"]
    unused += [] if builds_target else ["thresholdtgt", "nwordstgt"]
    unused += [] if None in given else ["padding_factor"]
    for name in filter(settings.given.__contains__, unused):
        logger.warning(
            "%s has no effect: a given dictionary stays as it is, and a joined one follows the "
            "source's limits",
            flag_of(name),
        )


def build_dictionaries(
    settings: PreprocessSettings,
    given: Sequence[Dictionary | None],
    training: Sequence[Tokens],
    learned_model: SentencePiece | None,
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


def _piece_counts(model: SentencePiece, counts: Counter[str]) -> dict[str, int]:
    """Every piece gets an entry: new text and sampling use some that the training text did not."""
    return {piece: counts[piece] for piece in model.pieces() if piece.split() == [piece]}
