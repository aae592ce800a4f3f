"""The operations that only a search needs, in their portable form."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Maxima over a multiple of this many groups are vectorised whole, and several times faster.
_LANES = 64


class SearchKernels:
    def attend_in_beams(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """query [B, K, H, Dh], keys and values [B, H, L, Dh] -> [B, K, H, Dh]

        `mask` [B, K or 1, L] is 0 where a key is visible, and else -inf.
        """
        heads = F.scaled_dot_product_attention(query.transpose(1, 2), keys, values, mask[:, None])
        return heads.transpose(1, 2)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Over the last axis. Spoils `logits`."""
        return torch.log_softmax(logits, -1, out=logits)

    def best_continuations(
        self, log_probs: Tensor, scores: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """The `count` highest of scores + log_probs for each sentence, and their places.

        Where fewer are finite, the places of the others mean nothing.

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
