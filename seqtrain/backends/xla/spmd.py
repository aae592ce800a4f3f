"""SPMD: one program runs on all devices, with batches and optimiser state sharded over them."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla import _XLAC

from seqtrain.backends.base import ProcessGroup, Step
from seqtrain.backends.xla.backend import ReplicaBackend, XlaParameters, note_cost_of_fp32
from seqtrain.backends.xla.replay import Replay
from seqtrain.backends.xla.stacks import StackedParameter
from seqtrain.data.batch import Batch, concatenate
from seqtrain.model.transformer import Transformer
from seqtrain.ops.xla import SpmdOps
from seqtrain.optim.master import MasterParameter, State
from seqtrain.optim.parameters import Parameters, cpu_copy
from seqtrain.optim.precision import Precision

_AXIS = "data"


class Mesh:
    """A one-dimensional mesh of all the job's devices."""

    def __init__(self) -> None:
        self.size: int = xr.global_runtime_device_count()
        self.local_size: int = xr.addressable_runtime_device_count()
        self._mesh = xs.Mesh(range(self.size), (self.size,), (_AXIS,))
        self.local_rows = xs.ShardingSpec(self._mesh, (_AXIS, None), minibatch=True)
        """The sharding of a matrix of which each host sends only its own devices' rows."""

    def shard(self, tensor: Tensor, *, is_stack: bool) -> None:
        """Shard along the first axis that divides evenly, or else along the longest.

        A stack is sharded as each of its parts would be, so that no device needs another's shard.
        """
        sizes = tensor.shape[is_stack:]
        size = next((n for n in sizes if n % self.size == 0), max(sizes))
        if size < self.size:
            return self.replicate(tensor)
        axis = is_stack + sizes.index(size)
        spec = tuple(_AXIS if index == axis else None for index in range(tensor.dim()))
        xs.mark_sharding(tensor, self._mesh, spec)
        return None

    def replicate(self, tensor: Tensor) -> None:
        xs.mark_sharding(tensor, self._mesh, (None,) * tensor.dim())

    def keep_layout(self, output: Tensor, replaced: Tensor | None) -> None:
        """Keep the replaced input's sharding, as a compiled graph accepts only one layout."""
        if _XLAC._get_xla_sharding_spec(output):
            return
        if replaced is not None and "devices=" in _XLAC._get_xla_sharding_spec(replaced):
            _XLAC._xla_mark_sharding(output, _XLAC._get_xla_op_sharding(replaced))
        else:
            self.replicate(output)

    def sum_over_hosts(self, values: Tensor) -> Tensor:
        """Sum `values` [N] over the hosts, and return the result on the CPU."""
        rows = torch.zeros(self.local_size, len(values))
        rows[0] = values
        (sent,) = xm.send_cpu_data_to_device([rows], torch_xla.device(), self.local_rows)
        total: Tensor = sent.sum(0)
        return total.cpu()


class SpmdParameters(XlaParameters):
    """The model is whole on every device. Gradient sums, masters and state are sharded.

    The compiler places the collectives, so `all_reduce` has nothing left to do.
    """

    def __init__(
        self,
        model: Transformer,
        precision: Precision,
        device: torch.device,
        num_sums: int,
        mesh: Mesh,
    ) -> None:
        super().__init__(model, precision, device, num_sums)
        self._mesh = mesh
        self._pin_layout()
        torch_xla.sync()

    def _pin_layout(self) -> None:
        """Fix the shardings. Otherwise the compiler would choose new ones, and compile again."""
        self._mesh.replicate(self.sums)
        for parameter in self.trained:
            self._mesh.replicate(parameter.weight)
        for buffer in self.buffers:
            self._shard(buffer, buffer.summands())
            if buffer.has_separate_master:
                self._shard(buffer, [buffer.value])

    def _shard(self, owner: MasterParameter, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._mesh.shard(tensor, is_stack=isinstance(owner, StackedParameter))

    def zero_grad(self) -> None:
        super().zero_grad()
        self._pin_layout()

    def scatter(self, whole: Callable[[MasterParameter], State]) -> dict[MasterParameter, State]:
        states = super().scatter(whole)
        for buffer, state in states.items():
            self._shard(buffer, state.values())
        return states

    def _whole(self, tensor: Tensor) -> Tensor:
        """Replicate with a cached graph. Reading a sharded tensor directly compiles every time."""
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

    def prepare(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        note_cost_of_fp32(precision)
        return SpmdParameters(model.bind(self.ops), precision, self.device, num_sums, self._mesh)

    def capture(self, step: Step) -> Step:
        return cast(Step, Replay(step, self.device, self._mesh.keep_layout))

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        return self._send(concatenate(batches), self._mesh.local_rows)
