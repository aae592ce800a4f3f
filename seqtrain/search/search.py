"""Beam search and sampling, over a step function.

The device scores continuations and keeps a few for each sentence; the host does the bookkeeping on
those. Where shapes are free, a finished sentence leaves the batch. Where they are compiled, it
stays as a dead row, and every step is the same graph.
"""

from collections.abc import Iterable, Sequence
from threading import Event
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from seqtrain.backends.protocol import Backend
from seqtrain.config.search import SearchOptions
from seqtrain.data.symbols import EOS, PAD
from seqtrain.search.beams import Beams, Hypothesis, Request
from seqtrain.search.candidates import Rules, candidates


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
            found.append(candidates(log_probs, own_rules, self.options, self.backend.kernels))
            start += len(log_probs)
        scores, places = (torch.cat(blocks) for blocks in zip(*found, strict=True))
        del found, log_probs  # a traced graph would store what is still referred to
        self.backend.launch()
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
