"""Sampling: each place of the beam draws a translation of its own."""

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
        """[B, K] uniform in (0, 1]."""
        generators = (self._generators[sentence] for sentence in sentences)
        return 1 - np.stack([each.random(self.options.beam, np.float32) for each in generators])

    def candidates(
        self, log_probs: Tensor, scores: Tensor, step_input: Tensor | None, rows: slice
    ) -> tuple[Tensor, Tensor]:
        assert step_input is not None
        (_, width, size), draws = log_probs.shape, step_input.flatten()
        tokens, own_scores = _sample(log_probs.flatten(0, 1), draws, self.options, self.ops)
        places = tokens.view_as(scores) + count_to(width, like=tokens) * size
        return scores + own_scores.view_as(scores), places


def _sample(
    log_probs: Tensor, draws: Tensor, options: SearchOptions, ops: Ops
) -> tuple[Tensor, Tensor]:
    """log_probs [N, V], draws [N] -> a token for each row, and its log-probability, both [N, 1]"""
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
    """[N, 1] int32: the first column at which the running sum of the weights reaches the draw."""
    weights, size = log_weights.softmax(1), log_weights.shape[1]
    # Masked, because a parallel cumsum can round upwards across a token of weight 0.
    running = weights.cumsum(1) * (weights > 0)
    reached = running >= draws[:, None] * running.amax(1, keepdim=True)
    columns = torch.arange(size, dtype=torch.int32, device=weights.device)
    return torch.where(reached, columns, size - 1).amin(1, keepdim=True)
