"""The attention mask: which keys each query may attend to. Segment ids alone decide."""

import torch
from torch import Tensor

from seqtrain.data.batch import Side


class AttentionMask:
    """Query (b, t) sees the key slots from `first[b, t]` up to, but without, `stop[b, t]`.

    A padding query sees one slot, so that its softmax is finite. Nothing reads its result.
    """

    def __init__(self, first: Tensor, stop: Tensor, queries: Side, keys: Side) -> None:
        self.first, self.stop = first, stop  # [B, T] int32
        self.segments = queries.segments
        self.key_length = keys.segments.shape[1]
        self._biases: dict[torch.dtype, Tensor] = {}

    @classmethod
    def same_sentence(cls, queries: Side, keys: Side) -> "AttentionMask":
        """Each query sees the whole of its own sentence among the keys."""
        length = keys.segments.shape[1]
        slots = torch.arange(length, dtype=torch.int32, device=keys.segments.device)
        same = queries.segments[:, :, None] == keys.segments[:, None, :]  # [B, T, S] bool
        real = queries.segments > 0
        first = torch.where(same, slots, length).amin(-1) * real
        count = torch.where(real, same.sum(-1, dtype=torch.int32), 1)
        return cls(first, first + count, queries, keys)

    @classmethod
    def causal(cls, side: Side) -> "AttentionMask":
        """Each query sees its own sentence up to itself."""
        length = side.segments.shape[1]
        slots = torch.arange(length, dtype=torch.int32, device=side.segments.device)
        first = slots - side.positions * (side.segments > 0)
        return cls(first, (slots + 1).expand_as(first).contiguous(), side, side)

    def bias(self, dtype: torch.dtype) -> Tensor:
        """[B, 1, T, S]: 0 where the key is visible, -inf elsewhere. All layers share it."""
        if torch.compiler.is_compiling():  # a graph would depend on what the cache holds
            return self._make_bias(dtype)
        if dtype not in self._biases:
            self._biases[dtype] = self._make_bias(dtype)
        return self._biases[dtype]

    def _make_bias(self, dtype: torch.dtype) -> Tensor:
        slots = torch.arange(self.key_length, dtype=torch.int32, device=self.first.device)
        hidden = (slots < self.first[:, None, :, None]) | (slots >= self.stop[:, None, :, None])
        return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf)
