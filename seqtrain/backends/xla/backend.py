"""One XLA replica: its backend, and the model's parameters on it."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import cast

import torch
import torch_xla
import torch_xla.core.xla_builder as builder
import torch_xla.core.xla_model as xm
import torch_xla.core.xla_op_registry as registry
import torch_xla.debug.metrics as metrics
from torch import Tensor

from seqtrain.backends.base import ProcessGroup, Step
from seqtrain.backends.xla import runtime
from seqtrain.backends.xla.replay import Replay
from seqtrain.backends.xla.stacks import StackedParameter, StackMember, stack_alike
from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch, Side
from seqtrain.model.transformer import Transformer
from seqtrain.ops.reference import Ops
from seqtrain.ops.xla import XlaOps
from seqtrain.optim.master import MaskedParameter, MasterParameter, State
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import Precision

logger = logging.getLogger(__name__)

_bitcast = registry.register("bitcast", lambda operand, to: operand.bitcast(to))


class ReplicaBackend:
    name = "xla"
    traces = True

    def __init__(self, group: ProcessGroup) -> None:
        self.device, self.group = torch_xla.device(), group
        self.world_size, self.ranks = group.size, range(group.rank, group.rank + 1)
        self.ops: Ops = XlaOps()

    def fastest_precision(self) -> str:
        return "fp32" if runtime.on_cpu_device() else "bf16"

    def configure(self, cfg: TrainConfig) -> None:
        """Do nothing, as the settings already refuse the speed options that XLA lacks."""

    def prepare(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        note_cost_of_fp32(precision)
        return ReplicaParameters(model.bind(self.ops), precision, num_sums, self)

    def capture(self, step: Step) -> Step:
        return cast(Step, Replay(step, self.device))

    def search_graphs(self, owner: object) -> AbstractContextManager[None]:
        """The search goes through `capture` instead, as its shapes cannot change."""
        return nullcontext()

    def release_graphs(self) -> None:
        """Do nothing, as a compiled graph holds no memory between its runs."""

    def summing(self, tensors: list[Tensor]) -> Callable[[], None]:
        """Return a step that sums these tensors over the replicas, in place."""
        if not runtime.on_cpu_device():
            return self.capture(partial(runtime.all_reduce, tensors))
        barrier = partial(self.group.gather, None)
        return runtime.CpuDeviceAllReduce(tensors, self.group.size, barrier, self.capture)

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        (batch,) = batches
        return self._send(batch)

    def _send(self, batch: Batch, sharding: object = None) -> Batch:
        """Send the batch in one asynchronous call, which overlaps the previous batch's work."""
        tensors: list[Tensor] = xm.send_cpu_data_to_device(
            [*batch.source, *batch.target, batch.labels], self.device, sharding
        )
        fields = len(Side._fields)
        return Batch(Side(*tensors[:fields]), Side(*tensors[fields:-1]), tensors[-1])

    def mark_step(self) -> None:
        runtime.mark_step()

    def compilations(self) -> int | None:
        return runtime.compilations()

    def debug_report(self) -> str:
        return str(metrics.metrics_report())


def note_cost_of_fp32(precision: Precision) -> None:
    if precision.name == "fp32" and (passes := runtime.passes_of_fp32_product()) > 1:
        logger.info(
            f"on a TPU, each fp32 matrix product takes {passes} passes where bf16 takes one; "
            "--bf16 is much faster there, and keeps fp32 master weights"
        )


