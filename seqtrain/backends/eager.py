"""Kernels for any device that runs operations one by one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.model.kernels import Kernels, split_heads
from seqtrain.model.noise import PATTERN_SIZE, Drop
from seqtrain.model.visibility import Visibility


class EagerKernels(Kernels):
    def __init__(self) -> None:
        self._patterns: dict[tuple[float, torch.dtype], Tensor] = {}

    def pattern(self, rate: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The dropout pattern twice over, so that every window lies within it."""
        if (rate, dtype) not in self._patterns:
            start = torch.zeros((), dtype=torch.int32, device=device)
            self._patterns[rate, dtype] = super().keep_mask(start, 2 * PATTERN_SIZE, rate, dtype)
        return self._patterns[rate, dtype]

    def keep_mask(self, offsets: Tensor, width: int, rate: float, dtype: torch.dtype) -> Tensor:
        """Copying windows of the pattern is far cheaper than hashing each element."""
        windows = self.pattern(rate, dtype, offsets.device).unfold(0, width, 1)
        starts = offsets.flatten() & (PATTERN_SIZE - 1)
        return windows.index_select(0, starts).view(*offsets.shape, width)

    def dropout(self, x: Tensor, drop: Drop | None, residual: Tensor | None = None) -> Tensor:
        if drop is None or residual is None:
            return super().dropout(x, drop, residual)
        keep = self.keep_mask(drop.offsets, x.shape[-1], drop.rate, x.dtype)
        return torch.addcmul(residual, x, keep, value=drop.gain)


class FusedAttentionKernels(Kernels):
    def attention(
        self, projections: Sequence[Tensor], heads: int, sees: Visibility, drop: Drop | None
    ) -> Tensor:
        if drop is not None and self.portable_attention_dropout:
            return super().attention(projections, heads, sees, drop)
        return fused_attention(projections, heads, sees, 0.0 if drop is None else drop.rate)


def fused_attention(
    projections: Sequence[Tensor], heads: int, sees: Visibility, dropout_rate: float = 0.0
) -> Tensor:
    """Kernels.attention through torch's fused kernels, whose dropout is torch's own."""
    query, key, value = split_heads(projections, heads)
    bias = sees.bias(query.dtype)
    mixed = F.scaled_dot_product_attention(query, key, value, bias, dropout_rate)
    return mixed.transpose(1, 2).flatten(2)
