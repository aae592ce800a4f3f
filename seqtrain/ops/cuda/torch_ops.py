"""Faster operations for CUDA that need only torch."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.data.flat import FlatSide
from seqtrain.ops.dropout import DropoutMask
from seqtrain.ops.eager import EagerOps, FusedAttentionOps
from seqtrain.ops.mask import AttentionMask

# A chunk of this size fills a GPU, and takes 1 GiB in fp32.
_LOGITS_IN_A_CHUNK = 1 << 28
# cuBLAS's fast kernels and Triton's wide loads need rows that start at multiples of 16 bytes.
_ALIGNED_ELEMENTS = 8
AMPERE = 8
"""This major compute capability brought bf16 and flash attention."""
# These are the attention kernels for flat batches: ours, and two of torch's.
SENTENCES, FLASH, MEMORY_EFFICIENT = "sentence", "flash", "memory-efficient"


class CudaOps(EagerOps, FusedAttentionOps):
    def attention(
        self,
        projections: Sequence[Tensor],
        heads: int,
        mask: AttentionMask,
        dropout: DropoutMask | None,
    ) -> Tensor:
        """Use the chosen kernel for flat batches, whose sentences have no padding between them."""
        queries, keys = mask.queries, mask.keys
        if not (isinstance(queries, FlatSide) and isinstance(keys, FlatSide)):
            return super().attention(projections, heads, mask, dropout)
        assert dropout is None, "torch's kernels are not chosen for a model that drops weights"
        width = sum(x.shape[2] for x in projections) // 3
        parts = [
            part.unflatten(2, (heads, -1))  # [1, N, H, Dh]
            for x in projections
            for part in self.split_columns(x, width)
        ]
        longest = [min(side.longest, side.tokens.shape[1]) for side in (queries, keys)]
        spans, aten = (queries.starts, keys.starts, *longest), torch.ops.aten
        # torch has no public form of these that works in every release that we support.
        mixed: Tensor
        if self.fused_kernels.chosen["attention"] == FLASH:
            rows = (part.squeeze(0) for part in parts)
            mixed = aten._flash_attention_forward(*rows, *spans, 0.0, mask.is_causal, False)[0]
        else:
            mixed = aten._efficient_attention_forward(
                *parts, None, *spans, 0.0, int(mask.is_causal), torch.is_grad_enabled()
            )[0]
        return mixed.view(1, -1, width)

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        return equal_chunks(rows, min(_LOGITS_IN_A_CHUNK // vocabulary_size, rows // 2))

    def add_product(self, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        """Keep the sum in the weight's layout, its transpose. A single product is not widened."""
        product = (right.T @ left.T).T
        return product if total is None else total.float().add_(product)

    def projection(self, weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        types, padding = len(weight), alignment_padding(len(weight))
        if not padding or weight.dtype == torch.float32:
            return super().projection(weight, bias)
        padded = super().projection(
            F.pad(weight, (0, 0, 0, padding)), None if bias is None else F.pad(bias, (0, padding))
        )
        return lambda hidden: padded(hidden)[..., :types]

    def search_block_rows(self, rows: int, vocabulary_size: int) -> int:
        return equal_chunks(rows, _LOGITS_IN_A_CHUNK // vocabulary_size)


def alignment_padding(size: int) -> int:
    return -size % _ALIGNED_ELEMENTS


def equal_chunks(rows: int, about: int) -> int:
    """Return a chunk size that is a multiple of a matmul's tile and leaves no tiny last chunk."""
    chunks = -(-rows // max(256, about + 1))
    return -(-rows // chunks // 128) * 128
