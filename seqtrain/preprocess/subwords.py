"""Learns SentencePiece models whose decoding restores the text as it was written.

All rules are stored in the model, so any program that loads it splits and joins text as we do.
"""

import io
import itertools
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from seqtrain.config.preprocess import DictionaryOptions
from seqtrain.errors import InputError
from seqtrain.io.text import BYTE_ORDER_MARK, composed
from seqtrain.preprocess.corpus import Corpus
from seqtrain.text.dictionary import FAIRSEQ_IDS
from seqtrain.text.tokenizer import (
    BYTE_OF_PIECE,
    LEARNED_PREFIX,
    WORD_START,
    SentencePiece,
    Tokenizer,
)

logger = logging.getLogger(__name__)

_SENTENCE_CHARACTERS = 1000
_LANGUAGE_TEMPERATURE = 2
"""A language's share of the training sample is proportional to this root of its size."""
# A unigram model depends on how its sums are split among threads, so the count is fixed.
_THREADS = 8
_ERRORS_ONLY = 2
# SentencePiece writes a space as U+2581, so that character is escaped with two noncharacters.
_ESCAPES = {WORD_START: "\ufdd0\ufdd1", "\ufdd0": "\ufdd0\ufdd0"}
_CUSTOM_RULES = ("nfc", "identity")
# All white space and all composable letters lie in Unicode's first two planes.
_CODE_POINTS = range(0x20000)


def learn_sentencepiece(
    corpus: Corpus, word_tokenizers: Sequence[Tokenizer], options: DictionaryOptions
) -> list[Tokenizer]:
    """Return each side's tokenizer, with the learned model after its word tokenizer."""
    sides = range(corpus.side_count)
    tokenizers = []
    for group in [[side] for side in sides] if options.spm_per_language else [list(sides)]:
        sentences = sample_sentences(corpus, word_tokenizers, group, options.spm_sample_size)
        model = _learn(sentences, options, corpus.files[0])
        tokenizers += [Tokenizer(word_tokenizers[side].words, model) for side in group]
    return tokenizers


def learn_multilingual(
    corpora: Sequence[Corpus],
    directions: Sequence[Sequence[str]],
    word_tokenizers: Mapping[str, Tokenizer],
    options: DictionaryOptions,
) -> SentencePiece:
    """Learn one model from each language's distinct sentences, upsampling small languages."""
    sides: dict[str, list[tuple[Corpus, int]]] = defaultdict(list)
    for corpus, direction in zip(corpora, directions, strict=True):
        for side, language in enumerate(direction):
            sides[language].append((corpus, side))
    distinct = {
        language: np.sort(np.unique(_hashes(language_sides), return_index=True)[1])
        for language, language_sides in sides.items()
    }
    sizes = np.array(list(map(len, distinct.values())))
    counts = sizes.max() * (sizes / sizes.max()) ** (1 / _LANGUAGE_TEMPERATURE)
    counts *= min(1, options.spm_sample_size / counts.sum())
    sentences, rng = [], np.random.RandomState(0)
    for (language, language_sides), count in zip(
        sides.items(), np.ceil(counts).astype(int), strict=True
    ):
        chosen = np.resize(rng.permutation(distinct[language]), count)
        ends = np.cumsum([len(corpus) for corpus, _ in language_sides])
        repeats = np.split(np.bincount(chosen, minlength=ends[-1]), ends[:-1])
        for (corpus, side), times in zip(language_sides, repeats, strict=True):
            blocks = corpus.select(times > 0).blocks() if times.any() else ()
            lines = (line for block in blocks for line in block[side])
            for line, n in zip(lines, times[times > 0].tolist(), strict=True):
                sentences += [
                    " ".join(word_tokenizers[language].encode(line))[:_SENTENCE_CHARACTERS]
                ] * n
    return _learn(sentences, options, corpora[0].files[0])


def _hashes(sides: Sequence[tuple[Corpus, int]]) -> np.ndarray:
    return np.concatenate([corpus.measures["hash"][:, side] for corpus, side in sides])


def sample_sentences(
    corpus: Corpus, word_tokenizers: Sequence[Tokenizer], sides: Sequence[int], limit: int
) -> list[str]:
    chosen = np.random.RandomState(0).permutation(len(corpus)) < limit // len(sides)
    return [
        " ".join(tokens)[:_SENTENCE_CHARACTERS]
        for block in corpus.select(chosen).blocks()
        for side in sides
        for tokens in word_tokenizers[side].encode_all(block[side])
        if tokens
    ]


