"""Stacks the gradients, master weights and optimiser state of equally shaped layer weights.

Each input and output of a graph costs the host time, whatever its size. A flat buffer would save as
much, but a TPU stores a matrix in tiles, and only a stack preserves those.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
import torch_xla.core.xla_builder as builder
import torch_xla.core.xla_op_registry as registry
from torch import Tensor

from seqtrain.optim.master import MasterParameter

_MOST_BYTES = 256 << 20
"""The largest size of a stack's gradients, which also bounds an update's temporary tensors."""


def _add_to_slice(stack: builder.Op, index: builder.Op, addend: builder.Op) -> builder.Op:
    zero = builder.Op.scalar(stack.builder(), 0, dtype=builder.Type.S32)
    start = [index, *[zero] * (stack.shape().rank - 1)]
    total = stack.dynamic_slice(start, addend.shape().sizes) + addend
    return stack.dynamic_update_slice(total, start)


_added_at = registry.register("add_to_slice", _add_to_slice)


class StackMember(MasterParameter):
    """Slices its gradient and master at each use, as a kept slice would become a graph output."""

    stack: "StackedParameter"
    index: int

    def __init__(
        self, name: str, weight: Tensor, master: Tensor | None, *, is_embedding: bool
    ) -> None:
        self.name, self.weight, self.master, self.is_embedding = name, weight, master, is_embedding

    @property
    def grad(self) -> Tensor:  # type: ignore[override]
        return self.stack.grad[self.index]

    @property
    def value(self) -> Tensor:
        return self.weight.detach() if self.stack.master is None else self.stack.master[self.index]

    def add_gradient(self, grad: Tensor) -> None:
        """Add in place. With a constant index, XLA would first copy the whole stack."""
        stack = self.stack
        stack.grad.copy_(_added_at(stack.grad, stack.indices[self.index], grad.float()[None]))


class StackedParameter(MasterParameter):
    """An optimiser sees this as one parameter [N, ...]. The model's weights stay separate."""

    def __init__(self, parts: Sequence[StackMember]) -> None:
        first, self.parts = parts[0], parts
        self.name, self.is_embedding = f"stack of {first.name}", first.is_embedding
        masters = [part.master for part in parts if part.master is not None]
        self.master = torch.stack(masters) if first.has_separate_master else None
        self.grad = self._zeros()
        self.indices = torch.arange(len(parts), dtype=torch.int32).to(first.weight.device)
        for index, part in enumerate(parts):
            part.stack, part.index, part.master = self, index, None

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A copy, which exists only inside the graph that uses it."""
        return torch.stack([part.weight.detach() for part in self.parts])

    def set_weight(self, value: Tensor) -> None:
        for part, weight in zip(self.parts, value.unbind(), strict=True):
            part.weight.detach().copy_(weight)


def stack_alike(parameters: Sequence[StackMember]) -> Iterator[StackedParameter]:
    """Stack the layers' parameters by shape. Optimisers may treat the others differently."""
    alike: dict[Hashable, list[StackMember]] = defaultdict(list)
    for parameter in parameters:
        kind = parameter.weight.shape, parameter.weight.dtype
        alike[kind if ".layers." in parameter.name else parameter].append(parameter)
    for parts in alike.values():
        limit = max(1, _MOST_BYTES // (4 * parts[0].weight.numel()))
        for start in range(0, len(parts), limit):
            yield StackedParameter(parts[start : start + limit])
