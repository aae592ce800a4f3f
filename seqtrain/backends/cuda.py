"""Kernels for CUDA devices."""

from collections.abc import Sequence

from torch import Tensor

from seqtrain.backends.eager import EagerKernels, fused_attention
from seqtrain.model.noise import Drop
from seqtrain.model.visibility import Visibility

# Large enough to fill the device; 1 GiB of logits in fp32.
_LOGITS_IN_A_CHUNK = 1 << 28


class CudaKernels(EagerKernels):
    def __init__(self, portable_attention_dropout: bool) -> None:
        super().__init__()
        self.portable_attention_dropout = portable_attention_dropout

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        return max(256, min(_LOGITS_IN_A_CHUNK // vocabulary_size, -(-rows // 2)) // 128 * 128)

    def attention(
        self, projections: Sequence[Tensor], heads: int, sees: Visibility, drop: Drop | None
    ) -> Tensor:
        if drop is not None and self.portable_attention_dropout:
            return super().attention(projections, heads, sees, drop)
        return fused_attention(projections, heads, sees, 0.0 if drop is None else drop.rate)
