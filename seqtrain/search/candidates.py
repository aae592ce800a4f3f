"""The device's part of a search step: from log-probabilities to a few candidates a sentence."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.config.search import SearchOptions
from seqtrain.data.symbols import PAD, UNK
from seqtrain.model.search_kernels import SearchKernels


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
    log_probs: Tensor, rules: Rules, options: SearchOptions, kernels: SearchKernels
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
        return kernels.best_continuations(log_probs, rules.scores, 2 * options.beam)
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
