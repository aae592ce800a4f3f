"""Data parallelism.

Parameters are dealt out whole, so optimisers that need a whole matrix work unchanged.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from seqtrain.backends.base import ProcessGroup
from seqtrain.model.transformer import Transformer
from seqtrain.optim.precision import Precision
from seqtrain.optim.slots import Slot, SparseSlot, State
from seqtrain.optim.weights import Weights, cpu_copy

# Fused kernels take their slow path on tensors that start off a 16-byte boundary.
_ALIGNMENT = 8


class SummedWeights(Weights):
    """Gradients lie in buckets. In an update's last backward pass, each leaves when it is full.

    All workers send the buckets in one order, whatever order autograd fills them in.
    """

    def __init__(
        self, model: Transformer, precision: Precision, device: torch.device, bucket_bytes: float
    ) -> None:
        _copy_from_leader(model, device)
        super().__init__(model, precision, device)
        dense = [slot for slot in reversed(self.slots) if not isinstance(slot, SparseSlot)]
        early = list(_in_groups([slot for slot in dense if not slot.is_table], bucket_bytes))
        tables = [slot for slot in dense if slot.is_table]
        self._members = [{slot.name for slot in group} for group in early]
        self._buckets = [self._bucket(group) for group in early]
        # What is complete only after the backward pass travels in one last bucket.
        last, (self.totals, *grads) = lay_flat([self.totals, *(slot.grad for slot in tables)])
        for slot, grad in zip(tables, grads, strict=True):
            slot.grad = grad
        self._buckets.append(last)
        self._finished: set[str] | None = None
        self._sent: list[dist.Work] = []

    @staticmethod
    def _bucket(slots: list[Slot]) -> Tensor:
        flat, grads = lay_flat([slot.grad for slot in slots])
        for slot, grad in zip(slots, grads, strict=True):
            slot.grad = grad
        return flat

    def backward(self, objective: Tensor, last: bool) -> None:
        self._finished = set() if last else None
        try:
            super().backward(objective, last)
        finally:
            self._finished = None

    def _take_gradient(self, slot: Slot, parameter: Tensor) -> None:
        super()._take_gradient(slot, parameter)
        if self._finished is None:
            return
        self._finished.add(slot.name)
        for members in self._members[len(self._sent) :]:
            if not members <= self._finished:
                break
            self._send_next()

    def _send_next(self) -> None:
        self._sent.append(dist.all_reduce(self._buckets[len(self._sent)], async_op=True))

    def can_start_over(self) -> bool:
        return not self._sent

    def reduce(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send_next()
        for slot in self.slots:
            if isinstance(slot, SparseSlot):
                _sum_rows(slot)
        self._await_sent()

    def clear(self) -> None:
        self._await_sent()
        super().clear()

    def _await_sent(self) -> None:
        sent, self._sent = self._sent, []
        for work in sent:
            work.wait()


def lay_flat(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One buffer, and a copy of each tensor as a view of it."""
    sizes = [-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes))
    parts = zip(flat.split(sizes), tensors, strict=True)
    return flat, [part[: tensor.numel()].view_as(tensor).copy_(tensor) for part, tensor in parts]


def _in_groups(slots: list[Slot], limit_bytes: float) -> Iterator[list[Slot]]:
    group, size = [], 0
    for slot in slots:
        group.append(slot)
        size += slot.grad.nbytes
        if size >= limit_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group


def _copy_from_leader(model: Transformer, device: torch.device) -> None:
    """Hosts with different processors may round one seed's initial weights differently."""
    for parameter in model.parameters():
        travelling = parameter.detach().to(device)
        dist.broadcast(travelling, src=0)
        parameter.detach().copy_(travelling)


