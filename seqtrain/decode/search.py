"""Beam search and sampling, over a step function.

The device scores continuations and keeps a few for each sentence; the host does the bookkeeping on
those. Where shapes are free, a finished sentence leaves the batch. Where they are compiled, it
stays as a dead row, and every step is the same graph.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from threading import Event
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from seqtrain.backends.base import Backend
from seqtrain.config.search import SearchOptions
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.ops.reference import Ops

_ANY_TOKEN = -1
"""In place of a forced token, where the choice is free."""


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
    """With the end marker, and without the vocabulary's forced tokens."""
    token_scores: list[float]
    """Natural logs, as is `score`."""
    score: float
    reached_limit: bool = False
    """The length limit ended it, and not the model."""


class StepFunction(Protocol):
    """A model in the middle of decoding B sentences."""

    vocabulary: Vocabulary
    most_steps: int

    def step(self, parents: Tensor, tokens: Tensor) -> Iterable[Tensor]:
        """Extend hypothesis parents[b, k] by tokens[b, k], both [B, K] int64.

        Gives the next token's log-probabilities [B, K, V], in blocks of consecutive sentences.
        """

    def drop(self, holes: Tensor, movers: Tensor, count: int) -> None:
        """Move the sentences in rows `movers` to rows `holes`, and keep the first `count` rows."""


def search(
    steps: StepFunction,
    requests: Sequence[Request],
    options: SearchOptions,
    backend: Backend,
    cancelled: Event | None = None,
) -> list[list[Hypothesis]]:
    """Each request's hypotheses, best first: `options.beam` of them, or all that there are."""
    return _Search(steps, requests, options, backend).run(cancelled or Event())


class _Rules(NamedTuple):
    """What the host knows of each sentence at this step."""

    scores: Tensor
    """[B, K] of the hypotheses so far."""
    banned: Tensor
    """[B, K, any] int64 tokens."""
    forced: Tensor | None
    """[B] int64 tokens or _ANY_TOKEN; None if the choice is free everywhere."""
    draws: Tensor | None
    """[B, K] uniform in (0, 1], when sampling."""

    def rows(self, start: int, count: int) -> "_Rules":
        own = slice(start, start + count)
        forced, draws = (None if part is None else part[own] for part in (self.forced, self.draws))
        return _Rules(self.scores[own], self.banned[own], forced, draws)


class _Search:
    def __init__(
        self,
        steps: StepFunction,
        requests: Sequence[Request],
        options: SearchOptions,
        backend: Backend,
    ) -> None:
        self.steps, self.options, self.backend = steps, options, backend
        self.target = steps.vocabulary.target
        # At the first step, all hypotheses of a sentence are the same one.
        width = options.beam if backend.traces or options.sampling else 1
        self.beams = _Beams(requests, steps.vocabulary, options, width)
        self.generators = [
            np.random.default_rng([options.seed, request.number])
            for request in (requests if options.sampling else ())
        ]

    def run(self, cancelled: Event) -> list[list[Hypothesis]]:
        beams = self.beams
        parents = np.zeros(beams.scores.shape, np.int64)
        tokens = np.full_like(parents, self.steps.vocabulary.start_id)
        while True:
            parents = beams.extend(*self._candidates(parents, tokens))
            alive = beams.alive()
            if not alive.any() or cancelled.is_set():
                return [sorted(ended, key=lambda h: -h.score) for ended in beams.ended]
            if not (self.backend.traces or alive.all()):
                parents = parents[self._drop_finished(alive)]
            tokens = beams.tokens[:, :, -1]

    def _candidates(
        self, parents: np.ndarray, tokens: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rules, found, start = self._rules(), [], 0
        for log_probs in self.steps.step(self._send(parents), self._send(tokens)):
            own_rules = rules.rows(start, len(log_probs))
            found.append(
                _best_candidates(
                    log_probs, own_rules, self.target.unk, self.options, self.backend.ops
                )
            )
            start += len(log_probs)
        scores, places = (torch.cat(blocks) for blocks in zip(*found, strict=True))
        del found, log_probs  # a traced graph would store what is still referred to
        self.backend.mark_step()
        parents, tokens = np.divmod(places.cpu().numpy().astype(np.int64), len(self.target))
        return scores.cpu().numpy(), parents, tokens

    def _rules(self) -> _Rules:
        beams, fixed = self.beams, self.backend.traces
        banned, forced, draws = beams.banned(), beams.forced(), None
        if fixed and self.options.no_repeat_ngram_size:
            missing = self.steps.most_steps + 1 - banned.shape[2]
            banned = np.pad(banned, [(0, 0), (0, 0), (0, missing)], constant_values=self.target.pad)
        if self.options.sampling:
            generators = (self.generators[sentence] for sentence in beams.sentences)
            draws = 1 - np.stack([g.random(self.options.beam, np.float32) for g in generators])
        return _Rules(
            scores=self._send(beams.scores),
            banned=self._send(banned),
            forced=self._send(forced) if fixed or (forced != _ANY_TOKEN).any() else None,
            draws=None if draws is None else self._send(draws),
        )

    def _drop_finished(self, alive: np.ndarray) -> np.ndarray:
        """Fill finished rows from the batch's end, so that few caches move. Gives the rows kept."""
        count = int(alive.sum())
        holes, movers = np.flatnonzero(~alive[:count]), count + np.flatnonzero(alive[count:])
        self.steps.drop(self._send(holes), self._send(movers), count)
        rows = np.arange(count)
        rows[holes] = movers
        self.beams.keep(rows)
        return rows

    def _send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.backend.device)


