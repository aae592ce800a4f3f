"""C kernels."""

from collections.abc import Callable, Sequence
from ctypes import Structure, c_double, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqtrain.ops.cpu.hardware import has_wide_vectors
from seqtrain.ops.cpu.library import Library, floats, library_for, whole_vectors
from seqtrain.ops.cpu.torch_ops import TorchCpuOps
from seqtrain.ops.dropout import DropoutMask
from seqtrain.ops.loss import RowLosses
from seqtrain.ops.mask import AttentionMask


class COps(TorchCpuOps):
    def __init__(self, libraries: Callable[[torch.dtype], Library | None] = library_for) -> None:
        super().__init__()
        self._libraries = libraries

    def _library(self, x: Tensor, *others: Tensor | None) -> Library | None:
        """Under autocast the operands' formats differ, and torch's operations reconcile them."""
        alike = all(other is None or other.dtype == x.dtype for other in others)
        return self._libraries(x.dtype) if alike else None

    def sum_rows(self, x: Tensor) -> Tensor:
        library = self._library(x)
        return super().sum_rows(x) if library is None else sum_rows(library, x)

    def layer_norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        return self.fork_norm(x, norm)[1]

    def fork_norm(self, x: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
        if (library := self._library(x, norm.weight)) is None:
            return x, super().layer_norm(x, norm)
        if not torch.is_grad_enabled():
            out, _ = layer_norm(library, x.contiguous(), norm.weight, norm.bias, norm.eps)
            return x, out
        both: tuple[Tensor, Tensor]
        both = LayerNorm.apply(library, x, norm.weight, norm.bias, norm.eps)
        return both

    def dropout(
        self, x: Tensor, drop: DropoutMask | None, residual: Tensor | None = None
    ) -> Tensor:
        if drop is None or (library := self._library(x, residual)) is None:
            return super().dropout(x, drop, residual)
        pattern = self.pattern(drop.rate, x.dtype, x.device)
        out: Tensor = Dropout.apply(library, x, residual, drop, pattern)
        return out

    def attention(
        self,
        projections: Sequence[Tensor],
        heads: int,
        mask: AttentionMask,
        drop: DropoutMask | None,
    ) -> Tensor:
        x = projections[0]
        if (library := self._library(*projections)) is None:
            return super().attention(projections, heads, mask, drop)
        width = sum(part.shape[2] for part in projections) // 3
        pattern = None if drop is None else self.pattern(drop.rate, x.dtype, x.device)
        plan = Plan(library, heads, width, mask, drop, pattern)
        out: Tensor = Attention.apply(plan, *projections)
        return out

    def projection(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        library = self._library(weight)
        in_fp32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if library is None or not (in_fp32 and has_wide_vectors()):
            return super().projection(weight)
        return Projection(library, weight)

    def attend_in_beams(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        if (library := self._library(query, keys, values)) is None:
            return super().attend_in_beams(query, keys, values, mask)
        return attend(library, query, keys, values, mask)

    def log_softmax(self, logits: Tensor) -> Tensor:
        if (library := self._library(logits)) is None:
            return super().log_softmax(logits)
        return log_softmax(library, logits)

    def best_continuations(
        self, log_probs: Tensor, scores: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        if (library := self._library(log_probs)) is None:
            return super().best_continuations(log_probs, scores, count)
        return best(library, log_probs, scores, count)

    def softmax_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if (library := self._library(logits)) is None:
            return super().softmax_loss(logits, labels, smoothing, weights)
        logits = logits.contiguous()
        loss, nll, _ = _loss(library, "softmax_loss", logits, labels, weights, smoothing)
        return loss, nll, None if weights is None else logits

    def twin_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, alpha: float, weights: Tensor
    ) -> RowLosses:
        if (library := self._library(logits)) is None:
            return super().twin_loss(logits, labels, smoothing, alpha, weights)
        logits = logits.contiguous()
        loss, nll, penalty = _loss(library, "twin_loss", logits, labels, weights, smoothing, alpha)
        return RowLosses(loss + penalty, loss, nll, logits)


def _loss(
    library: Library,
    name: str,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    *settings: float,
) -> Tensor:
    rows, size, threads = len(labels), logits.shape[1], torch.get_num_threads()
    results = floats(3, rows)
    scratch = floats(threads, 2 * whole_vectors(size + 1))
    library.call(
        name,
        *(logits, labels.contiguous(), None if weights is None else weights.float().contiguous()),
        *(results, scratch, scratch.stride(0), rows, size),
        *map(float, settings),
        threads,
    )
    return results


_POINTERS = ("segments", "first", "stop", "offsets", "pattern", "scratch")
_SIZES = ("scratch_stride", "rows", "queries", "keys", "heads", "head_width", "threads")


class _Heads(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class _Problem(Structure):
    _fields_ = (
        *((name, c_void_p) for name in _POINTERS),
        *((name, c_int64) for name in _SIZES),
        ("gain", c_double),
    )


@dataclass(frozen=True)
class Plan:
    """All that an attention needs besides its projections."""

    library: Library
    heads: int
    width: int
    mask: AttentionMask
    drop: DropoutMask | None
    pattern: Tensor | None

    def call(self, name: str, operands: Sequence[Tensor]) -> None:
        """Each operand is contiguous [B, L, n * D], and stands for n arguments."""
        mask, drop, threads = self.mask, self.drop, torch.get_num_threads()
        rows, queries = mask.first.shape
        head_width = self.width // self.heads
        longest = whole_vectors(max(queries, mask.key_length))
        # The backward pass has nine tiles of tokens by channels and two of queries by keys.
        scratch = floats(threads, longest * (9 * whole_vectors(head_width) + 2 * longest))
        indices = [x.contiguous() for x in (mask.segments, mask.first, mask.stop)]
        offsets = None if drop is None else drop.offsets.contiguous()
        problem = _Problem(
            *(x if x is None else x.data_ptr() for x in (*indices, offsets, self.pattern, scratch)),
            *(scratch.stride(0), rows, queries, mask.key_length, self.heads, head_width, threads),
            1.0 if drop is None else drop.gain,
        )
        parts = (
            _Heads(x.data_ptr() + start * x.element_size(), x.shape[2])
            for x in operands
            for start in range(0, x.shape[2], self.width)
        )
        self.library.call(name, problem, *parts)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *projections: Tensor) -> Tensor:
        inputs = [x.contiguous() for x in projections]
        out = inputs[0].new_empty(*inputs[0].shape[:2], plan.width)
        plan.call("attention", [*inputs, out])
        ctx.plan = plan
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [torch.empty_like(x) for x in inputs]
        ctx.plan.call("attention_backward", [*inputs, out_grad.contiguous(), *grads])
        return None, *grads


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
        ctx: Any,
        library: Library,
        x: Tensor,
        residual: Tensor | None,
        drop: DropoutMask,
        pattern: Tensor,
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


_PANEL = 32


class Projection:
    """Lays its weight out once. MKL does that for each product, which a few rows do not repay."""

    def __init__(self, library: Library, weight: Tensor) -> None:
        self._library, self._outputs = library, len(weight)
        padded = F.pad(weight.detach(), (0, 0, 0, -self._outputs % _PANEL))
        self._panels = padded.unflatten(0, (-1, _PANEL)).mT.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        *leading, depth = x.shape
        out = floats(*leading, self._outputs)
        self._library.call(
            "project",
            *(x.float().contiguous(), self._panels, out),
            *(x.numel() // depth, depth, self._outputs, torch.get_num_threads()),
        )
        return out


def attend(library: Library, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    rows, beam, heads, width = query.shape
    length, threads = keys.shape[2], torch.get_num_threads()
    # The caches are usually the filled start of longer ones, and must not be copied.
    room = keys.stride(1) // width
    if not keys.stride() == values.stride() == (heads * room * width, room * width, width, 1):
        keys, values, room = keys.contiguous(), values.contiguous(), length
    query = query.contiguous()
    out, scratch = torch.empty_like(query), floats(threads, 2, whole_vectors(length))
    library.call(
        "attend_in_beams",
        *(query, keys, values, mask.float().contiguous(), out, scratch, scratch.shape[2]),
        *(rows, beam, heads, width, room, length, mask.shape[1], threads),
    )
    return out


def log_softmax(library: Library, logits: Tensor) -> Tensor:
    logits, size = logits.contiguous(), logits.shape[-1]
    rows = logits.numel() // size
    library.call("log_softmax_in_place", logits, rows, size, torch.get_num_threads())
    return logits


def best(library: Library, log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, beam, size = log_probs.shape
    count = min(count, beam * size)
    totals = floats(rows, count)
    places = torch.empty_like(totals, dtype=torch.int64)
    library.call(
        "best_continuations",
        *(log_probs.float().contiguous(), scores.float().contiguous(), totals, places),
        *(rows, beam, size, count, torch.get_num_threads()),
    )
    return totals, places
