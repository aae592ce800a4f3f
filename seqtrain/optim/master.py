"""A trained parameter with its fp32 master weights and gradient, alone or in a flat buffer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.ops.reference import Ops

State = dict[str, Tensor]
"""The optimiser's tensors for one parameter, by kind, such as exp_avg."""

# Views start at multiples of this many elements, or matmuls and fused kernels take a slow path.
ALIGNMENT = 32


class StepInputs(NamedTuple):
    """The values that change from step to step, as 0-d tensors."""

    lr: Tensor
    number: Tensor
    """Steps count from 1."""
    finite: Tensor | None = None
    """False skips the step. This is None in a run that never skips one."""


class StepTensors(NamedTuple):
    """The fp32 tensors that an optimiser changes in place."""

    value: Tensor
    grad: Tensor
    state: State


class MasterParameter:
    """A parameter whose gradient is dense, and whose every element is updated."""

    def __init__(
        self, name: str, weight: Tensor, master: Tensor | None, *, is_embedding: bool = False
    ) -> None:
        self.name = name
        self.weight = weight
        """The tensor that the model computes with."""
        self.master = master
        """The fp32 copy. In fp32 it is the weight itself, and it is None if no copy is kept."""
        self.is_embedding = is_embedding
        """An embedding's gradient is complete only when the whole backward pass is over."""
        self.grad = self._zeros()

    @property
    def members(self) -> Sequence["MasterParameter"]:
        """The model's parameters that this one consists of."""
        return [self]

    @property
    def value(self) -> Tensor:
        """The master copy if there is one, and otherwise the weight."""
        return self.weight.detach() if self.master is None else self.master

    @property
    def has_separate_master(self) -> bool:
        return self.master is not None and self.master.dtype != self.weight.dtype

    @property
    def dense_grad(self) -> Tensor:
        return self.grad

    def _zeros(self) -> Tensor:
        return torch.zeros_like(self.value, dtype=torch.float32)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Split a tensor that is laid out like `value` into each member's part."""
        return [tensor]

    def add_rows(self, ops: Ops, ids: Tensor, rows: Tensor, real: Tensor) -> None:
        """Serve as a RowSink. The gradient rows of padding are zero, so they need no mask."""
        ops.add_rows(self.grad, ids, rows)

    def summands(self) -> list[Tensor]:
        """Return the tensors of fixed shape that must be summed in place over the workers."""
        return [self.grad]

    def zero_grad(self) -> None:
        for tensor in self.summands():
            tensor.zero_()

    @contextmanager
    def stepping(self, value: Tensor, state: State) -> Iterator[StepTensors]:
        """Yield the part of `value` and `state` that this update may change."""
        yield StepTensors(value, self.grad, state)

    def copy_to_model(self) -> None:
        if self.has_separate_master:
            self.set_weight(self.value)

    def model_weight(self) -> Tensor:
        """Return what `set_weight` overwrites."""
        return self.weight.detach()

    def set_weight(self, value: Tensor) -> None:
        self.weight.detach().copy_(value)


class FlatParameter(MasterParameter):
    """Dense parameters of one dtype in one flat buffer. Their tensors become views of it."""

    def __init__(self, members: Sequence[MasterParameter]) -> None:
        first, self._members = members[0], members
        weight, weights = flatten([member.weight.detach() for member in members])
        master, masters = weight, weights
        if first.has_separate_master:
            master, masters = flatten([member.value for member in members])
        super().__init__(
            f"{first.name} to {members[-1].name}",
            weight,
            None if first.master is None else master,
            is_embedding=first.is_embedding,
        )
        for member, weight_view, master_view in zip(members, weights, masters, strict=True):
            member.weight.data = weight_view
            member.master = None if self.master is None else master_view
        self.set_grad(self.grad)

    def set_grad(self, grad: Tensor) -> None:
        self.grad = grad
        for member, part in zip(self._members, self.split(grad), strict=True):
            member.grad = part

    @property
    def members(self) -> Sequence[MasterParameter]:
        return self._members

    def split(self, tensor: Tensor) -> list[Tensor]:
        return _views(tensor, [member.weight for member in self._members])


