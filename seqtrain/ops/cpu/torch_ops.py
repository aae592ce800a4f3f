"""Faster operations for the CPU that need only torch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.ops.cpu.hardware import has_fast_bf16, prefers_onednn
from seqtrain.ops.dropout import DropoutMask
from seqtrain.ops.eager import EagerOps, fused_attention
from seqtrain.ops.mask import AttentionMask

# A chunk's logits should stay in the cache between the products that use them.
_LOGITS_IN_A_CHUNK = 1 << 21
_SEARCHED_ROWS_A_THREAD = 240
# Below this many multiply-adds, calling oneDNN costs more than it gains.
_SMALL_PRODUCT = 1 << 22
# On an AMD EPYC, MKL loses a third of its speed where a result has more columns than this.
_MOST_COLUMNS, _COLUMNS_A_THREAD = 10_000, 256


class TorchCpuOps(EagerOps):
    def __init__(self) -> None:
        super().__init__()
        self._prefers_onednn = prefers_onednn()
        # torch multiplies these dtypes ten times more slowly than fp32, with the same result.
        self._widened = {torch.float16} if has_fast_bf16() else {torch.float16, torch.bfloat16}

    def _takes_onednn(self, x: Tensor, outputs: int) -> bool:
        large = x.numel() * outputs >= _SMALL_PRODUCT
        return self._prefers_onednn and x.dtype == torch.float32 and large

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        return max(256, _LOGITS_IN_A_CHUNK // vocabulary_size // 64 * 64)

    def search_block_rows(self, rows: int, vocabulary_size: int) -> int:
        return _SEARCHED_ROWS_A_THREAD * torch.get_num_threads()

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute F.linear with the fastest library, outside autograd."""
        if x.dtype in self._widened:
            wide_bias = None if bias is None else bias.float()
            return self.product(x.float(), weight.float(), wide_bias).to(x.dtype)
        if self._takes_onednn(x, len(weight)):
            out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
            return out
        if len(weight) > _MOST_COLUMNS and x.dtype == torch.float32 and x.dim() == 2:
            return _product_in_blocks(x, weight, bias)
        return F.linear(x, weight, bias)

    def sum_rows(self, x: Tensor) -> Tensor:
        return x.sum(0)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return left @ right
        return self.product(left, right.T)

    def add_product(self, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype != torch.float32 or self._prefers_onednn:
            return super().add_product(total, left, right)
        # The transposed sum has few columns, and has the layout of the gradient that it is added
        # to.
        return (right.T @ left.T if total is None else total.T.addmm_(right.T, left.T)).T

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return F.linear(x, weight, bias)
        if not torch.is_grad_enabled():
            return self.product(x, weight, bias)
        if x.dtype == torch.float32 and not self._takes_onednn(x, len(weight)):
            return F.linear(x, weight, bias)
        out: Tensor = _LinearFunction.apply(self, x, weight, bias)
        return out

    def attention(
        self,
        projections: Sequence[Tensor],
        heads: int,
        mask: AttentionMask,
        dropout: DropoutMask | None,
    ) -> Tensor:
        dtype = projections[0].dtype
        if dtype in self._widened and not torch.is_autocast_enabled("cpu"):
            return self.attention([x.float() for x in projections], heads, mask, dropout).to(dtype)
        # In half precision, the backward pass of torch's fused kernel is slower than the reference.
        if dropout is None and dtype == torch.float32:
            return fused_attention(projections, heads, mask)
        return super().attention(projections, heads, mask, dropout)

    def unique(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        unique: tuple[Tensor, Tensor] = ids.unique(return_inverse=True)
        return unique


def _product_in_blocks(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out, size = x.new_empty(len(x), len(weight)), _COLUMNS_A_THREAD * torch.get_num_threads()
    for start in range(0, len(weight), size):
        block = slice(start, start + size)
        if bias is None:
            torch.mm(x, weight[block].T, out=out[:, block])
        else:
            torch.addmm(bias[block], x, weight[block].T, out=out[:, block])
    return out


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ops: TorchCpuOps, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(x, weight)
        return ops.product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops, (x, weight) = ctx.ops, ctx.saved_tensors
        _, wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        rows, inputs = grad.flatten(0, -2).contiguous(), x.flatten(0, -2).contiguous()
        weight_grad = None
        if wants_weight:
            # oneDNN copies its first operand into row order, so give it the narrower one.
            if inputs.shape[1] < rows.shape[1]:
                weight_grad = ops.product(inputs.T, rows.T).T
            else:
                weight_grad = ops.product(rows.T, inputs.T)
        return (
            None,
            ops.product(rows, weight.T).view(x.shape) if wants_x else None,
            weight_grad,
            ops.sum_rows(rows) if wants_bias else None,
        )