class _Beams:
    """Row b holds K hypotheses of one sentence, all of one length. A dead one scores -inf."""

    def __init__(
        self,
        requests: Sequence[Request],
        vocabulary: Vocabulary,
        options: SearchOptions,
        width: int,
    ) -> None:
        self._options = options
        self._pad, self._eos = vocabulary.target.pad, vocabulary.target.eos
        self._text_start = len(vocabulary.forced_ids)
        count = len(requests)
        self.ended: list[list[Hypothesis]] = [[] for _ in requests]
        self.sentences = np.arange(count)  # [B] the request that each row serves
        self.tokens = np.zeros((count, width, 0), np.int64)  # [B, K, T]
        self._sums = np.zeros((count, width, 0), np.float32)  # [B, K, T] scores up to each token
        self.scores = np.zeros((count, width), np.float32)  # [B, K]
        if not options.sampling:
            self.scores[:, 1:] = -np.inf  # or all would find the same continuations
        self._longest = np.array([request.longest for request in requests])
        prefixes = [[*vocabulary.forced_ids, *request.prefix] for request in requests]
        self._prefixes = np.full((count, max(map(len, prefixes)) + 1), _ANY_TOKEN)
        for row, prefix in zip(self._prefixes, prefixes, strict=True):
            row[: len(prefix)] = prefix
        self._prefixes[self._prefixes == self._pad] = _ANY_TOKEN  # as in fairseq

    @property
    def length(self) -> int:
        return self.tokens.shape[2]

    def alive(self) -> np.ndarray:
        """[B] bool, True = the sentence goes on."""
        return np.asarray(np.isfinite(self.scores).any(axis=1))

    def forced(self) -> np.ndarray:
        """[B] the only token that may come next, or _ANY_TOKEN."""
        prefix = self._prefixes[self.sentences, min(self.length, self._prefixes.shape[1] - 1)]
        return np.where(self.length >= self._longest[self.sentences], self._eos, prefix)

    def banned(self) -> np.ndarray:
        """[B, K, at most T + 2] tokens that may not come next. Padding never may; it fills up."""
        pad = self._pad
        early = self._eos if self.length < self._text_start + self._options.min_len else pad
        banned = np.broadcast_to(np.array([pad, early]), (*self.scores.shape, 2))
        size = self._options.no_repeat_ngram_size
        if 0 < size <= self.length:
            ngrams = sliding_window_view(self.tokens, size, axis=2)  # [B, K, T - n + 1, n]
            tail = self.tokens[:, :, None, self.length - size + 1 :]
            repeats = np.where((ngrams[..., :-1] == tail).all(axis=3), ngrams[..., -1], pad)
            banned = np.concatenate([banned, repeats], axis=2)
        return np.where(self.forced()[:, None, None] == _ANY_TOKEN, banned, pad)

    def extend(self, scores: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Take a step's candidates, each array [B, C], best first; give the survivors' parents.

        An end marker among the first K candidates ends a hypothesis. The best K others go on.
        """
        beam = self._options.beam
        scores = np.where(np.isfinite(scores), scores, -np.inf)
        ends = (tokens == self._eos) & np.isfinite(scores)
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
        sums = [0.0, *self._sums[row, parent].tolist(), float(total)][self._text_start :]
        power = 0.0 if self._options.unnormalized else self._options.lenpen
        ended.append(
            Hypothesis(
                tokens=[*self.tokens[row, parent, self._text_start :].tolist(), self._eos],
                token_scores=[after - before for before, after in pairwise(sums)],
                score=float(total) / (self.length + 1) ** power,
                reached_limit=bool(self.length >= self._longest[self.sentences[row]]),
            )
        )


def _best_candidates(
    log_probs: Tensor, rules: _Rules, unk: int, options: SearchOptions, ops: Ops
) -> tuple[Tensor, Tensor]:
    """Total scores and places (parent * V + token), both [B, C]. Changes `log_probs` [B, K, V]."""
    log_probs.scatter_(2, rules.banned, -math.inf)
    if options.unkpen:
        log_probs[:, :, unk] -= options.unkpen
    if rules.forced is not None:
        forced = rules.forced[:, None, None]
        others = torch.arange(log_probs.shape[2], device=forced.device) != forced
        log_probs.masked_fill_(others & (forced != _ANY_TOKEN), -math.inf)
    if rules.draws is None:
        # Twice the beam leaves a full beam even if every hypothesis ends.
        return ops.best_continuations(log_probs, rules.scores, 2 * options.beam)
    _, width, size = log_probs.shape
    tokens = _sample(log_probs, rules.draws, options)  # [B, K, 1]
    scores = rules.scores + log_probs.gather(2, tokens)[:, :, 0]
    return scores, tokens[:, :, 0] + torch.arange(width, device=tokens.device) * size


def _sample(log_probs: Tensor, draws: Tensor, options: SearchOptions) -> Tensor:
    """[B, K, 1] one token for each hypothesis."""
    if options.sampling_topp > 0:
        ranked, tokens = log_probs.sort(dim=2, descending=True)
        probabilities = ranked.exp()
        surplus = probabilities.cumsum(2) - probabilities >= options.sampling_topp
        return tokens.gather(2, _draw(ranked.masked_fill(surplus, -math.inf), draws))
    if options.sampling_topk > 0:
        ranked, tokens = log_probs.topk(min(options.sampling_topk, log_probs.shape[2]))
        return tokens.gather(2, _draw(ranked, draws))
    return _draw(log_probs, draws)


def _draw(log_weights: Tensor, draws: Tensor) -> Tensor:
    weights = log_weights.softmax(2)
    # Masked, because a parallel cumsum can round upwards across a token of weight 0.
    running = weights.cumsum(2) * (weights > 0)
    reached = running >= draws[:, :, None] * running.amax(2, keepdim=True)
    return reached.to(torch.int32).argmax(2, keepdim=True)
