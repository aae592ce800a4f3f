"""CPU kernels in C for all but training's matrix products, wherever a compiler can build them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from seqtrain.backends.cpu import c_attention, c_rows, c_search
from seqtrain.backends.cpu.features import has_wide_vectors
from seqtrain.backends.cpu.kernels import CpuKernels
from seqtrain.backends.cpu.library import Library, floats, library_for, whole_vectors
from seqtrain.loss import RowLosses
from seqtrain.model.noise import Drop
from seqtrain.model.visibility import Visibility


class CKernels(CpuKernels):
    def __init__(self, libraries: Callable[[torch.dtype], Library | None] = library_for) -> None:
        super().__init__()
        self._libraries = libraries

    def _library(self, x: Tensor, *others: Tensor | None) -> Library | None:
        """Under autocast the operands' formats differ, and torch's operations reconcile them."""
        alike = all(other is None or other.dtype == x.dtype for other in others)
        return self._libraries(x.dtype) if alike else None

    def sum_rows(self, x: Tensor) -> Tensor:
        library = self._library(x)
        return super().sum_rows(x) if library is None else c_rows.sum_rows(library, x)

    def layer_norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        return self.fork_norm(x, norm)[1]

    def fork_norm(self, x: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
        if (library := self._library(x, norm.weight)) is None:
            return x, super().layer_norm(x, norm)
        if not torch.is_grad_enabled():
            out, _ = c_rows.layer_norm(library, x.contiguous(), norm.weight, norm.bias, norm.eps)
            return x, out
        both: tuple[Tensor, Tensor]
        both = c_rows.LayerNorm.apply(library, x, norm.weight, norm.bias, norm.eps)
        return both

    def dropout(self, x: Tensor, drop: Drop | None, residual: Tensor | None = None) -> Tensor:
        if drop is None or (library := self._library(x, residual)) is None:
            return super().dropout(x, drop, residual)
        pattern = self.pattern(drop.rate, x.dtype, x.device)
        out: Tensor = c_rows.Dropout.apply(library, x, residual, drop, pattern)
        return out

    def attention(
        self, projections: Sequence[Tensor], heads: int, sees: Visibility, drop: Drop | None
    ) -> Tensor:
        x = projections[0]
        if (library := self._library(*projections)) is None:
            return super().attention(projections, heads, sees, drop)
        width = sum(part.shape[2] for part in projections) // 3
        pattern = None if drop is None else self.pattern(drop.rate, x.dtype, x.device)
        plan = c_attention.Plan(library, heads, width, sees, drop, pattern)
        out: Tensor = c_attention.Attention.apply(plan, *projections)
        return out

    def projection(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        library = self._library(weight)
        in_fp32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if library is None or not (in_fp32 and has_wide_vectors()):
            return super().projection(weight)
        return c_search.Projection(library, weight)

    def attend_in_beams(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        if (library := self._library(query, keys, values)) is None:
            return super().attend_in_beams(query, keys, values, mask)
        return c_search.attend(library, query, keys, values, mask)

    def log_softmax(self, logits: Tensor) -> Tensor:
        if (library := self._library(logits)) is None:
            return super().log_softmax(logits)
        return c_search.log_softmax(library, logits)

    def best_continuations(
        self, log_probs: Tensor, scores: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        if (library := self._library(log_probs)) is None:
            return super().best_continuations(log_probs, scores, count)
        return c_search.best(library, log_probs, scores, count)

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
