"""Data parallelism over torch.distributed, plain and with ZeRO. Gradients are summed in fp32."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from seqtrain.backends.base import ProcessGroup
from seqtrain.model.transformer import Transformer
from seqtrain.optim.master import (
    FlatParameter,
    MasterParameter,
    SparseParameter,
    State,
    flatten,
    padded_size,
)
from seqtrain.optim.parameters import Parameters, cpu_copy
from seqtrain.optim.precision import Precision


class _Message(NamedTuple):
    tensor: Tensor
    payload: Tensor
    work: dist.Work


class DataParallel(Parameters):
    """Every worker holds the whole model, and each flat buffer's gradient is one all-reduce.

    In an update's last backward pass, a buffer's all-reduce starts as soon as it is complete. All
    workers send the buffers in the same order, whatever order autograd fills them in.
    """

    exchanges_in_backward = True

    def __init__(
        self,
        model: Transformer,
        precision: Precision,
        device: torch.device,
        num_sums: int,
        buffer_bytes: float,
        *,
        sends_bf16: bool = False,
    ) -> None:
        _broadcast_parameters(model, device)
        super().__init__(model, precision, device, num_sums, buffer_bytes)
        self._flat = [buffer for buffer in self.buffers if isinstance(buffer, FlatParameter)]
        self._early = [buffer for buffer in self._flat if not buffer.is_embedding]
        # The sums and the embeddings' gradients are complete last, and share one all-reduce.
        late = self._flat[len(self._early) :]
        self._last_message, (self.sums, *grads) = flatten([self.sums, *(b.grad for b in late)])
        for buffer, grad in zip(late, grads, strict=True):
            buffer.set_grad(grad)
        self._complete: set[MasterParameter] | None = None
        self._sends_bf16 = sends_bf16
        self._sent: list[_Message] = []

    def _sparse_parameter(
        self, name: str, weight: Tensor, master: Tensor | None
    ) -> MasterParameter:
        # Merging repeated rows costs a wait for the device, but each row is then sent only once.
        return SparseParameter(name, weight, master)

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        self._complete = set() if is_last else None
        try:
            super().backward(loss, is_last=is_last)
        finally:
            self._complete = None

    def _take_gradient(self, parameter: MasterParameter, weight: Tensor) -> None:
        super()._take_gradient(parameter, weight)
        if self._complete is None:
            return
        self._complete.add(parameter)
        for buffer in self._early[len(self._sent) :]:
            if not self._complete.issuperset(buffer.members):
                break
            self._add_gradients()
            self._send(buffer.grad)

    def _send(self, tensor: Tensor) -> None:
        payload = tensor.bfloat16() if self._sends_bf16 else tensor
        self._sent.append(_Message(tensor, payload, dist.all_reduce(payload, async_op=True)))

    def start_over(self) -> bool:
        return not self._sent and super().start_over()

    def all_reduce(self) -> None:
        for buffer in self._early[len(self._sent) :]:
            self._send(buffer.grad)
        if self._sends_bf16:  # bf16 cannot hold the token counts exactly.
            dist.all_reduce(self.sums)
        self._send(self._last_message[padded_size(self.sums) if self._sends_bf16 else 0 :])
        for parameter in self.buffers:
            if isinstance(parameter, SparseParameter):
                _all_reduce_rows(parameter)
        self._wait()

    def zero_grad(self) -> None:
        self._wait()
        super().zero_grad()

    def _wait(self) -> None:
        sent, self._sent = self._sent, []
        for tensor, payload, work in sent:
            work.wait()
            if payload is not tensor:
                tensor.copy_(payload)


class ZeroDataParallel(DataParallel):
    """--zero-sharding os: one worker keeps a parameter's master and optimiser state, and steps it.

    No parameter is split, so optimisers that need a whole matrix work unchanged.
    """

    exchanges_in_update = True

    def __init__(
        self,
        model: Transformer,
        precision: Precision,
        device: torch.device,
        num_sums: int,
        buffer_bytes: float,
        group: ProcessGroup,
        *,
        sends_bf16: bool = False,
    ) -> None:
        self._group = group
        # A buffer holds one owner's parameters, so it must be smaller to be complete as early.
        super().__init__(
            model, precision, device, num_sums, buffer_bytes / group.size, sends_bf16=sends_bf16
        )
        self._owner |= {buffer: self._owner[buffer.members[0]] for buffer in self.buffers}
        for parameter, owner in self._owner.items():
            if owner != group.rank:
                parameter.master = None
        self._owned = [i for i, p in enumerate(self.trained) if self._owner[p] == group.rank]
        self._owned_on_device = torch.tensor(self._owned, dtype=torch.int64, device=device)

    def _flatten(self, buffer_bytes: float) -> list[MasterParameter]:
        owners = balance([parameter.weight.numel() for parameter in self.trained], self._group.size)
        self._owner = dict(zip(self.trained, owners, strict=True))
        return super()._flatten(buffer_bytes)

    def _buffer_kind(self, parameter: MasterParameter) -> Hashable:
        return self._owner[parameter], super()._buffer_kind(parameter)

    @property
    def owned_buffers(self) -> list[MasterParameter]:
        return [buffer for buffer in self.buffers if self._owner[buffer] == self._group.rank]

    def norms(self, tensors: Sequence[Tensor], order: int) -> Tensor:
        """Take each norm from the parameter's owner, as only the owner has the master weights."""
        norms = torch.zeros(len(tensors), device=self.device)
        if self._owned:
            norms[self._owned_on_device] = super().norms([tensors[i] for i in self._owned], order)
        dist.all_reduce(norms)
        return norms

    def copy_to_model(self, buffers: Sequence[MasterParameter]) -> None:
        super().copy_to_model(buffers)
        sent = [dist.broadcast(b.weight, self._owner[b], async_op=True) for b in self._flat]
        for buffer in self.buffers:
            if isinstance(buffer, SparseParameter) and len(buffer.rows):
                weight = buffer.weight.detach()
                changed = weight[buffer.rows]
                dist.broadcast(changed, self._owner[buffer])
                weight[buffer.rows] = changed
        for work in sent:
            work.wait()

    def gather(self, states: Mapping[str, State]) -> dict[str, State]:
        local = {name: {k: t.shape for k, t in state.items()} for name, state in states.items()}
        shapes = {name: kinds for part in self._group.gather(local) for name, kinds in part.items()}
        whole: dict[str, State] = {}
        for parameter in self.trained:
            name, state = parameter.name, whole.setdefault(parameter.name, {})
            for kind, shape in shapes[name].items():
                if name in states:
                    tensor = states[name][kind].to(self.device, torch.float32)
                else:
                    tensor = torch.empty(shape, device=self.device)
                dist.broadcast(tensor, self._owner[parameter])
                state[kind] = cpu_copy(tensor) if self._group.rank == 0 else torch.empty(0)
        return whole