def _learn(sentences: list[str], options: DictionaryOptions, path: str) -> SentencePiece:
    size = options.spm_vocab_size or 0
    logger.info(
        "learning %d %s pieces from %d sentences", size, options.spm_model_type, len(sentences)
    )
    alphabet = set(itertools.chain.from_iterable(sentences))
    # Rare characters are left without a piece only if they would crowd out the subwords.
    coverage = 1.0 if len(alphabet) <= max(256, size // 2) else 0.9995
    try:
        return _train(sentences, size, coverage, options, path)
    except _TooFewPieces as error:
        # Without NFKC, more characters stay distinct. If only those make the size too small, raise
        # it.
        kept_apart = alphabet if options.spm_normalization in _CUSTOM_RULES else ()
        if error.needed <= size + sum(map(_is_changed_by_nfkc, kept_apart)):
            return _train(sentences, error.needed, coverage, options, path)
        problem = f"--spm-vocab-size is {size}, but the characters alone need {error.needed}."
        raise InputError(problem, "Raise it; 8000 suits a small corpus.") from None


class _TooFewPieces(Exception):
    def __init__(self, needed: int) -> None:
        self.needed = needed


def _is_changed_by_nfkc(character: str) -> bool:
    """SentencePiece's NFKC also deletes control and format characters."""
    return not (unicodedata.is_normalized("NFKC", character) and character.isprintable())


def _train(
    sentences: list[str], size: int, coverage: float, options: DictionaryOptions, path: str
) -> SentencePiece:
    """Train a model. Byte pieces and user symbols are added to `size`, and displace no subword."""
    import sentencepiece

    extra, rule = len(options.spm_symbols), options.spm_normalization
    settings: dict[str, Any] = {"user_defined_symbols": options.spm_symbols} if extra else {}
    if not options.no_spm_byte_fallback:
        extra += len(BYTE_OF_PIECE)
        settings["byte_fallback"] = True
    if rule in _CUSTOM_RULES:
        settings["normalizer"] = _normalizer(composes=rule == "nfc")
        # A dictionary file cannot hold a piece that starts with a byte order mark, so the mark is
        # left to the byte pieces.
        sentences = [sentence.replace(BYTE_ORDER_MARK, " ") for sentence in sentences]
    else:
        settings["normalization_rule_name"] = rule
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=options.spm_model_type,
            vocab_size=size + extra,
            hard_vocab_limit=False,  # A small corpus gets as many pieces as it can fill.
            character_coverage=coverage,
            bos_id=FAIRSEQ_IDS.bos,
            pad_id=FAIRSEQ_IDS.pad,
            eos_id=FAIRSEQ_IDS.eos,
            unk_id=FAIRSEQ_IDS.unk,
            num_threads=_THREADS,
            minloglevel=_ERRORS_ONLY,
            **settings,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise _TooFewPieces(int(needed[1]) - extra) from None
        problem = f"SentencePiece could not learn from this text ({error})."
        raise InputError(problem, "Check that it holds sentences.", path) from None
    proto = SentencePiece(model.getvalue()).proto()
    if not options.no_spm_byte_fallback:
        proto.normalizer_spec.name = LEARNED_PREFIX + rule
    if rule in _CUSTOM_RULES:
        unescape = _compiled({escape: text for text, escape in _ESCAPES.items()}, splits=False)
        proto.denormalizer_spec.ParseFromString(unescape.serialized_normalizer_spec())
    return SentencePiece(proto.SerializeToString())


@cache
def _normalizer(*, composes: bool) -> Any:
    """Return a normalizer that treats the same characters as white space as `str.split` does."""
    spaces = {c: " " for c in map(chr, _CODE_POINTS) if c.isspace() and c != " "}
    return _compiled(spaces | _ESCAPES | dict(_compositions() if composes else ()), splits=True)


def _compiled(replacements: dict[str, str], *, splits: bool) -> Any:
    import sentencepiece

    sentencepiece.set_min_log_level(_ERRORS_ONLY)
    return sentencepiece.SentencePieceNormalizer(
        norm_map=list(replacements.items()),
        add_dummy_prefix=splits,
        escape_whitespaces=splits,
        remove_extra_whitespaces=splits,
    )


def _compositions() -> Iterator[tuple[str, str]]:
    """Yield each decomposed spelling of a letter, with the composed letter.

    Full NFC would also replace or split single characters, such as U+F900 and U+095B.
    """
    for letter in map(chr, _CODE_POINTS):
        base, *marks = list(unicodedata.normalize("NFD", letter))
        for order in itertools.permutations(marks):
            for joined in range(len(order)):
                spelling = composed(base + "".join(order[:joined])) + "".join(order[joined:])
                if composed(spelling) == letter:
                    yield spelling, letter