class XlaParameters(Parameters):
    """The behaviour that replicas and an SPMD program have in common."""

    has_fused_kernels = False
    keeps_stacks = True

    @property
    def owned(self) -> list[MasterParameter]:
        return self.buffers

    def _dense_parameter(
        self, name: str, weight: Tensor, master: Tensor | None, *, is_embedding: bool
    ) -> MasterParameter:
        return StackMember(name, weight, master, is_embedding=is_embedding)

    def _sparse_parameter(
        self, name: str, weight: Tensor, master: Tensor | None
    ) -> MasterParameter:
        return MaskedParameter(name, weight, master)

    def _flatten(self, buffer_bytes: float) -> list[MasterParameter]:
        self._stacks = list(stack_alike([p for p in self.trained if isinstance(p, StackMember)]))
        for stack in self._stacks:
            numbers = torch.tensor([self.numbers[part] for part in stack.parts], dtype=torch.int32)
            self.numbers[stack] = numbers.view(-1, *[1] * (stack.grad.dim() - 1)).to(self.device)
        return [*self._stacks, *(p for p in self.trained if not isinstance(p, StackMember))]

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        # Tracing computes nothing, so autograd's threads would only add thread switches.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        for stack in self._stacks:
            # Otherwise an embedding's last rows would be added only in the next graph.
            torch._sync(stack.grad)

    def _take_gradient(self, parameter: MasterParameter, weight: Tensor) -> None:
        if isinstance(parameter, StackMember) and weight.grad is not None:
            parameter.add_gradient(weight.grad)
            weight.grad = None
        super()._take_gradient(parameter, weight)

    def clamp_grads(self, names: Container[str], lowest: float, highest: float) -> None:
        def clamped(part: MasterParameter) -> Tensor:
            return part.grad.clamp(lowest, highest) if part.name in names else part.grad

        for buffer in self.buffers:
            if isinstance(buffer, StackedParameter):
                buffer.grad.copy_(torch.stack([clamped(part) for part in buffer.parts]))
            else:
                buffer.grad.copy_(clamped(buffer))

    def set_model_weights(self, values: Mapping[MasterParameter, Tensor]) -> None:
        super().set_model_weights(values)
        self.zero_grad()  # As after an update, this fixes how the tensors are sharded.
        runtime.mark_step()  # The copies must not join the next graph.

    def start_over(self) -> bool:
        return False  # A graph that fails loses the buffers that were donated to it.

    def norms(self, tensors: Sequence[Tensor], order: int) -> Tensor:
        if order == 1:
            return torch.stack([tensor.abs().sum() for tensor in tensors])
        return torch.stack([(tensor * tensor).sum() for tensor in tensors]).sqrt()

    def bitcast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        # `view(dtype)` falls back to the host.
        result: Tensor = _bitcast(tensor, to=builder.Op.from_torch_type(dtype))
        return result

    def summands(self) -> list[Tensor]:
        return [self.sums, *(tensor for buffer in self.buffers for tensor in buffer.summands())]

    # Stacks are built and split on the host, so that nothing has to be compiled for it.

    def scatter(self, whole: Callable[[MasterParameter], State]) -> dict[MasterParameter, State]:
        def stacked(buffer: MasterParameter) -> State:
            if not isinstance(buffer, StackedParameter):
                return whole(buffer)
            states = [whole(part) for part in buffer.parts]
            return {kind: torch.stack([state[kind] for state in states]) for kind in states[0]}

        return super().scatter(stacked)

    def gather(self, states: Mapping[str, State]) -> dict[str, State]:
        wholes = super().gather(states)
        for stack in (stack for stack in self._stacks if stack.name in wholes):
            state = wholes.pop(stack.name)
            for index, part in enumerate(stack.parts):
                wholes[part.name] = {kind: tensor[index].clone() for kind, tensor in state.items()}
        return {p.name: wholes[p.name] for p in self.trained if p.name in wholes}

    def gather_values(self, values: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        if values is None:
            without_masters = [stack for stack in self._stacks if stack.master is None]
            values = {part.name: part.value for stack in without_masters for part in stack.parts}
            values |= {b.name: b.value for b in self.buffers if b not in without_masters}
        return super().gather_values(values)


class ReplicaParameters(XlaParameters):
    """Only `all_reduce` holds a collective, so replicas may run batches of different shapes."""

    def __init__(
        self, model: Transformer, precision: Precision, num_sums: int, backend: ReplicaBackend
    ) -> None:
        super().__init__(model, precision, backend.device, num_sums)
        self._group, self._all_reduce = backend.group, backend.summing(self.summands())
        runtime.mark_step()  # The casts and zeros must not join the first batch's graph.

    def all_reduce(self) -> None:
        if self._group.size > 1:
            self._all_reduce()

    def gather(self, states: Mapping[str, State]) -> dict[str, State]:
        # All replicas hold the same state, and the host has no room for a copy from each.
        return super().gather(states) if self._group.rank == 0 else {}
