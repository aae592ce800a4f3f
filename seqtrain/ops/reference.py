"""The operations.

A backend overrides those that its device does faster another way. The results agree up to rounding.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqtrain.ops.dropout import HEAD_STRIDE, DropoutMask, dropped_ranks, pattern_ranks
from seqtrain.ops.loss import LossKernels
from seqtrain.ops.mask import AttentionMask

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


_Result = TypeVar("_Result")


def split_heads(projections: Sequence[Tensor], heads: int) -> list[Tensor]:
    """One [B, T, 3D], or [B, T, D] and [B, S, 2D] -> query, key and value, each [B, H, L, Dh]"""
    width = sum(x.shape[2] for x in projections) // 3
    parts = (part for x in projections for part in x.split(width, dim=2))
    return [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts]


class Ops(LossKernels, SearchKernels):
    portable_attention_dropout = True

    def fused(self, region: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call a function that a compiler may take whole."""
        return region(*arguments)

    def compilations(self) -> int | None:
        return None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def projection(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """`linear` for a search, which uses one weight many times and never changes it."""
        return partial(self.linear, weight=weight)

    def layer_norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        return F.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)

    def fork_norm(self, x: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
        """x for the residual path, and its norm for the branch."""
        return x, self.layer_norm(x, norm)

    def keep_mask(self, offsets: Tensor, width: int, rate: float, dtype: torch.dtype) -> Tensor:
        """[..., width]: 1 where an element is kept, 0 where it is dropped."""
        channels = torch.arange(width, dtype=torch.int32, device=offsets.device)
        return (pattern_ranks(offsets[..., None] + channels) >= dropped_ranks(rate)).to(dtype)

    def dropout(
        self, x: Tensor, drop: DropoutMask | None, residual: Tensor | None = None
    ) -> Tensor:
        """Dropout on x [B, L, D]. Given a `residual` to add it to, it may overwrite x."""
        if drop is not None:
            x = x * self.keep_mask(drop.offsets, x.shape[-1], drop.rate, x.dtype) * drop.gain
        return x if residual is None else residual + x

    def attention(
        self,
        projections: Sequence[Tensor],
        heads: int,
        mask: AttentionMask,
        drop: DropoutMask | None,
    ) -> Tensor:
        """`projections` as for `split_heads` -> [B, T, D]"""
        query, key, value = split_heads(projections, heads)
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)  # [B, H, T, S]
        weights = (scores + mask.bias(scores.dtype)).softmax(-1)
        if drop is not None:
            head = torch.arange(heads, dtype=torch.int32, device=query.device)
            # Counting from the sentence's first key makes the mask independent of its place.
            offsets = (drop.offsets - mask.first)[:, None, :] + head[:, None] * HEAD_STRIDE
            keep = self.keep_mask(offsets, mask.key_length, drop.rate, weights.dtype)
            weights = weights * keep * drop.gain
        return (weights @ value).transpose(1, 2).flatten(2)

    def search_block_rows(self, rows: int, vocabulary_size: int) -> int:
        """How many hypotheses' logits are made and searched at a time."""
        return self.loss_chunk_rows(rows, vocabulary_size)

    def distinct(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The ids without repeats and the way back, or `ids, None` where shapes must be fixed."""
        return ids, None

    def recompute(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`layer(x)`, keeping none of its activations for the backward pass."""
        out: Tensor = checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)
        return out
