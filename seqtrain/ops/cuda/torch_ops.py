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


class CudaOps(EagerOps, FusedAttentionOps):
    def __init__(self, portable_attention_dropout: bool) -> None:
        super().__init__()
        self.portable_attention_dropout = portable_attention_dropout

    def attention(
        self,
        projections: Sequence[Tensor],
        heads: int,
        mask: AttentionMask,
        dropout: DropoutMask | None,
    ) -> Tensor:
        """Use flash attention for flat batches, whose sentences have no padding between them."""
        queries, keys = mask.queries, mask.keys
        if not (isinstance(queries, FlatSide) and isinstance(keys, FlatSide)):
            return super().attention(projections, heads, mask, dropout)
        width = sum(x.shape[2] for x in projections) // 3
        parts = (part for x in projections for part in self.split_columns(x, width))
        # The public `varlen_attn` has no dropout.
        mixed: Tensor = torch.ops.aten._flash_attention_forward(
            *(part.view(-1, heads, width // heads) for part in parts),
            queries.starts,
            keys.starts,
            queries.longest,
            keys.longest,
            dropout.rate if dropout else 0.0,
            mask.is_causal,
            False,  # no mask for debugging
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
