"""Learns a SentencePiece model from both sides of the training text."""

import io
import itertools
import logging
import re
from collections.abc import Sequence

import numpy as np

from seqtrain.config.preprocess import DictionaryOptions
from seqtrain.data.codec import Codec
from seqtrain.data.corpus.spool import Corpus
from seqtrain.data.symbols import BOS, EOS, PAD, UNK
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)

_SENTENCE_CHARACTERS = 1000
# A unigram model depends on how its sums are split among threads, so that must not vary.
_THREADS = 8


def learn_sentencepiece(
    corpus: Corpus, word_codecs: Sequence[Codec], options: DictionaryOptions
) -> bytes:
    import sentencepiece

    sentences = _sample(corpus, word_codecs, options.spm_sample_size)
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
            bos_id=BOS,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNK,
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            problem = f"--spm-vocab-size is {size}, but the characters alone need {needed[1]}."
            raise InputError(problem, "Raise it; 8000 suits a small corpus.") from None
        problem = f"SentencePiece could not learn from this text ({error})."
        raise InputError(problem, "Check that it holds sentences.", corpus.files[0]) from None
    return model.getvalue()


def _sample(corpus: Corpus, word_codecs: Sequence[Codec], limit: int) -> list[str]:
    chosen = np.random.RandomState(0).permutation(len(corpus)) < limit // corpus.side_count
    return [
        " ".join(tokens)[:_SENTENCE_CHARACTERS]
        for sides in corpus.select(chosen).blocks()
        for side, codec in zip(sides, word_codecs, strict=True)
        for tokens in codec.encode_all(side)
        if tokens
    ]
