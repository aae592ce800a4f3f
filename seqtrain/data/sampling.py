"""Subword sampling: the training text, split anew for each epoch."""

import dataclasses
import itertools

import numpy as np

from seqtrain.config.codec import SubwordSamplingOptions
from seqtrain.data.codec import Codec
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.lattices import NONE, BpeDropout, PieceModel, UnigramSampler, Words, mixed
from seqtrain.data.sentences import FlatSentences, Pairs, Sentences, spans, starts_of
from seqtrain.data.subwords import WORD_START
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError

_CHUNK_SENTENCES = 1024


def resampled(
    pairs: Pairs, vocabulary: Vocabulary, options: SubwordSamplingOptions, seed: int, epoch: int
) -> Pairs:
    """Each split is a pure function of seed, epoch, and the sentence with its number."""
    if not options.samples_subwords:
        return pairs
    key = mixed(mixed(np.zeros(1, np.uint64), seed % 2**63), epoch)
    alpha = options.sentencepiece_alpha
    splitter = _Splitter(vocabulary.source, vocabulary.source_codec, alpha)
    source, target = splitter.resample(pairs.source, mixed(key, 0)), None
    if pairs.target is not None:
        splitter = _Splitter(vocabulary.target, vocabulary.target_codec, alpha)
        target = splitter.resample(pairs.target, mixed(key, 1))
    return dataclasses.replace(pairs, source=source, target=target)


class _Splitter:
    """Spells tokens out, has their words split again, and returns to the dictionary's ids."""

    def __init__(self, dictionary: Dictionary, codec: Codec, alpha: float | None) -> None:
        if codec.sentencepiece_model is None:
            raise InputError(
                "subword sampling needs the data's SentencePiece model, and there is none.",
                "Preprocess with --spm-vocab-size or --sentencepiece-model, or copy the model "
                "into the data directory as sentencepiece.model.",
            )
        model = PieceModel.parse(codec.sentencepiece_model)
        self._sampler: BpeDropout | UnigramSampler
        if not model.is_bpe:
            self._sampler = UnigramSampler(model, 0.2 if alpha is None else alpha)
        elif alpha is not None and alpha > 1:
            raise InputError(f"--sentencepiece-alpha is {alpha}, but for BPE it is at most 1.")
        else:
            self._sampler = BpeDropout(model, 0.1 if alpha is None else alpha)
        ids, symbols = model.ids, dictionary.symbols
        # Markers, unknown words, bytes and user-defined symbols stay as they are.
        spellings = [[ids[c] for c in s] if ids.keys() >= {s, *s} else [] for s in symbols]
        self._fixed = np.array([not spelling for spelling in spellings])
        self._starts_word = np.array([symbol.startswith(WORD_START) for symbol in symbols])
        self._spellings = FlatSentences(
            np.fromiter(itertools.chain.from_iterable(spellings), np.int64),
            np.array([len(spelling) for spelling in spellings]),
        )
        self._id_of_piece = np.array(
            [dictionary.index(p) if p in dictionary else NONE for p in ids]
        )
        self._dtype = np.min_scalar_type(len(dictionary))

    def resample(self, sentences: Sentences, key: np.ndarray) -> Sentences:
        ids, lengths = [np.zeros(0, self._dtype)], [np.zeros(0, np.int64)]
        for first in range(0, len(sentences), _CHUNK_SENTENCES):
            indices = np.arange(first, min(len(sentences), first + _CHUNK_SENTENCES))
            usual = FlatSentences(sentences.gather(indices), sentences.lengths[indices])
            sampled = self._sample(usual, mixed(key, indices))
            ids.append(sampled.ids.astype(self._dtype))
            lengths.append(sampled.lengths)
        return FlatSentences(np.concatenate(ids), np.concatenate(lengths))

    def _sample(self, usual: FlatSentences, keys: np.ndarray) -> FlatSentences:
        # Each token gets one slot for each character, and a fixed token a single slot.
        ids, fixed = usual.ids, self._fixed[usual.ids]
        widths = np.maximum(1, self._spellings.lengths[ids])
        slots = np.full(widths.sum(), NONE)
        slots[starts_of(widths)] = ids
        sentence_widths = np.add.reduceat(widths, usual.starts)
        if not fixed.all():
            opens_word = (self._starts_word[ids] | np.append(True, fixed[:-1]))[~fixed]
            word = np.repeat(np.cumsum(opens_word) - 1, widths[~fixed])
            free = np.flatnonzero(np.repeat(~fixed, widths))
            places = spans(np.zeros_like(sentence_widths), sentence_widths)
            slot_keys = mixed(np.repeat(keys, sentence_widths), places)
            pieces = self._sampler.split(Words(self._spellings.gather(ids), word, slot_keys[free]))
            sampled = np.where(pieces == NONE, NONE, self._id_of_piece[pieces])
            # A word keeps its usual split if the dictionary lacks one of its sampled pieces.
            usable = ~np.isin(word, word[(pieces != NONE) & (sampled == NONE)])
            slots[free[usable]] = sampled[usable]
        filled = slots != NONE
        lengths = np.add.reduceat(filled, starts_of(sentence_widths), dtype=np.int64)
        return FlatSentences(slots[filled], lengths)
