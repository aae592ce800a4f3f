"""--compile, which runs each layer and the loss through torch.compile.

Equal layers share one graph, so a deep model compiles as quickly as a shallow one, and the
all-reduce still overlaps the backward pass. Validation and decoding run uncompiled.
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
# The encoder and the decoder recompile whenever one more of their sizes turns out to vary.
_MOST_GRAPHS = 64


class CompiledOps(FusedAttentionOps):
    """Gives the compiler the reference implementations to fuse, and torch's attention."""

    def __init__(self, eager: Ops) -> None:
        self._eager = eager
        self._graphs_before = counters["stats"]["unique_graphs"]
        torch._dynamo.config.recompile_limit = _MOST_GRAPHS
        # Compile the backward graph at once, so that `_run` can explain a failure.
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
    # Inductor's errors, such as a missing Triton, are included.
    except TorchDynamoException as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause from None
        raise RunError(
            f"torch.compile failed: {str(cause).strip().splitlines()[0]}",
            "It needs a C++ compiler, and on a GPU Triton and Volta or later. Install them, or "
            "leave out --compile.",
        ) from error
    return result
