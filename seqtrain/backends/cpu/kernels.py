"""Kernels for the CPU, made of torch's own operations."""

from typing import Any

import torch
from torch import Tensor

from seqtrain.backends.cpu.features import prefers_onednn
from seqtrain.backends.eager import EagerKernels, fused_attention
from seqtrain.model.kernels import Kernels
from seqtrain.model.noise import Drop
from seqtrain.model.visibility import Visibility

# A chunk's logits should stay in the cache between the products that use them.
_LOGITS_IN_A_CHUNK = 1 << 21
# Below this many multiply-adds, calling oneDNN costs more than it gains.
_SMALL_PRODUCT = 1 << 22


def cpu_kernels() -> Kernels:
    return CpuKernels()


class CpuKernels(EagerKernels):
    def __init__(self) -> None:
        super().__init__()
        self._prefers_onednn = prefers_onednn()

    def _takes_onednn(self, x: Tensor, outputs: int) -> bool:
        return (
            self._prefers_onednn
            and x.dtype == torch.float32
            and x.numel() * outputs >= _SMALL_PRODUCT
            and not torch.is_autocast_enabled("cpu")
        )

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        return max(256, _LOGITS_IN_A_CHUNK // vocabulary_size // 64 * 64)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if self._takes_onednn(left, right.shape[1]):
            return _onednn_linear(left, right.T)
        return left @ right

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self._takes_onednn(x, len(weight)):
            return super().linear(x, weight, bias)
        out: Tensor = _OnednnLinear.apply(x, weight, bias)
        return out

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, sees: Visibility, drop: Drop | None
    ) -> Tensor:
        # In half formats, the fused kernel's backward pass is the slower choice.
        if drop is None and query.dtype == torch.float32:
            return fused_attention(query, key, value, sees)
        return super().attention(query, key, value, sees, drop)

    def distinct(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        unique: tuple[Tensor, Tensor] = ids.unique(return_inverse=True)
        return unique


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


class _OnednnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        rows, inputs = grad.flatten(0, -2).contiguous(), x.flatten(0, -2).contiguous()
        weight_grad = None
        if wants_weight:
            # oneDNN copies its first operand into row order, so give it the narrower one.
            if inputs.shape[1] < rows.shape[1]:
                weight_grad = _onednn_linear(inputs.T, rows.T).T
            else:
                weight_grad = _onednn_linear(rows.T, inputs.T)
        return (
            _onednn_linear(rows, weight.T).view(x.shape) if wants_x else None,
            weight_grad,
            rows.sum(0) if wants_bias else None,
        )
