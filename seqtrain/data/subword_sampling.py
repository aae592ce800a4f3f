"""Subword sampling, which splits the training text again for each epoch.

SentencePiece can sample too, but its generator is per thread and advances with every call. Here
each draw is a hash of the pair and of a character's place in its word. So a word that both sides of
a pair hold is split alike on both. With independent draws, a small model never learns to copy.

"""

import dataclasses
import itertools
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from seqtrain.config.data import SubwordSamplingOptions
from seqtrain.data.dataset import Dataset, FlatSentences, Sentences, starts_of
from seqtrain.data.draws import epoch_key, mixed, uniform
from seqtrain.errors import InputError
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.tokenizer import WORD_START, Tokenizer
from seqtrain.text.vocabulary import Vocabulary

_CHUNK_SENTENCES = 1024
_NONE = -1
"""The id that means no piece."""


def resampled(
    dataset: Dataset, vocabulary: Vocabulary, options: SubwordSamplingOptions, seed: int, epoch: int
) -> Dataset:
    """Resample the subwords, as a pure function of seed, epoch, sentence and sentence number."""
    if not options.samples_subwords:
        return dataset
    key = epoch_key(seed, epoch)
    alpha = options.sentencepiece_alpha
    splitter = _Splitter(vocabulary.source, vocabulary.source_tokenizer, alpha, vocabulary.tags)
    source, target = splitter.resample(dataset.source, key), None
    if dataset.target is not None:
        splitter = _Splitter(vocabulary.target, vocabulary.target_tokenizer, alpha)
        target = splitter.resample(dataset.target, key)
    return dataclasses.replace(
        dataset, source=source, target=target, original=dataset.original or dataset
    )


