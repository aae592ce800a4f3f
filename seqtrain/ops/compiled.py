"""--compile: torch.compile takes each layer and the loss.

Equal layers share one graph, so a deep model compiles no longer than a shallow one, and gradients
still leave for the other workers layer by layer. Validation and decoding run uncompiled.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from seqtrain.errors import RunError
from seqtrain.ops.eager import FusedAttentionKernels
from seqtrain.ops.loss import RowLosses, fusable_softmax_loss
from seqtrain.ops.reference import Ops

_Result = TypeVar("_Result")
# Encoder and decoder, each with sizes that are fixed at first and free once they have varied.
_MOST_GRAPHS = 64


class CompiledOps(FusedAttentionKernels):
    """The compiler gets the portable operations, which it fuses, and torch's attention."""

    def __init__(self, eager: Ops) -> None:
        self.portable_attention_dropout = eager.portable_attention_dropout
        self._eager = eager
        self._graphs_before = counters["stats"]["unique_graphs"]
        torch._dynamo.config.recompile_limit = _MOST_GRAPHS

    def compilations(self) -> int:
        return int(counters["stats"]["unique_graphs"] - self._graphs_before)

    def fused(self, region: Callable[..., _Result], *arguments: Any) -> _Result:
        return _run(region, *arguments) if torch.is_grad_enabled() else region(*arguments)

    def keep_mask(self, offsets: Tensor, width: int, rate: float, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_compiling():
            return super().keep_mask(offsets, width, rate, dtype)
        return self._eager.keep_mask(offsets, width, rate, dtype)

    def distinct(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._eager.distinct(ids)

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        # Equal chunks share a graph.
        chunks = -(-rows // self._eager.loss_chunk_rows(rows, vocabulary_size))
        return -(-rows // chunks)

    def softmax_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if weights is None:
            return self._eager.softmax_loss(logits, labels, smoothing, None)
        if torch.compiler.is_compiling():
            return fusable_softmax_loss(logits, labels, smoothing, weights)
        return _run(fusable_softmax_loss, logits, labels, smoothing, weights)

    def twin_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, alpha: float, weights: Tensor
    ) -> RowLosses:
        return _run(Ops.twin_loss, self, logits, labels, smoothing, alpha, weights)


@cache
def _compiled(region: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(region, fullgraph=True)


def _run(region: Callable[..., _Result], *arguments: Any) -> _Result:
    try:
        result: _Result = _compiled(region)(*arguments)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise RunError(
            f"torch.compile failed: {str(error.inner_exception).splitlines()[0]}",
            "It needs a C++ compiler, and Triton on a GPU. Install them, or leave out --compile.",
        ) from error
    return result
