"""--compile: torch.compile takes each layer and the loss.

Equal layers share one graph, so a deep model compiles no longer than a shallow one, and gradients
still leave for the other workers layer by layer. Validation and decoding run uncompiled.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.utils import counters

from seqtrain.errors import RunError
from seqtrain.ops.eager import FusedAttentionOps
from seqtrain.ops.reference import Ops, RowLosses, fusable_softmax_loss

_Result = TypeVar("_Result")
# Encoder and decoder, each with sizes that are fixed at first and free once they have varied.
_MOST_GRAPHS = 64


class CompiledOps(FusedAttentionOps):
    """The compiler gets the reference operations, which it fuses, and torch's attention."""

    def __init__(self, eager: Ops) -> None:
        self.portable_attention_dropout = eager.portable_attention_dropout
        self._eager = eager
        self._graphs_before = counters["stats"]["unique_graphs"]
        torch._dynamo.config.recompile_limit = _MOST_GRAPHS
        # Or a backward graph would be compiled at its first use, where no one explains a failure.
        torch._functorch.config.force_non_lazy_backward_lowering = True

    def compilations(self) -> int:
        return int(counters["stats"]["unique_graphs"] - self._graphs_before)

    def keep_mask(self, offsets: Tensor, width: int, rate: float, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_compiling():
            return super().keep_mask(offsets, width, rate, dtype)
        return self._eager.keep_mask(offsets, width, rate, dtype)

    def unique(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._eager.unique(ids)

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

    def rdrop_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, alpha: float, weights: Tensor
    ) -> RowLosses:
        return _run(Ops.rdrop_loss, self, logits, labels, smoothing, alpha, weights)


def compile_for_training(layer: nn.Module) -> None:
    # Unlike `layer.compile()`, this leaves the hooks of FSDP2 and of the layer probe outside.
    layer.forward = partial(_forward, layer)


def _forward(layer: nn.Module, *arguments: Any, **named: Any) -> Any:
    forward = type(layer).forward
    run = partial(_run, forward) if torch.is_grad_enabled() else forward
    return run(layer, *arguments, **named)


@cache
def _compiled(region: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(region, fullgraph=True)


def _run(region: Callable[..., _Result], *arguments: Any, **named: Any) -> _Result:
    try:
        result: _Result = _compiled(region)(*arguments, **named)
    except TorchDynamoException as error:  # also Inductor's, as for a missing Triton or an old GPU
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause from None
        raise RunError(
            f"torch.compile failed: {str(cause).strip().splitlines()[0]}",
            "It needs a C++ compiler, and on a GPU Triton and Volta or later. Install them, or "
            "leave out --compile.",
        ) from error
    return result
