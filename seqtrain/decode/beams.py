"""The host's record of a search: the live hypotheses, and those that have ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqtrain.config.search import SearchOptions
from seqtrain.data.dictionary import EOS, PAD


@dataclass(frozen=True)
class Request:
    """What is asked for one sentence."""

    number: int
    """The sentence's place in the input, from which sampling draws."""
    longest: int
    """The most tokens before the end marker."""
    prefix: Sequence[int] = ()


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    """With the end marker."""
    token_scores: list[float]
    """Natural logs, as is `score`."""
    score: float


class Beams:
    """Row b holds K hypotheses of one sentence, all of one length. A dead one scores -inf."""

    def __init__(self, requests: Sequence[Request], options: SearchOptions, width: int) -> None:
        self._options = options
        count = len(requests)
        self.ended: list[list[Hypothesis]] = [[] for _ in requests]
        self.sentences = np.arange(count)  # [B] the request that each row serves
        self.tokens = np.zeros((count, width, 0), np.int64)  # [B, K, T]
        self._sums = np.zeros((count, width, 0), np.float32)  # [B, K, T] scores up to each token
        self.scores = np.zeros((count, width), np.float32)  # [B, K]
        if not options.sampling:
            self.scores[:, 1:] = -np.inf  # or all would find the same continuations
        self._longest = np.array([request.longest for request in requests])
        self._prefixes = np.full((count, max(len(r.prefix) for r in requests) + 1), PAD)
        for row, request in zip(self._prefixes, requests, strict=True):
            row[: len(request.prefix)] = request.prefix

    @property
    def length(self) -> int:
        return self.tokens.shape[2]

    def alive(self) -> np.ndarray:
        """[B] bool, True = the sentence goes on."""
        return np.asarray(np.isfinite(self.scores).any(axis=1))

    def forced(self) -> np.ndarray:
        """[B] the only token that may come next; PAD where the choice is free."""
        prefix = self._prefixes[self.sentences, min(self.length, self._prefixes.shape[1] - 1)]
        return np.where(self.length >= self._longest[self.sentences], EOS, prefix)

    def banned(self) -> np.ndarray:
        """[B, K, at most T + 2] tokens that may not come next. PAD never may, and fills up."""
        early = EOS if self.length < self._options.min_len else PAD
        banned = np.broadcast_to(np.array([PAD, early]), (*self.scores.shape, 2))
        size = self._options.no_repeat_ngram_size
        if 0 < size <= self.length:
            ngrams = sliding_window_view(self.tokens, size, axis=2)  # [B, K, T - n + 1, n]
            tail = self.tokens[:, :, None, self.length - size + 1 :]
            repeats = np.where((ngrams[..., :-1] == tail).all(axis=3), ngrams[..., -1], PAD)
            banned = np.concatenate([banned, repeats], axis=2)
        return np.where(self.forced()[:, None, None] == PAD, banned, PAD)

    def extend(self, scores: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Take a step's candidates, each array [B, C], best first; give the survivors' parents.

        An end marker among the first K candidates ends a hypothesis. The best K others go on.
        """
        beam = self._options.beam
        scores = np.where(np.isfinite(scores), scores, -np.inf)
        ends = (tokens == EOS) & np.isfinite(scores)
        for row, column in zip(*np.nonzero(ends[:, :beam]), strict=True):
            self._end(row, parents[row, column], scores[row, column])
        scores[ends] = -np.inf
        full = [len(self.ended[sentence]) == beam for sentence in self.sentences]
        scores[full] = -np.inf

        rows = np.arange(len(scores))[:, None]
        survivors = np.argsort(ends, axis=1, kind="stable")[:, :beam]
        self.scores, parents, tokens = (a[rows, survivors] for a in (scores, parents, tokens))
        self.tokens = np.concatenate([self.tokens[rows, parents], tokens[..., None]], axis=2)
        self._sums = np.concatenate([self._sums[rows, parents], self.scores[..., None]], axis=2)
        return parents

    def keep(self, rows: np.ndarray) -> None:
        self.sentences, self.scores = self.sentences[rows], self.scores[rows]
        self.tokens, self._sums = self.tokens[rows], self._sums[rows]

    def _end(self, row: int, parent: int, total: float) -> None:
        ended = self.ended[self.sentences[row]]
        if len(ended) == self._options.beam:
            return
        sums = [0.0, *self._sums[row, parent].tolist(), float(total)]
        power = 0.0 if self._options.unnormalized else self._options.lenpen
        ended.append(
            Hypothesis(
                tokens=[*self.tokens[row, parent].tolist(), EOS],
                token_scores=[after - before for before, after in pairwise(sums)],
                score=float(total) / (self.length + 1) ** power,
            )
        )
