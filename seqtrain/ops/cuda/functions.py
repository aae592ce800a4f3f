"""Autograd functions that launch the Triton kernels of the forward and backward passes.

A bias's gradient is the column sum of its Linear's output gradient. The kernel that writes that
gradient also sums its columns, and attaches the sums to the tensor for the Linear to use.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from seqtrain.data.flat import FlatSide
from seqtrain.ops.cuda import attention_kernels, kernels
from seqtrain.ops.dropout import DropoutMask, dropped_ranks
from seqtrain.ops.mask import AttentionMask

WIDEST_NORM = 4096
"""A row has to fit in one program's registers."""
# Each program writes a row of partial sums, so only enough of them to fill a GPU are started.
_NORM_PROGRAMS, _ROW_PROGRAMS = 256, 128


def tiling(width: int, widest: int) -> dict[str, int]:
    block = min(next_power_of_2(width), widest)
    return {"ROWS": max(1, kernels.TILE // block), "BLOCK": block, "num_warps": kernels.WARPS}


def attention_tiling(head_width: int, has_tensor_cores: bool) -> dict[str, int]:
    """Return tiles of 32 tokens where they fit in the registers, and else of 16."""
    block = max(16, next_power_of_2(head_width))
    tile = kernels.TILE // (max(64, block) if has_tensor_cores else 128)
    warps = 4 if has_tensor_cores else 8
    return {"HEAD": head_width, "TILE": tile, "BLOCK": block, "num_warps": warps}


def _dropout_arguments(dropout: DropoutMask | None) -> dict[str, Any]:
    if dropout is None:
        return {"offsets": None, "dropped": 0, "gain": 1.0}
    offsets = dropout.offsets.contiguous()
    return {"offsets": offsets, "dropped": dropped_ranks(dropout.rate), "gain": dropout.gain}


def _leave_column_sums(grad: Tensor, sums: Tensor) -> Tensor:
    vars(grad)["column_sums"] = grad._version, sums
    return grad


def _take_column_sums(grad: Tensor) -> Tensor:
    """Return the attached sums, or recompute them if autograd changed or viewed the gradient."""
    version, sums = vars(grad).pop("column_sums", (None, None))
    return sums if version == grad._version else grad.flatten(0, -2).sum(0)


def _mask_rows(
    parts: Sequence[Tensor],
    *,
    activated: Tensor | None = None,
    dropout: DropoutMask | None = None,
    residual: Tensor | None = None,
    sums_columns: bool = False,
) -> Tensor:
    x, width = parts[0], parts[0].shape[-1]
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    out = x.new_empty(*x.shape[:-1], len(parts) * width, dtype=dtype)
    rows, tiles = x.numel() // width, tiling(width, widest=128)
    grid = min(cdiv(rows, tiles["ROWS"]), _ROW_PROGRAMS), cdiv(width, tiles["BLOCK"])
    sums = out.new_empty(grid[0], out.shape[-1]) if sums_columns else None
    kernels.mask_rows[grid](
        parts=tuple(part.contiguous() for part in parts),
        activated=activated,
        residual=None if residual is None else residual.contiguous(),
        out=out,
        sums=sums,
        rows=rows,
        WIDTH=width,
        **_dropout_arguments(dropout),
        **tiles,
    )
    return out if sums is None else _leave_column_sums(out, sums.sum(0))


class FusedLinear(torch.autograd.Function):
    """Takes x [..., D], or [N, D] with a ReLU, which cuBLAS applies as it writes the product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, has_relu: bool) -> Tensor:
        out = torch._addmm_activation(bias, x, weight.T) if has_relu else F.linear(x, weight, bias)
        ctx.save_for_backward(x, weight, out if has_relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, activated = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        if activated is not None:
            grad = _mask_rows([grad], activated=activated, sums_columns=wants_bias)
        rows = grad.flatten(0, -2)
        return (
            (rows @ weight).view(x.shape) if wants_x else None,
            rows.T @ x.flatten(0, -2) if wants_weight else None,
            _take_column_sums(grad) if wants_bias else None,
            None,
        )


class SplitColumns(torch.autograd.Function):
    """Computes `x.split(width, -1)`. The backward pass joins the gradients and sums the columns."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, width: int) -> tuple[Tensor, ...]:
        return x.split(width, -1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _mask_rows(grads, sums_columns=True), None


class FusedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: DropoutMask, residual: Tensor | None) -> Tensor:
        ctx.dropout, ctx.has_residual = dropout, residual is not None
        return _mask_rows([x], dropout=dropout, residual=residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = _mask_rows([grad], dropout=ctx.dropout, sums_columns=ctx.has_residual)
        return x_grad, None, grad if ctx.has_residual else None


class FusedNorm(torch.autograd.Function):
    """Computes `Ops.add_and_norm`. Without a residual, it is the norm of x with no dropout."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropout: DropoutMask | None,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        pre_norm: bool,
    ) -> tuple[Tensor, Tensor]:
        total = x = x.contiguous()
        if residual is not None:
            residual = residual.contiguous()
            total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
        out = torch.empty_like(x, dtype=torch.promote_types(total.dtype, weight.dtype))
        width = len(weight)
        rows, tiles = x.numel() // width, tiling(width, WIDEST_NORM)
        statistics = x.new_empty(rows, 2, dtype=torch.float32)
        kernels.norm_forward[(cdiv(rows, tiles["ROWS"]),)](
            x=x,
            residual=residual,
            weight=weight,
            bias=bias,
            total=None if residual is None else total,
            out=out,
            statistics=statistics,
            rows=rows,
            eps=eps,
            WIDTH=width,
            **_dropout_arguments(dropout),
            **tiles,
        )
        ctx.dropout, ctx.pre_norm, ctx.has_residual = dropout, pre_norm, residual is not None
        ctx.save_for_backward(total, statistics, weight)
        ctx.set_materialize_grads(False)
        # With two results, the two paths' gradients arrive separately, and the kernel adds them.
        return total if pre_norm else out.detach(), out

    @staticmethod
    def backward(ctx: Any, path_grad: Tensor | None, grad: Tensor) -> tuple[Tensor | None, ...]:
        total, statistics, weight = ctx.saved_tensors
        path_grad = None if path_grad is None else path_grad.contiguous()
        width, tiles = len(weight), tiling(len(weight), WIDEST_NORM)
        programs = min(cdiv(len(statistics), tiles["ROWS"]), _NORM_PROGRAMS)
        x_grad = residual_grad = torch.empty_like(total)
        if ctx.dropout is not None:
            x_grad = torch.empty_like(total)
        sums = weight.new_empty(programs, 3, width)
        kernels.norm_backward[(programs,)](
            out_grad=grad.contiguous(),
            second_out_grad=None if ctx.pre_norm else path_grad,
            total_grad=path_grad if ctx.pre_norm else None,
            total=total,
            statistics=statistics,
            weight=weight,
            residual_grad=residual_grad,
            x_grad=None if ctx.dropout is None else x_grad,
            sums=sums,
            rows=len(statistics),
            WIDTH=width,
            **_dropout_arguments(ctx.dropout),
            **tiles,
        )
        weight_grad, bias_grad, column_sums = sums.sum(0)
        x_grad = _leave_column_sums(x_grad, column_sums)
        residual_or_none = residual_grad if ctx.has_residual else None
        return x_grad, None, residual_or_none, weight_grad, bias_grad, None, None


class SentenceAttention(torch.autograd.Function):
    """Computes `Ops.attention` for a flat batch. `tiles` comes from `attention_tiling`."""

    @staticmethod
    def forward(
        ctx: Any,
        mask: AttentionMask,
        dropout: DropoutMask | None,
        tiles: dict[str, int],
        *projections: Tensor,
    ) -> Tensor:
        assert isinstance(mask.keys, FlatSide)
        projections = tuple(x.contiguous() for x in projections)
        query_rows, key_rows = projections[0], projections[-1]
        width, queries = sum(x.shape[2] for x in projections) // 3, query_rows.shape[1]
        out = query_rows.new_empty(1, queries, width)
        log_masses = out.new_empty(width // tiles["HEAD"], queries, dtype=torch.float32)
        ctx.mask = mask
        ctx.arguments = {
            "query_segments": mask.queries.segments,
            "key_starts": mask.keys.starts,
            "query_stride": query_rows.shape[2],
            "key_stride": key_rows.shape[2],
            "queries": queries,
            "keys": key_rows.shape[1],
            "is_causal": int(mask.is_causal),
            "scale": tiles["HEAD"] ** -0.5,
            "WIDTH": width,
            **_dropout_arguments(dropout),
            **tiles,
        }
        attention_kernels.attention_forward[len(log_masses), cdiv(queries, tiles["TILE"])](
            query_rows, key_rows, out=out, log_masses=log_masses, **ctx.arguments
        )
        ctx.save_for_backward(out, log_masses, *projections)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, log_masses, *projections = ctx.saved_tensors
        programs = cdiv(max(x.shape[1] for x in projections), ctx.arguments["TILE"])
        grads = [torch.empty_like(x) for x in projections]
        sums = [x.new_empty(programs, x.shape[2]) for x in projections]
        attention_kernels.attention_backward[len(log_masses), programs](
            query_rows=projections[0],
            key_rows=projections[-1],
            key_segments=ctx.mask.keys.segments,
            query_starts=ctx.mask.queries.starts,
            out=out,
            log_masses=log_masses,
            out_grad=grad.contiguous(),
            query_rows_grad=grads[0],
            key_rows_grad=grads[-1],
            query_sums=sums[0],
            key_sums=sums[-1],
            **ctx.arguments,
        )
        return None, None, None, *map(_leave_column_sums, grads, (part.sum(0) for part in sums))
