"""Layer norm and dropout through c/rows.c."""

from typing import Any

import torch
from torch import Tensor

from seqtrain.backends.cpu.library import Library, floats, whole_vectors
from seqtrain.model.noise import Drop

_BLOCKS = 16


def _extent(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def sum_rows(library: Library, x: Tensor) -> Tensor:
    rows, width = _extent(x)
    total, scratch = x.new_empty(width), floats(_BLOCKS, whole_vectors(width))
    library.call(
        "sum_rows",
        *(x.contiguous(), total, scratch, scratch.stride(0), rows, width, torch.get_num_threads()),
    )
    return total


def layer_norm(
    library: Library, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The norm of a contiguous x, and each row's mean and inverse deviation."""
    rows, width = _extent(x)
    out, moments, threads = torch.empty_like(x), floats(rows, 2), torch.get_num_threads()
    library.call("layer_norm", x, weight, bias, out, moments, rows, width, epsilon, threads)
    return out, moments


class LayerNorm(torch.autograd.Function):
    """Returns x and its norm, so that one backward pass also adds the gradients of the two."""

    @staticmethod
    def forward(
        ctx: Any, library: Library, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        out, moments = layer_norm(library, x, weight, bias, epsilon)
        ctx.library = library
        ctx.save_for_backward(x, weight, moments)
        ctx.set_materialize_grads(False)
        return x, out

    @staticmethod
    def backward(ctx: Any, bypass: Tensor | None, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, moments = ctx.saved_tensors
        rows, width = _extent(x)
        grads = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
        scratch = floats(_BLOCKS, 2 * whole_vectors(width))
        ctx.library.call(
            "layer_norm_backward",
            *(x, weight, moments, out_grad.contiguous()),
            None if bypass is None else bypass.contiguous(),
            *(*grads, scratch, scratch.stride(0), rows, width, torch.get_num_threads()),
        )
        return None, *grads, None


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: Library, x: Tensor, residual: Tensor | None, drop: Drop, pattern: Tensor
    ) -> Tensor:
        ctx.library, ctx.drop, ctx.pattern = library, drop, pattern
        if residual is None:
            return _dropped(ctx, x, None, x.new_empty(x.shape))
        return _dropped(ctx, x, residual.contiguous(), x.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        residual_grad = grad if ctx.needs_input_grad[2] else None
        return (
            None,
            _dropped(ctx, grad, None, grad.new_empty(grad.shape)),
            residual_grad,
            None,
            None,
        )


def _dropped(ctx: Any, x: Tensor, residual: Tensor | None, out: Tensor) -> Tensor:
    ctx.library.call(
        "dropout",
        *(x.contiguous(), residual, ctx.pattern, ctx.drop.offsets.contiguous(), out),
        *(*_extent(x), ctx.drop.gain, torch.get_num_threads()),
    )
    return out
