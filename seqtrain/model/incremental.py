"""The decoder, one position at a time, for K hypotheses of each of B sentences.

A sentence's hypotheses share one cache. Each step appends their K keys to it, and a mask says which
keys are a hypothesis's own ancestors. Reordering the beam thus moves that mask and never a cache,
and attention is one product a sentence and head in place of K thin ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.data.batch import Side
from seqtrain.model.layers import Attention
from seqtrain.model.transformer import Transformer
from seqtrain.ops.dropout import DropoutMask
from seqtrain.ops.reference import Ops

# Fused attention is quickest on a multiple of this many keys.
_KEY_MULTIPLE = 16


class IncrementalDecoder:
    def __init__(
        self,
        model: Transformer,
        ops: Ops,
        source: Side,
        encoded: Tensor,  # [B, S, D]
        beam: int,
        fixed_steps: int | None,
    ) -> None:
        """With `fixed_steps`, all steps have the same shapes. Without, caches grow as needed."""
        self._decoder, self._kernels = model.decoder, ops
        self._fixed = fixed_steps is not None
        rows, source_length = source.tokens.shape
        slots = beam * (fixed_steps or source_length + 4)
        extra = -source_length % _KEY_MULTIPLE
        self._step, self._used = 0, 0

        self._projections: dict[Attention, tuple[Tensor, Tensor]] = {}
        # Keys and values, [B, H, slots, Dh] of the target and [B, H, S, Dh] of the source.
        self._own: dict[Attention, list[Tensor]] = {}
        self._source: dict[Attention, list[Tensor]] = {}
        for layer in model.decoder.layers:
            own, cross = layer.self_attn, layer.encoder_attn
            assert isinstance(own, Attention) and isinstance(cross, Attention)
            self._projections[own] = own.stacked("qkv")
            projected = cross.project(encoded, "kv", ops)
            padded = (F.pad(part.transpose(1, 2), (0, 0, 0, extra)) for part in projected)
            self._source[cross] = [part.contiguous() for part in padded]
            _, _, heads, head_width = projected[0].shape
            self._own[own] = [self._blank(encoded, rows, heads, slots, head_width) for _ in "kv"]

        # Both masks are added to the attention's scores: 0 where a key is visible, else -inf.
        padding = F.pad(source.segments, (0, extra))[:, None, :] == 0
        self._source_mask = torch.zeros_like(padding, dtype=encoded.dtype)  # [B, 1, S]
        self._source_mask.masked_fill_(padding, -torch.inf)
        size = (rows, beam, slots if self._fixed else 0)
        self._ancestry = encoded.new_full(size, -torch.inf)  # [B, K, slots in view]
        self._new_slots = torch.arange(0)

    def step(self, parents: Tensor, tokens: Tensor) -> Tensor:
        """Extend hypothesis parents[b, k] by tokens[b, k], both [B, K] -> [B, K, D]"""
        width, device = tokens.shape[1], tokens.device
        # Counters go in as data, because a traced graph would be compiled anew for each constant.
        position = torch.full((1, 1), self._step).to(device)
        self._new_slots = torch.arange(self._used, self._used + width).to(device)
        self._step, self._used = self._step + 1, self._used + width

        ancestry = self._ancestry.gather(1, parents[:, :, None].expand(-1, -1, self._in_view))
        if not self._fixed:
            ancestry = F.pad(ancestry, (0, width), value=-torch.inf)
            self._grow_caches()
        itself = torch.arange(ancestry.shape[2], device=device) == self._new_slots[:, None]
        self._ancestry = ancestry.masked_fill_(itself, 0.0)

        embedded = self._decoder.embed_tokens(tokens, None)
        return self._decoder.transform(
            embedded, position, self._kernels, self._attend_to_self, self._attend_to_source
        )

    def drop(self, holes: Tensor, movers: Tensor, count: int) -> None:
        """Move the sentences in rows `movers` to rows `holes`, and keep the first `count` rows."""

        def shrunk(tensor: Tensor, filled: int | None = None) -> Tensor:
            if len(holes):
                part = tensor[:, :, :filled]
                part.index_copy_(0, holes, part.index_select(0, movers))
            return tensor[:count]

        for cache in self._own.values():
            cache[:] = [shrunk(tensor, self._used) for tensor in cache]
        for cache in self._source.values():
            cache[:] = map(shrunk, cache)
        self._ancestry, self._source_mask = shrunk(self._ancestry), shrunk(self._source_mask)

    @property
    def _in_view(self) -> int:
        return self._ancestry.shape[2]

    def _blank(self, like: Tensor, *size: int) -> Tensor:
        # Fixed shapes keep unwritten slots in view, and a mask cannot hide a NaN.
        return like.new_zeros(size) if self._fixed else like.new_empty(size)

    def _grow_caches(self) -> None:
        for cache in self._own.values():
            if self._used > cache[0].shape[2]:
                cache[:] = [torch.cat([old, torch.empty_like(old)], dim=2) for old in cache]

    def _attend_to_self(self, attention: Attention, x: Tensor, drop: DropoutMask | None) -> Tensor:
        projected = self._kernels.linear(x, *self._projections[attention])
        query, *new = projected.unflatten(2, (3, attention.heads, -1)).unbind(2)  # [B, K, H, Dh]
        for cache, entries in zip(self._own[attention], new, strict=True):
            if self._fixed:
                cache.index_copy_(2, self._new_slots, entries.transpose(1, 2))
            else:
                cache[:, :, self._used - x.shape[1] : self._used] = entries.transpose(1, 2)
        keys, values = (cache[:, :, : self._in_view] for cache in self._own[attention])
        return self._kernels.attend_in_beams(query, keys, values, self._ancestry)

    def _attend_to_source(
        self, attention: Attention, x: Tensor, drop: DropoutMask | None
    ) -> Tensor:
        (query,) = attention.project(x, "q", self._kernels)
        keys, values = self._source[attention]
        return self._kernels.attend_in_beams(query, keys, values, self._source_mask)
