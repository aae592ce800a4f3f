"""The device's part of a search step: from log-probabilities to a few candidates a sentence."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.config.search import SearchOptions
from seqtrain.data.symbols import PAD, UNK

# Maxima over a multiple of this many groups are vectorised whole, and several times faster.
_LANES = 64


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


def candidates(log_probs: Tensor, rules: Rules, options: SearchOptions) -> tuple[Tensor, Tensor]:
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
        return best(log_probs, rules.scores, 2 * options.beam)
    _, width, size = log_probs.shape
    tokens = _sample(log_probs, rules.draws, options)  # [B, K, 1]
    scores = rules.scores + log_probs.gather(2, tokens)[:, :, 0]
    return scores, tokens[:, :, 0] + torch.arange(width, device=tokens.device) * size


def best(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest of scores + log_probs for each sentence, and their places.

    Maxima are far cheaper than a top-k. So the vocabulary is dealt into groups, and only the
    `count` groups with the highest maxima are searched; the winners cannot lie elsewhere.
    """
    rows, width, size = log_probs.shape
    balanced = math.isqrt(size * count // width)  # makes the two top-k equally long
    groups = -(-balanced // _LANES) * _LANES
    depth = size // groups
    if depth < 4 or width * groups < count:
        return (log_probs + scores[:, :, None]).flatten(1).topk(min(count, width * size))

    device = log_probs.device
    dealt = depth * groups  # token t < dealt is in group t % groups
    peaks = log_probs[:, :, :dealt].unflatten(2, (depth, groups)).amax(2)  # [B, K, groups]
    chosen = (peaks + scores[:, :, None]).flatten(1).topk(count, sorted=False).indices
    firsts = chosen // groups * size + chosen % groups  # [B, count]
    places = (firsts[:, :, None] + torch.arange(depth, device=device) * groups).flatten(1)
    if dealt < size:
        starts = torch.arange(width, device=device)[:, None] * size
        undealt = (starts + torch.arange(dealt, size, device=device)).flatten()
        places = torch.cat([places, undealt.expand(rows, -1)], dim=1)
    totals = log_probs.flatten(1).gather(1, places) + scores.gather(1, places // size)
    totals, winners = totals.topk(count)
    return totals, places.gather(1, winners)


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
