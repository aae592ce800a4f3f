"""The operations for XLA, written element by element so that its compiler fuses them."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla.core.xla_builder as builder
import torch_xla.core.xla_model as xm
import torch_xla.core.xla_op_registry as registry
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from seqtrain.ops.reference import Ops, fusable_softmax_loss

_LOGITS_PER_CHUNK = 1 << 25
_MOST_CHUNKS = 8  # The loop over the chunks unrolls into the graph.

_GROUP_SIZE = 128  # A search groups this many tokens, the width of a TPU's vector registers.
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class NarrowComparisons(TorchFunctionMode):
    """Gives a Python number the dtype of the tensor that it is compared with, as the CPU does.

    Otherwise torch_xla widens the tensor to 64 bits, which a TPU has to emulate.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name == "isfinite":
            func, name, args = torch.lt, "lt", (args[0].abs(), math.inf)
        if name in _COMPARISONS and len(args) == 2:
            tensor, other = args
            if isinstance(other, int | float) and tensor.device.type == "xla":
                dtype = torch.result_type(tensor, other)
                args = tensor, torch.full((), other, dtype=dtype, device=tensor.device)
        return func(*args, **(kwargs or {}))


def _sort_descending(values: builder.Op) -> builder.Op:
    """Sort along the last axis, with int32 indices. torch's `sort` and `topk` give int64."""
    shape, axis = values.shape(), values.shape().rank - 1
    indices = builder.Op.iota(
        values.builder(), builder.mkshape(builder.Type.S32, shape.sizes), axis
    )
    scalars = [shape.as_scalar()] * 2 + [indices.shape().as_scalar()] * 2
    greater = builder.create_computation("greater", lambda a, b, *_: a > b, scalars)
    return builder.Op.sort([values, indices], greater, axis, is_stable=True)


_sort = registry.register("sort_descending", _sort_descending)


class XlaOps(Ops):
    index_dtype = torch.int32

    def keep_mask(self, offsets: Tensor, width: int, rate: float, dtype: torch.dtype) -> Tensor:
        with NarrowComparisons():  # A recomputed layer runs in `backward`, where no mode is active.
            return super().keep_mask(offsets, width, rate, dtype)

    def layer_norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        # torch_xla's layer norm goes through a batch norm, with statistics in the dtype of x.
        wide = x.float()
        centred = wide - wide.mean(-1, keepdim=True)
        scaled = centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + norm.eps)
        return (scaled * norm.weight.float() + norm.bias.float()).to(x.dtype)

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        chunks = min(_MOST_CHUNKS, -(-rows * vocabulary_size // _LOGITS_PER_CHUNK))
        return -(-rows // chunks)

    def softmax_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return fusable_softmax_loss(logits, labels, smoothing, weights)

    def recompute(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Start the second pass behind a barrier, or the compiler would merge it with the first."""
        autocast = torch.is_autocast_enabled("xla"), torch.get_autocast_dtype("xla")
        upstream: list[Tensor] = []

        def run() -> Tensor:
            if not upstream:
                return layer(x)
            held = [x.detach().clone(), upstream.pop().clone()]
            xm.optimization_barrier_(held)
            with torch.autocast("xla", enabled=autocast[0], dtype=autocast[1]):
                return layer(held[0].requires_grad_(x.requires_grad))

        # Given a tensor, `checkpoint` would look for a module torch.xla, and there is none.
        out: Tensor = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
        if out.requires_grad:  # It does not if the layer and all before it are frozen.
            out.register_hook(upstream.append)
        return out

    def top_k(self, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
        ranked, indices = _sort(values)
        return ranked[..., :count], indices[..., :count]

    def take(self, values: Tensor, indices: Tensor) -> Tensor:
        # On a TPU, torch_xla turns `gather` into a comparison of every index with every position.
        rows, size = values.shape[:2]
        starts = torch.arange(0, rows * size, size, dtype=torch.int32, device=values.device)
        taken = values.flatten(0, 1).index_select(0, (starts[:, None] + indices).flatten())
        return taken.unflatten(0, indices.shape)

    def best_continuations(
        self, log_probs: Tensor, scores: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Here a group is a run of consecutive tokens, so that it is fetched as one row."""
        size = log_probs.shape[2]
        totals = F.pad(log_probs + scores[:, :, None], (0, -size % _GROUP_SIZE), value=-math.inf)
        padded = totals.shape[2]
        groups = totals.flatten(1).unflatten(1, (-1, _GROUP_SIZE))
        _, chosen = self.top_k(groups.amax(2), count)
        best, within = self.top_k(self.take(groups, chosen).flatten(1), count)
        indices = self.take(chosen, within // _GROUP_SIZE) * _GROUP_SIZE + within % _GROUP_SIZE
        return best, indices // padded * size + (indices % padded).clamp(max=size - 1)


class SpmdOps(XlaOps):
    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        # The rows are sharded over the devices, and a chunk of them would lie on only a few.
        return rows
