"""--zero-sharding os: one worker keeps each parameter's master and optimiser state, and steps it.

Parameters are dealt out whole, so optimisers that need a whole matrix work unchanged.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from seqtrain.backends.distributed.summed import SummedWeights, lay_flat
from seqtrain.backends.protocol import Team
from seqtrain.model.transformer import Transformer
from seqtrain.optim.precision import Precision
from seqtrain.optim.slots import Slot, SparseSlot, State
from seqtrain.optim.weights import cpu_copy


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
        team: Team,
    ) -> None:
        super().__init__(model, precision, device, bucket_bytes)
        self._team = team
        owners = deal([slot.parameter.numel() for slot in self.slots], team.size)
        self._owner = {slot.name: owner for slot, owner in zip(self.slots, owners, strict=True)}
        self._own = [index for index, owner in enumerate(owners) if owner == team.rank]
        self._own_places = torch.tensor(self._own, dtype=torch.int64, device=device)
        groups: dict[tuple[int, torch.dtype], list[Slot]] = defaultdict(list)
        for slot, owner in zip(self.slots, owners, strict=True):
            if owner != team.rank:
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
