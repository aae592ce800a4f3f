"""Attention through c/attention.c."""

from collections.abc import Sequence
from ctypes import Structure, c_double, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqtrain.backends.cpu.library import Library, floats, whole_vectors
from seqtrain.model.noise import Drop
from seqtrain.model.visibility import Visibility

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
    sees: Visibility
    drop: Drop | None
    pattern: Tensor | None

    def call(self, name: str, operands: Sequence[Tensor]) -> None:
        """Each operand is contiguous [B, L, n * D], and stands for n arguments."""
        sees, drop, threads = self.sees, self.drop, torch.get_num_threads()
        rows, queries = sees.first.shape
        head_width = self.width // self.heads
        longest = whole_vectors(max(queries, sees.key_length))
        # The backward pass has nine tiles of tokens by channels and two of queries by keys.
        scratch = floats(threads, longest * (9 * whole_vectors(head_width) + 2 * longest))
        indices = [x.contiguous() for x in (sees.segments, sees.first, sees.stop)]
        offsets = None if drop is None else drop.offsets.contiguous()
        problem = _Problem(
            *(x if x is None else x.data_ptr() for x in (*indices, offsets, self.pattern, scratch)),
            *(scratch.stride(0), rows, queries, sees.key_length, self.heads, head_width, threads),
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