def balance(sizes: Sequence[int], workers: int) -> list[int]:
    """Assign each size to a worker: the largest first, each to the worker with the least load."""
    owners, loads = [0] * len(sizes), [0] * workers
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


def _broadcast_parameters(model: Transformer, device: torch.device) -> None:
    """Use rank 0's initial weights, as different processors may round them differently."""
    for parameter in model.parameters():
        on_device = parameter.detach().to(device)
        dist.broadcast(on_device, src=0)
        parameter.detach().copy_(on_device)


def _all_reduce_rows(sparse: SparseParameter) -> None:
    """Gather all workers' ids and rows and merge them, because NCCL has no sparse tensors."""
    sparse.coalesce()
    counts = torch.cat(all_gather_rows(sparse.rows.new_tensor([len(sparse.rows)]), 1)).tolist()

    def gather_unpadded(local: Tensor) -> list[Tensor]:
        parts = all_gather_rows(local, max(1, *counts))
        return [part[:count] for part, count in zip(parts, counts, strict=True)]

    ids, grads = gather_unpadded(sparse.rows), gather_unpadded(sparse.grad)
    sparse.rows, indices = torch.cat(ids).unique(return_inverse=True)
    sparse.grad = sparse.grad.new_zeros(len(sparse.rows), sparse.grad.shape[1])
    # No row repeats within one worker's part, so even a GPU adds them in a fixed order.
    for worker_indices, worker_grads in zip(indices.split(counts), grads, strict=True):
        sparse.grad.index_add_(0, worker_indices, worker_grads)


def all_gather_rows(local: Tensor, rows: int) -> list[Tensor]:
    """Return every worker's tensor, each padded to `rows` rows."""
    padded = local.new_zeros(rows, *local.shape[1:])
    padded[: len(local)] = local
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, padded)
    return parts
