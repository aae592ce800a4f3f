"""A trained parameter with its fp32 master and its fp32 gradient sum."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

State = dict[str, Tensor]
"""What an optimiser keeps for one parameter."""


class Target(NamedTuple):
    """What an optimiser steps, in place. All fp32."""

    name: str
    value: Tensor
    grad: Tensor
    state: State


class Slot:
    """Its gradient is dense, and every element is updated."""

    def __init__(self, name: str, parameter: Tensor, master: Tensor | None, is_table: bool) -> None:
        self.name = name
        self.parameter = parameter
        """What the model computes with."""
        self.master = master
        """Its fp32 value: the parameter itself in fp32, and None where no masters are kept."""
        self.is_table = is_table
        """A table gets rows until the backward pass is over, so it is never ready early."""
        self.grad = self._empty_gradient()

    @property
    def value(self) -> Tensor:
        """The most exact copy."""
        return self.parameter.detach() if self.master is None else self.master

    @property
    def whole_grad(self) -> Tensor:
        """The gradient in the parameter's shape."""
        return self.grad

    def _empty_gradient(self) -> Tensor:
        return torch.zeros_like(self.value, dtype=torch.float32)

    def add_rows(self, ids: Tensor, rows: Tensor, real: Tensor) -> None:
        """A RowSink. Padding's rows are zero, so they need no masking here."""
        self.grad.index_add_(0, ids, rows.float())

    def summands(self) -> list[Tensor]:
        """The tensors of fixed shape that must be summed over the workers, in place."""
        return [self.grad]

    def clear(self) -> None:
        for tensor in self.summands():
            tensor.zero_()

    @contextmanager
    def stepping(self, value: Tensor, state: State) -> Iterator[Target]:
        """The part of `value` and `state` that this update may change."""
        yield Target(self.name, value, self.grad, state)

    def publish(self) -> None:
        """Round the master into the model."""
        if self.master is not None and self.master.dtype != self.parameter.dtype:
            self.parameter.detach().copy_(self.master)


class SparseSlot(Slot):
    """A table whose gradient holds only the rows looked up: `grad[i]` is row `rows[i]`."""

    def __init__(self, name: str, parameter: Tensor, master: Tensor | None) -> None:
        super().__init__(name, parameter, master, is_table=True)
        self.rows = torch.zeros(0, dtype=torch.int64, device=parameter.device)
        self._pieces: list[tuple[Tensor, Tensor]] = []

    @property
    def whole_grad(self) -> Tensor:
        return super()._empty_gradient().index_add_(0, self.rows, self.grad)

    def _empty_gradient(self) -> Tensor:
        return self.parameter.new_zeros(0, self.parameter.shape[1], dtype=torch.float32)

    def add_rows(self, ids: Tensor, rows: Tensor, real: Tensor) -> None:
        self._pieces.append((ids[real], rows[real].float()))

    def coalesce(self) -> None:
        """Merge the added rows into `rows` and `grad`, each row once: norms need that."""
        if self._pieces:
            pieces = [(self.rows, self.grad), *self._pieces]
            ids, grads = (torch.cat(part) for part in zip(*pieces, strict=True))
            self.rows, places = ids.unique(return_inverse=True)
            self.grad = grads.new_zeros(len(self.rows), grads.shape[1]).index_add_(0, places, grads)
            self._pieces.clear()

    def summands(self) -> list[Tensor]:
        return []

    def clear(self) -> None:
        self.rows, self.grad = self.rows[:0], self._empty_gradient()
        self._pieces.clear()

    @contextmanager
    def stepping(self, value: Tensor, state: State) -> Iterator[Target]:
        rows = self.rows
        part = Target(self.name, value[rows], self.grad, {k: t[rows] for k, t in state.items()})
        yield part
        value[rows] = part.value
        for key, tensor in state.items():
            tensor[rows] = part.state[key]

    def publish(self) -> None:
        if self.master is not None and self.master.dtype != self.parameter.dtype:
            self.parameter.detach()[self.rows] = self.master[self.rows].to(self.parameter.dtype)


class MaskedSlot(Slot):
    """What SparseSlot computes, in fixed shapes: rows that were not looked up are put back."""

    def __init__(self, name: str, parameter: Tensor, master: Tensor | None) -> None:
        super().__init__(name, parameter, master, is_table=True)
        self.lookups = parameter.new_zeros(len(parameter), dtype=torch.float32)

    def add_rows(self, ids: Tensor, rows: Tensor, real: Tensor) -> None:
        super().add_rows(ids, rows, real)
        self.lookups.index_add_(0, ids, real.float())

    def summands(self) -> list[Tensor]:
        return [self.grad, self.lookups]

    @contextmanager
    def stepping(self, value: Tensor, state: State) -> Iterator[Target]:
        with changing_only_where(self.lookups[:, None] > 0, [value, *state.values()]):
            yield Target(self.name, value, self.grad, state)


@contextmanager
def changing_only_where(allowed: Tensor, tensors: list[Tensor]) -> Iterator[None]:
    """Undo the block's changes where `allowed` is False: a decision that the host never sees."""
    before = [tensor.clone() for tensor in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        tensor.copy_(torch.where(allowed, tensor, old))