def _sum_rows(slot: SparseSlot) -> None:
    """NCCL has no sparse tensors, so every worker gets all ids and rows, and merges them."""
    slot.coalesce()
    counts = torch.cat(all_gather_rows(slot.rows.new_tensor([len(slot.rows)]), 1)).tolist()
    ids, grads = (
        [
            part[:count]
            for part, count in zip(all_gather_rows(own, max(1, *counts)), counts, strict=True)
        ]
        for own in (slot.rows, slot.grad)
    )
    slot.rows, places = torch.cat(ids).unique(return_inverse=True)
    slot.grad = slot.grad.new_zeros(len(slot.rows), slot.grad.shape[1])
    # One worker's rows at a time: none repeats, so even a GPU adds them in the same order for all.
    for own_places, own_grads in zip(places.split(counts), grads, strict=True):
        slot.grad.index_add_(0, own_places, own_grads)


def all_gather_rows(own: Tensor, rows: int) -> list[Tensor]:
    """Every worker's tensor, each padded to `rows`."""
    padded = own.new_zeros(rows, *own.shape[1:])
    padded[: len(own)] = own
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, padded)
    return parts


def deal(sizes: Sequence[int], workers: int) -> list[int]:
    """An owner for each size: the largest first, each to the worker that has least so far."""
    owners, loads = [0] * len(sizes), [0] * workers
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


class ZeroWeights(SummedWeights):
    def __init__(
        self,
        model: Transformer,
        precision: Precision,
        device: torch.device,
        bucket_bytes: float,
        group: ProcessGroup,
    ) -> None:
        super().__init__(model, precision, device, bucket_bytes)
        self._team = group
        owners = deal([slot.parameter.numel() for slot in self.slots], group.size)
        self._owner = {slot.name: owner for slot, owner in zip(self.slots, owners, strict=True)}
        self._own = [index for index, owner in enumerate(owners) if owner == group.rank]
        self._own_places = torch.tensor(self._own, dtype=torch.int64, device=device)
        groups: dict[tuple[int, torch.dtype], list[Slot]] = defaultdict(list)
        for slot, owner in zip(self.slots, owners, strict=True):
            if owner != group.rank:
                slot.master = None
            if not isinstance(slot, SparseSlot):
                groups[owner, slot.parameter.dtype].append(slot)
        self._parcels = [(owner, _parcel(slots)) for (owner, _), slots in groups.items()]

    @property
    def stepped(self) -> list[Slot]:
        return [self.slots[index] for index in self._own]

    def norms(self, tensors: Sequence[Tensor], order: int) -> Tensor:
        """Each from its owner, who alone has the master."""
        assert len(tensors) == len(self.slots)
        norms = torch.zeros(len(tensors), device=self.device)
        if self._own:
            norms[self._own_places] = super().norms([tensors[i] for i in self._own], order)
        dist.all_reduce(norms)
        return norms

    def publish(self) -> None:
        super().publish()
        sent = [dist.broadcast(parcel, owner, async_op=True) for owner, parcel in self._parcels]
        for slot in self.slots:
            if isinstance(slot, SparseSlot) and len(slot.rows):
                table = slot.parameter.detach()
                changed = table[slot.rows]
                dist.broadcast(changed, self._owner[slot.name])
                table[slot.rows] = changed
        for work in sent:
            work.wait()

    def gather_states(self, states: Mapping[str, State]) -> dict[str, State]:
        own = {name: {key: t.shape for key, t in state.items()} for name, state in states.items()}
        shapes = {name: keys for part in self._team.gather(own) for name, keys in part.items()}
        whole: dict[str, State] = {name: {} for name in self._owner if name in shapes}
        for name, state in whole.items():
            for key, shape in shapes[name].items():
                if name in states:
                    tensor = states[name][key].to(self.device, torch.float32)
                else:
                    tensor = torch.empty(shape, device=self.device)
                dist.broadcast(tensor, self._owner[name])
                state[key] = cpu_copy(tensor) if self._team.rank == 0 else torch.empty(0)
        return whole


def _parcel(slots: list[Slot]) -> Tensor:
    """Move the slots' parameters into one buffer, so that they travel as one message."""
    flat, views = lay_flat([slot.parameter.detach() for slot in slots])
    for slot, view in zip(slots, views, strict=True):
        slot.parameter.data = view
        if slot.master is not None and slot.master.dtype == view.dtype:
            slot.master = view
    return flat