class _Splitter:
    """Turns tokens into characters, samples a new split of each word, and returns token ids."""

    def __init__(
        self,
        dictionary: Dictionary,
        tokenizer: Tokenizer,
        alpha: float | None,
        tags: tuple[str, ...] = (),
    ) -> None:
        if tokenizer.sentencepiece_model is None:
            raise InputError(
                "subword sampling needs the data's SentencePiece model, and there is none.",
                "Preprocess with --spm-vocab-size or --sentencepiece-model, or copy the model "
                "into the data directory as sentencepiece.model.",
            )
        model = _PieceModel.parse(tokenizer.sentencepiece_model)
        self._sampler: _BpeDropout | _UnigramSampler
        if not model.is_bpe:
            self._sampler = _UnigramSampler(model, 0.2 if alpha is None else alpha)
        elif alpha is not None and alpha > 1:
            raise InputError(f"--sentencepiece-alpha is {alpha}, but for BPE it is at most 1.")
        else:
            self._sampler = _BpeDropout(model, 0.1 if alpha is None else alpha)
        ids, symbols = model.ids, dictionary.symbols
        # Markers, tags, unknown words, bytes and user-defined symbols stay as they are.
        pieces = ids.keys() - tags
        spellings = [
            [ids[c] for c in s] if s in pieces and ids.keys() >= {*s} else [] for s in symbols
        ]
        self._fixed = np.array([not spelling for spelling in spellings])
        self._starts_word = np.array([symbol.startswith(WORD_START) for symbol in symbols])
        self._spellings = FlatSentences(
            np.fromiter(itertools.chain.from_iterable(spellings), np.int64),
            np.array([len(spelling) for spelling in spellings]),
        )
        self._id_of_piece = np.array(
            [dictionary.index(p) if p in dictionary else _NONE for p in ids]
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
        # Each token gets one cell per character, and a fixed token gets a single cell.
        ids, fixed = usual.ids, self._fixed[usual.ids]
        widths = np.maximum(1, self._spellings.lengths[ids])
        cells = np.full(widths.sum(), _NONE)
        cells[starts_of(widths)] = ids
        sentence_widths = np.add.reduceat(widths, usual.starts)
        if not fixed.all():
            opens_word = (self._starts_word[ids] | np.append(True, fixed[:-1]))[~fixed]
            word = np.repeat(np.cumsum(opens_word) - 1, widths[~fixed])
            free = np.flatnonzero(np.repeat(~fixed, widths))
            depth = np.arange(len(word)) - _groups(word)[0][word]
            cell_keys = mixed(np.repeat(keys, sentence_widths)[free], depth)
            pieces = self._sampler.split(_Words(self._spellings.gather(ids), word, cell_keys))
            sampled = np.where(pieces == _NONE, _NONE, self._id_of_piece[pieces])
            # A word keeps its usual split if the dictionary lacks one of its sampled pieces.
            usable = ~np.isin(word, word[(pieces != _NONE) & (sampled == _NONE)])
            cells[free[usable]] = sampled[usable]
        filled = cells != _NONE
        lengths = np.add.reduceat(filled, starts_of(sentence_widths), dtype=np.int64)
        return FlatSentences(cells[filled], lengths)


@dataclass(frozen=True)
class _Words:
    """Words that are concatenated, with C characters in all."""

    characters: np.ndarray  # [C]: each character's id as a piece
    word: np.ndarray  # [C]: the number of each character's word, ascending from 0
    keys: np.ndarray  # [C] uint64


@dataclass(frozen=True)
class _PieceModel:
    """The ordinary pieces of a SentencePiece model, without control, byte or user symbols."""

    ids: dict[str, int]
    scores: np.ndarray
    is_bpe: bool

    @classmethod
    def parse(cls, model: bytes) -> "_PieceModel":
        """Parse the protobuf, as the processor shows neither the model type nor piece types."""
        messages = import_module("sentencepiece.sentencepiece_model_pb2")
        proto = messages.ModelProto.FromString(model)
        scores = {p.piece: p.score for p in proto.pieces if p.type == p.NORMAL}
        is_bpe = proto.trainer_spec.model_type == messages.TrainerSpec.BPE
        ids = {piece: index for index, piece in enumerate(scores)}
        return cls(ids, np.array(list(scores.values())), is_bpe)


class _PairTable:
    """A vectorised lookup from pairs of ids to values. A missing pair gives _NONE."""

    def __init__(self, entries: dict[tuple[int, int], int]) -> None:
        rows = sorted((first << 32 | second, value) for (first, second), value in entries.items())
        self._keys, self._values = np.array([*rows, (2**62, _NONE)], np.int64).T.copy()

    def get(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        keys = first << 32 | second
        positions = np.searchsorted(self._keys, keys)
        return np.where(self._keys[positions] == keys, self._values[positions], _NONE)


def _groups(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each run of equal values starts, and the index of each value's run."""
    starts = np.diff(values, prepend=values[:1] - 1) != 0
    return np.flatnonzero(starts), np.cumsum(starts) - 1


class _BpeDropout:
    """Merges the best adjacent pair until none is left, skipping each with probability `alpha`."""

    def __init__(self, model: _PieceModel, alpha: float) -> None:
        ids = model.ids
        self._merges = _PairTable(
            {
                (ids[piece[:cut]], ids[piece[cut:]]): index
                for piece, index in ids.items()
                for cut in range(1, len(piece))
                if piece[:cut] in ids and piece[cut:] in ids
            }
        )
        self._ranks, self._alpha = np.unique(-model.scores, return_inverse=True)[1], alpha

    def split(self, words: _Words) -> np.ndarray:
        """Return the piece that starts at each character, or _NONE, as [C]."""
        pieces, never = words.characters.copy(), np.iinfo(np.int64).max
        live = np.arange(len(pieces))  # the piece starts in words that may still merge
        while len(live):
            firsts, group = _groups(words.word[live])
            pairs = np.flatnonzero(group[1:] == group[:-1])
            left, right = live[pairs], live[pairs + 1]
            merged = np.full(len(live), _NONE)
            merged[pairs] = self._merges.get(pieces[left], pieces[right])
            skipped = uniform(words.keys[right], merged[pairs] << 32 | right - left) < self._alpha
            merged[pairs[skipped]] = _NONE
            order = np.where(
                merged == _NONE, never, self._ranks[merged] << 32 | np.arange(len(live))
            )
            best = np.minimum.reduceat(order, firsts)
            winners = best[best != never] & 0xFFFFFFFF
            pieces[live[winners]], pieces[live[winners + 1]] = merged[winners], _NONE
            live = live[(best != never)[group] & (pieces[live] != _NONE)]
        return pieces


class _UnigramSampler:
    """Samples a word's splits in proportion to their probability to the power `alpha`."""

    def __init__(self, model: _PieceModel, alpha: float) -> None:
        ids, nodes, steps = model.ids, {"": 0}, {}
        for piece in filter(lambda piece: ids.keys() >= set(piece), ids):
            for end in range(1, len(piece) + 1):
                node = nodes.setdefault(piece[:end], len(nodes))
                steps[nodes[piece[: end - 1]], ids[piece[end - 1]]] = node
        self._trie, self._weights = _PairTable(steps), alpha * model.scores
        self._piece_at_node = np.array([ids.get(prefix, _NONE) for prefix in nodes])

    def split(self, words: _Words) -> np.ndarray:
        """Return the piece that starts at each character, or _NONE, as [C]."""
        firsts, _ = _groups(words.word)
        depth = np.arange(len(words.word)) - firsts[words.word]  # [C]: the position in the word
        start, last, piece = self._edges(words, depth)
        # For each character, find the log weight of all splits that end on it, and draw one edge.
        total, drawn = np.zeros(len(depth)), np.zeros(len(depth), np.int64)
        gumbel = -np.log(-np.log(uniform(words.keys[start], piece)))
        for edges in np.split(np.arange(len(last)), _groups(depth[last])[0][1:]):
            before = np.where(depth[start[edges]] > 0, total[start[edges] - 1], 0)
            weight = before + self._weights[piece[edges]]
            heads, group = _groups(last[edges])
            total[last[edges[heads]]] = np.logaddexp.reduceat(weight, heads)
            weight += gumbel[edges]
            winners = edges[weight == np.maximum.reduceat(weight, heads)[group]]
            drawn[last[winners]] = winners
        pieces = np.full(len(depth), _NONE)
        ends = np.append(firsts[1:], len(depth)) - 1
        while len(ends):
            starts = start[drawn[ends]]
            pieces[starts] = piece[drawn[ends]]
            ends = starts[depth[starts] > 0] - 1
        return pieces

    def _edges(self, words: _Words, depth: np.ndarray) -> np.ndarray:
        """Return the first character, last character and id of each piece in the words, as [3, E].

        The edges are sorted by the position within the word at which they end.
        """
        start = last = np.arange(len(depth))
        node, found = np.zeros(len(depth), np.int64), []
        continues = np.append(depth[1:] > 0, False)
        while len(start):
            node = self._trie.get(node, words.characters[last])
            piece = np.where(node == _NONE, _NONE, self._piece_at_node[node])
            found.append(np.stack([start, last, piece])[:, piece != _NONE])
            more = (node != _NONE) & continues[last]
            start, last, node = start[more], last[more] + 1, node[more]
        edges = np.concatenate(found, axis=1)
        return edges[:, np.argsort(depth[edges[1]] << 32 | edges[1], kind="stable")]
