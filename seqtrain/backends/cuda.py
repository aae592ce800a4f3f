"""Kernels for CUDA devices."""

from seqtrain.backends.eager import EagerKernels, FusedAttentionKernels

# Large enough to fill the device; 1 GiB of logits in fp32.
_LOGITS_IN_A_CHUNK = 1 << 28


class CudaKernels(EagerKernels, FusedAttentionKernels):
    def __init__(self, portable_attention_dropout: bool) -> None:
        super().__init__()
        self.portable_attention_dropout = portable_attention_dropout

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        return max(256, min(_LOGITS_IN_A_CHUNK // vocabulary_size, -(-rows // 2)) // 128 * 128)
