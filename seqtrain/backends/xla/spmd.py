"""One program over all devices: batches are split by rows, optimiser state along one axis."""

from collections.abc import Mapping, Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor

from seqtrain.backends.base import ProcessGroup
from seqtrain.backends.xla.backend import ReplicaBackend
from seqtrain.backends.xla.weights import XlaWeights
from seqtrain.data.batch import Batch, concatenate
from seqtrain.model.transformer import Transformer
from seqtrain.ops.xla import SpmdOps
from seqtrain.optim.precision import Precision
from seqtrain.optim.slots import Slot, State
from seqtrain.optim.weights import Weights, cpu_copy

_AXIS = "data"


class Mesh:
    """Every device of the job, in a line."""

    def __init__(self) -> None:
        self.size: int = xr.global_runtime_device_count()
        self.local_size: int = xr.addressable_runtime_device_count()
        self._mesh = xs.Mesh(range(self.size), (self.size,), (_AXIS,))
        self.own_rows = xs.ShardingSpec(self._mesh, (_AXIS, None), minibatch=True)
        """For a matrix of which each host sends just the rows for its own devices."""

    def shard(self, tensor: Tensor) -> None:
        """Split along the first axis that divides evenly, or else along the longest."""
        sizes = list(tensor.shape)
        axis = sizes.index(next((n for n in sizes if n % self.size == 0), max(sizes)))
        if sizes[axis] < self.size:
            return self.replicate(tensor)
        spec = tuple(_AXIS if index == axis else None for index in range(len(sizes)))
        xs.mark_sharding(tensor, self._mesh, spec)
        return None

    def replicate(self, tensor: Tensor) -> None:
        xs.mark_sharding(tensor, self._mesh, (None,) * tensor.dim())

    def sum_over_hosts(self, values: Tensor) -> Tensor:
        """values [N] -> [N], on the CPU"""
        rows = torch.zeros(self.local_size, len(values))
        rows[0] = values
        (sent,) = xm.send_cpu_data_to_device([rows], torch_xla.device(), self.own_rows)
        total: Tensor = sent.sum(0)
        return total.cpu()


class SpmdWeights(XlaWeights):
    """The model is whole on every device. Gradient sums, masters and state are sharded.

    The compiler places the collectives, so `reduce` has nothing left to do.
    """

    def __init__(
        self, model: Transformer, precision: Precision, device: torch.device, mesh: Mesh
    ) -> None:
        super().__init__(model, precision, device)
        self._mesh = mesh
        self._pin_layout()
        torch_xla.sync()

    def _pin_layout(self) -> None:
        """Left to itself the compiler would lay its results out anew, and compile again."""
        self._mesh.replicate(self.totals)
        for slot in self.slots:
            self._mesh.replicate(slot.parameter)
            for tensor in slot.summands():
                self._mesh.shard(tensor)
            if slot.master is not None and slot.master.dtype != slot.parameter.dtype:
                self._mesh.shard(slot.master)

    def clear(self) -> None:
        super().clear()
        self._pin_layout()

    def place_state(self, slot: Slot, whole: Tensor) -> Tensor:
        state = super().place_state(slot, whole)
        self._mesh.shard(state)
        return state

    def gather_states(self, states: Mapping[str, State]) -> dict[str, State]:
        return {
            name: {key: self._whole(tensor) for key, tensor in state.items()}
            for name, state in states.items()
        }

    def _whole(self, tensor: Tensor) -> Tensor:
        """Reading a sharded tensor as it is would compile a graph each time; this one is kept."""
        whole = tensor.detach() * 1
        self._mesh.replicate(whole)
        torch_xla.sync()
        return cpu_copy(whole)


class SpmdBackend(ReplicaBackend):
    """A worker is a host, and takes one batch for each of its devices."""

    name = "spmd"

    def __init__(self, group: ProcessGroup, mesh: Mesh) -> None:
        super().__init__(group)
        self._mesh, self.ops = mesh, SpmdOps()
        self.world_size = mesh.size
        self.ranks = range(group.rank * mesh.local_size, (group.rank + 1) * mesh.local_size)

    def hold(self, model: Transformer, precision: Precision) -> Weights:
        return SpmdWeights(model, precision, self.device, self._mesh)

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        return self._send(concatenate(batches), self._mesh.own_rows)
