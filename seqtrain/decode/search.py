"""Beam search and sampling, over a step function.

The device scores continuations and keeps a few for each sentence; the host does the bookkeeping on
those. Where shapes are free, a finished sentence leaves the batch. Where they are compiled, it
stays as a dead row, and every step is the same graph.
"""

import math
from collections.abc import Iterable, Sequence
from threading import Event
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from seqtrain.backends.base import Backend
from seqtrain.config.search import SearchOptions
from seqtrain.data.dictionary import EOS, PAD, UNK
from seqtrain.decode.beams import Beams, Hypothesis, Request
from seqtrain.ops.reference import Ops


class Rules(NamedTuple):
    """What the host knows of each sentence at this step."""

    scores: Tensor
    """[B, K] of the hypotheses so far."""
    banned: Tensor
    """[B, K, any] int64 tokens."""
    forced: Tensor | None
    """[B] int64, PAD where the choice is free; None if it is free everywhere."""
    draws: Tensor | None
    """[B, K] uniform in (0, 1], when sampling."""

    def rows(self, start: int, count: int) -> "Rules":
        own = slice(start, start + count)
        forced, draws = (None if part is None else part[own] for part in (self.forced, self.draws))
        return Rules(self.scores[own], self.banned[own], forced, draws)


def candidates(
    log_probs: Tensor, rules: Rules, options: SearchOptions, ops: Ops
) -> tuple[Tensor, Tensor]:
    """Total scores, and places (parent * V + token), both [B, C]. Spoils `log_probs` [B, K, V]."""
    log_probs.scatter_(2, rules.banned, -math.inf)
    if options.unkpen:
        log_probs[:, :, UNK] -= options.unkpen
    if rules.forced is not None:
        forced = rules.forced[:, None, None]
        others = torch.arange(log_probs.shape[2], device=forced.device) != forced
        log_probs.masked_fill_(others & (forced != PAD), -math.inf)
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


class Steps(Protocol):
    """A model in the middle of decoding B sentences."""

    vocabulary_size: int
    most_steps: int

    def step(self, parents: Tensor, tokens: Tensor) -> Iterable[Tensor]:
        """Extend hypothesis parents[b, k] by tokens[b, k], both [B, K] int64.

        Gives the next token's log-probabilities [B, K, V], in blocks of consecutive sentences.
        """

    def drop(self, holes: Tensor, movers: Tensor, count: int) -> None:
        """Move the sentences in rows `movers` to rows `holes`, and keep the first `count` rows."""


def search(
    steps: Steps,
    requests: Sequence[Request],
    options: SearchOptions,
    backend: Backend,
    abandoned: Event | None = None,
) -> list[list[Hypothesis]]:
    """Each request's hypotheses, best first: `options.beam` of them, or all that there are."""
    return _Search(steps, requests, options, backend).run(abandoned or Event())


class _Search:
    def __init__(
        self, steps: Steps, requests: Sequence[Request], options: SearchOptions, backend: Backend
    ) -> None:
        self.steps, self.options, self.backend = steps, options, backend
        # At the first step, all hypotheses of a sentence are the same one.
        width = options.beam if backend.traces or options.sampling else 1
        self.beams = Beams(requests, options, width)
        self.generators = [
            np.random.default_rng([options.seed, request.number])
            for request in (requests if options.sampling else ())
        ]

    def run(self, abandoned: Event) -> list[list[Hypothesis]]:
        beams = self.beams
        parents = np.zeros(beams.scores.shape, np.int64)
        tokens = np.full_like(parents, EOS)
        while True:
            parents = beams.extend(*self._candidates(parents, tokens))
            alive = beams.alive()
            if not alive.any() or abandoned.is_set():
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
            found.append(candidates(log_probs, own_rules, self.options, self.backend.ops))
            start += len(log_probs)
        scores, places = (torch.cat(blocks) for blocks in zip(*found, strict=True))
        del found, log_probs  # a traced graph would store what is still referred to
        self.backend.mark_step()
        parents, tokens = np.divmod(
            places.cpu().numpy().astype(np.int64), self.steps.vocabulary_size
        )
        return scores.cpu().numpy(), parents, tokens

    def _rules(self) -> Rules:
        beams, fixed = self.beams, self.backend.traces
        banned, forced, draws = beams.banned(), beams.forced(), None
        if fixed and self.options.no_repeat_ngram_size:
            missing = self.steps.most_steps + 1 - banned.shape[2]
            banned = np.pad(banned, [(0, 0), (0, 0), (0, missing)], constant_values=PAD)
        if self.options.sampling:
            generators = (self.generators[sentence] for sentence in beams.sentences)
            draws = 1 - np.stack([g.random(self.options.beam, np.float32) for g in generators])
        return Rules(
            scores=self._send(beams.scores),
            banned=self._send(banned),
            forced=self._send(forced) if fixed or (forced != PAD).any() else None,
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
