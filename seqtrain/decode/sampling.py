"""Sampling, in which each position of the beam draws an independent translation."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqtrain.config.search import SearchOptions
from seqtrain.decode.strategy import Request, Strategy, count_to
from seqtrain.ops.reference import Ops


class Sampling(Strategy):
    @property
    def first_hypotheses(self) -> int:
        return self.options.beam

    def start(self, requests: Sequence[Request]) -> None:
        seed = self.options.seed
        self._generators = [np.random.default_rng([seed, request.number]) for request in requests]

    def step_input(self, sentences: np.ndarray, length: int) -> np.ndarray:
        """Return [B, K] random numbers, uniform in (0, 1]."""
        generators = (self._generators[sentence] for sentence in sentences)
        return 1 - np.stack([rng.random(self.options.beam, np.float32) for rng in generators])

    def candidates(
        self, log_probs: Tensor, scores: Tensor, step_input: Tensor | None, rows: slice
    ) -> tuple[Tensor, Tensor]:
        assert step_input is not None
        (_, width, size), draws = log_probs.shape, step_input.flatten()
        tokens, token_scores = _sample(log_probs.flatten(0, 1), draws, self.options, self.ops)
        indices = tokens.view_as(scores) + count_to(width, like=tokens) * size
        return scores + token_scores.view_as(scores), indices


def _sample(
    log_probs: Tensor, draws: Tensor, options: SearchOptions, ops: Ops
) -> tuple[Tensor, Tensor]:
    """Sample a token for each row of `log_probs` [N, V], using the uniform `draws` [N].

    Return the tokens and their log-probabilities, both [N, 1].
    """
    size = log_probs.shape[1]
    if options.sampling_topp <= 0 and options.sampling_topk <= 0:
        tokens = _draw(log_probs, draws).to(ops.index_dtype)
        return tokens, ops.take(log_probs, tokens)
    ranked, tokens = ops.top_k(
        log_probs, size if options.sampling_topp > 0 else options.sampling_topk
    )
    if options.sampling_topp > 0:
        probabilities = ranked.exp()
        surplus = probabilities.cumsum(1) - probabilities >= options.sampling_topp
        ranked = ranked.masked_fill(surplus, -math.inf)
    drawn = _draw(ranked, draws).to(ops.index_dtype)
    return ops.take(tokens, drawn), ops.take(ranked, drawn)


def _draw(log_weights: Tensor, draws: Tensor) -> Tensor:
    """Return the first column at which the cumulative weight reaches the draw, [N, 1] int32."""
    weights, size = log_weights.softmax(1), log_weights.shape[1]
    # The mask is needed because a parallel cumsum can round upwards at a token of weight 0.
    running = weights.cumsum(1) * (weights > 0)
    reached = running >= draws[:, None] * running.amax(1, keepdim=True)
    columns = torch.arange(size, dtype=torch.int32, device=weights.device)
    return torch.where(reached, columns, size - 1).amin(1, keepdim=True)
