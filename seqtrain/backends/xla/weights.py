"""A model in training on one XLA replica."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch_xla.core.xla_builder as builder
import torch_xla.core.xla_op_registry as registry
from torch import Tensor

from seqtrain.backends.base import ProcessGroup
from seqtrain.backends.xla import runtime
from seqtrain.backends.xla.runtime import all_reduce, all_reduce_on_cpu_device
from seqtrain.model.transformer import Transformer
from seqtrain.optim.precision import Precision
from seqtrain.optim.slots import MaskedSlot, Slot, State
from seqtrain.optim.weights import Weights

_bitcast = registry.register("bitcast", lambda operand, to: operand.bitcast(to))


class XlaWeights(Weights):
    """What replicas and an SPMD program have in common."""

    def _sparse_slot(self, name: str, parameter: Tensor, master: Tensor | None) -> Slot:
        return MaskedSlot(name, parameter, master)

    def backward(self, objective: Tensor, last: bool) -> None:
        # Tracing computes nothing, so autograd's own threads would only add hand-overs.
        with torch.autograd.set_multithreading_enabled(False):
            objective.backward()

    def can_start_over(self) -> bool:
        return False  # a graph that fails takes the buffers that it was given along

    def norms(self, tensors: Sequence[Tensor], order: int) -> Tensor:
        if order == 1:
            return torch.stack([tensor.abs().sum() for tensor in tensors])
        return torch.stack([(tensor * tensor).sum() for tensor in tensors]).sqrt()

    def bitcast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        # `view(dtype)` falls back to the host.
        result: Tensor = _bitcast(tensor, to=builder.Op.from_torch_type(dtype))
        return result

    def summands(self) -> list[Tensor]:
        return [self.totals, *(tensor for slot in self.slots for tensor in slot.summands())]


class ReplicaWeights(XlaWeights):
    """Batches hold no collective, so replicas may run different shapes; they meet in `reduce`."""

    def __init__(
        self, model: Transformer, precision: Precision, device: torch.device, group: ProcessGroup
    ) -> None:
        super().__init__(model, precision, device)
        self._team = group
        runtime.launch()  # the casts and zeros must not become part of the first batch's graph

    def reduce(self) -> None:
        if self._team.size == 1:
            return
        if runtime.on_cpu_device():
            meet = partial(self._team.gather, None)
            all_reduce_on_cpu_device(self.summands(), self._team.size, meet)
        else:
            all_reduce(self.summands())

    def gather_states(self, states: Mapping[str, State]) -> dict[str, State]:
        # Every replica holds the same, and the host has no room for a copy from each.
        return super().gather_states(states) if self._team.rank == 0 else {}