class SparseParameter(MasterParameter):
    """An embedding with a sparse gradient: `grad[i]` is the gradient of row `rows[i]`."""

    def __init__(self, name: str, weight: Tensor, master: Tensor | None) -> None:
        super().__init__(name, weight, master, is_embedding=True)
        self.rows = torch.zeros(0, dtype=torch.int64, device=weight.device)
        self._pieces: list[tuple[Tensor, Tensor]] = []

    @property
    def dense_grad(self) -> Tensor:
        return super()._zeros().index_add_(0, self.rows, self.grad)

    def _zeros(self) -> Tensor:
        return self.weight.new_zeros(0, self.weight.shape[1], dtype=torch.float32)

    def add_rows(self, ops: Ops, ids: Tensor, rows: Tensor, real: Tensor) -> None:
        self._pieces.append((ids[real], rows[real].float()))

    def coalesce(self) -> None:
        """Merge the added rows into `rows` and `grad`. Norms need each row to occur once."""
        if self._pieces:
            pieces = [(self.rows, self.grad), *self._pieces]
            ids, grads = (torch.cat(part) for part in zip(*pieces, strict=True))
            self.rows, inverse = ids.unique(return_inverse=True)
            self.grad = grads.new_zeros(len(self.rows), grads.shape[1])
            self.grad.index_add_(0, inverse, grads)
            self._pieces.clear()

    def summands(self) -> list[Tensor]:
        return []

    def zero_grad(self) -> None:
        self.rows, self.grad = self.rows[:0], self._zeros()
        self._pieces.clear()

    @contextmanager
    def stepping(self, value: Tensor, state: State) -> Iterator[StepTensors]:
        rows = self.rows
        part = StepTensors(value[rows], self.grad, {kind: t[rows] for kind, t in state.items()})
        yield part
        value[rows] = part.value
        for kind, tensor in state.items():
            tensor[rows] = part.state[kind]

    def copy_to_model(self) -> None:
        if self.has_separate_master:
            self.weight.detach()[self.rows] = self.value[self.rows].to(self.weight.dtype)


class RepeatingSparseParameter(SparseParameter):
    """Keeps an entry for every lookup, because only the device knows which ones repeat a row.

    A row's first entry holds its gradient and decides its step.
    """

    def add_rows(self, ops: Ops, ids: Tensor, rows: Tensor, real: Tensor) -> None:
        self._pieces.append((torch.where(real, ids, -1), rows.float()))

    def coalesce(self) -> None:
        if self._pieces:
            ids, grads = (torch.cat(part) for part in zip(*self._pieces, strict=True))
            # Padding adds zeros to some row.
            ids = torch.where(ids < 0, ids.max().clamp(min=0), ids)
            self.rows = ids.sort().values
            self.grad = torch.zeros_like(grads).index_add_(0, self._first_entries(ids), grads)
            self._pieces.clear()

    def _first_entries(self, ids: Tensor) -> Tensor:
        return torch.searchsorted(self.rows, ids)

    @contextmanager
    def stepping(self, value: Tensor, state: State) -> Iterator[StepTensors]:
        with super().stepping(value, state) as part:
            yield part
            firsts = self._first_entries(self.rows)
            for tensor in (part.value, *part.state.values()):
                tensor.copy_(tensor[firsts])


class MaskedParameter(MasterParameter):
    """Computes what SparseParameter does in fixed shapes, by restoring the unused rows."""

    def __init__(self, name: str, weight: Tensor, master: Tensor | None) -> None:
        super().__init__(name, weight, master, is_embedding=True)
        self.lookups = weight.new_zeros(len(weight), dtype=torch.float32)

    def add_rows(self, ops: Ops, ids: Tensor, rows: Tensor, real: Tensor) -> None:
        super().add_rows(ops, ids, rows, real)
        self.lookups.index_add_(0, ids, real.float())

    def summands(self) -> list[Tensor]:
        return [self.grad, self.lookups]

    @contextmanager
    def stepping(self, value: Tensor, state: State) -> Iterator[StepTensors]:
        with changing_only_where(self.lookups[:, None] > 0, [value, *state.values()]):
            yield StepTensors(value, self.grad, state)


@contextmanager
def changing_only_where(allowed: Tensor, tensors: list[Tensor]) -> Iterator[None]:
    """Undo the block's changes where `allowed` is False, without reading it on the host."""
    before = [tensor.clone() for tensor in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        tensor.copy_(torch.where(allowed, tensor, old))


def flatten(tensors: Sequence[Tensor], like: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
    """Copy the tensors into one buffer, and return it with their views. Its gaps hold zeros.

    The buffer has the dtype and the device of `like`, or else of the first tensor.
    """
    flat = (tensors[0] if like is None else like).new_zeros(sum(map(padded_size, tensors)))
    pairs = zip(_views(flat, tensors), tensors, strict=True)
    return flat, [view.copy_(tensor) for view, tensor in pairs]


def _views(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = zip(flat.split([padded_size(tensor) for tensor in like]), like, strict=True)
    return [part[: tensor.numel()].view(tensor.shape) for part, tensor in parts]


def padded_size(tensor: Tensor) -> int:
    return tensor.numel() + -tensor.numel() % ALIGNMENT
