"""A model's parameters during training, on one worker.

Backends subclass `Parameters` to sum over workers, to shard, or to suit XLA.
"""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from seqtrain.data.batch import Batch
from seqtrain.model.embeddings import Embedding, SinusoidalPositions
from seqtrain.model.transformer import Transformer
from seqtrain.optim.master import (
    FlatParameter,
    MasterParameter,
    RepeatingSparseParameter,
    SparseParameter,
    State,
    flatten,
)
from seqtrain.optim.precision import Precision

BUFFER_BYTES = 25 << 20
"""The size of a flat buffer's gradients, which also bounds an optimiser's temporary tensors."""
GPU_BUFFER_BYTES = 256 << 20

Group = list[MasterParameter]
"""Parameters that an optimiser steps together."""


class Parameters:
    """An update is `backward` for each batch, `all_reduce`, an optimiser's step and `zero_grad`."""

    has_fused_kernels = True
    """False where a compiler fuses the plain operations, and torch's fused kernels cannot run."""
    keeps_stacks = False
    """True where `buffers` and `owned` hold stacks of dense parameters instead of single ones."""
    exchanges_in_backward = False
    """True where an update's last backward pass sends gradients as they become complete."""
    exchanges_in_update = False
    """True where clipping or the optimiser's step talks to other workers."""

    def __init__(
        self,
        model: Transformer,
        precision: Precision,
        device: torch.device,
        num_sums: int,
        buffer_bytes: float = BUFFER_BYTES,
    ) -> None:
        """Take over a model that is on the CPU, and whose trained parameters are fp32."""
        self.model, self.precision, self.device = model, precision, device
        self.reads_are_free = device.type == "cpu"
        """True where reading a tensor waits for nothing, and no graph is captured."""
        self.frozen = {
            name: parameter.detach()
            for name, parameter in model.named_parameters()
            if not parameter.requires_grad
        }
        """The frozen parameters, kept unchanged on the CPU so that saving never rounds them."""
        self._unsummed: dict[MasterParameter, Tensor] = {}
        self.trained = self._move_to_device()
        """The trained parameters in the model's order. A tied parameter occurs once."""
        self.numbers: dict[MasterParameter, int | Tensor] = {
            parameter: number for number, parameter in enumerate(self.trained)
        }
        """Each parameter's index in `trained`. A stack has a tensor of them, [N, 1, ...] int32."""
        self.buffers = self._flatten(buffer_bytes)
        """The same parameters as a few flat buffers, for elementwise work."""
        self.sums = torch.zeros(num_sums, device=device)
        """This update's losses and counts, which are summed along with its gradients."""

    @property
    def owned_buffers(self) -> list[MasterParameter]:
        """The buffers whose optimiser state this worker keeps."""
        return self.buffers

    @property
    def owned(self) -> list[MasterParameter]:
        """The parameters in `owned_buffers`, in the model's order."""
        members = {member for buffer in self.owned_buffers for member in buffer.members}
        return [parameter for parameter in self.trained if parameter in members]

    # Setting up

    def _move_to_device(self) -> list[MasterParameter]:
        """Move and cast the model, and add the hooks that sum its gradients in fp32."""
        self.model.to(self.device)
        for positions in self.model.modules():
            if isinstance(positions, SinusoidalPositions):
                positions.to(self.precision.dtype)
        trained = []
        for name, weight in list(self.model.named_parameters()):
            module_name, _, attribute = name.rpartition(".")
            module = self.model.get_submodule(module_name)
            embedding = module if isinstance(module, Embedding) else None
            fixed_dtype = embedding and embedding.fixed_dtype
            exact, dtype = weight.detach(), fixed_dtype or self.precision.dtype
            if dtype != exact.dtype:
                weight = torch.nn.Parameter(exact.to(dtype), weight.requires_grad)
                setattr(module, attribute, weight)
            if not weight.requires_grad:
                continue
            # Small updates to the n-gram embeddings would vanish in fp16, so they keep a master.
            has_master = self.precision.keeps_masters or fixed_dtype or dtype == exact.dtype
            master = exact if has_master else None
            if embedding and embedding.sparse:
                parameter = self._sparse_parameter(name, weight, master)
            else:
                parameter = self._dense_parameter(
                    name, weight, master, is_embedding=bool(embedding)
                )
            if embedding:
                embedding.grad_sink = partial(parameter.add_rows, self.model.ops)
            weight.register_post_accumulate_grad_hook(partial(self._take_gradient, parameter))
            trained.append(parameter)
        return trained

    def _dense_parameter(
        self, name: str, weight: Tensor, master: Tensor | None, *, is_embedding: bool
    ) -> MasterParameter:
        return MasterParameter(name, weight, master, is_embedding=is_embedding)

    def _sparse_parameter(
        self, name: str, weight: Tensor, master: Tensor | None
    ) -> MasterParameter:
        kind = SparseParameter if self.reads_are_free else RepeatingSparseParameter
        return kind(name, weight, master)

    def _flatten(self, buffer_bytes: float) -> list[MasterParameter]:
        """Make the flat buffers, in the order in which the backward pass completes them."""
        runs: list[list[MasterParameter]] = []
        latest: dict[Hashable, list[MasterParameter]] = {}
        sparse = [parameter for parameter in self.trained if isinstance(parameter, SparseParameter)]
        for parameter in (parameter for parameter in self.trained if parameter not in sparse):
            run = latest.get(kind := self._buffer_kind(parameter))
            if run is None or sum(member.grad.nbytes for member in run) >= buffer_bytes:
                runs.append(run := [])
                latest[kind] = run
            run.append(parameter)
        flat = [FlatParameter(run) for run in reversed(runs)]
        return [*sorted(flat, key=lambda buffer: buffer.is_embedding), *sparse]

    def _buffer_kind(self, parameter: MasterParameter) -> Hashable:
        """Only parameters of one kind share a buffer."""
        return parameter.is_embedding, parameter.weight.dtype, parameter.master is None

    # An update

    @contextmanager
    def training(self) -> Iterator[None]:
        """Hold the resources that updates need besides memory, such as threads."""
        yield

    def share_rows(self, add: Callable[["Parameters", Batch], None], batch: Batch) -> None:
        """Call `add` for each of this worker's copies of the model, with its rows of the batch."""
        add(self, batch)

    def share_groups(self, step: Callable[[Group], None], groups: Sequence[Group]) -> None:
        """Call `step` for these groups, or for parts of them, in any order."""
        for group in groups:
            step(group)

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        """Add a batch's gradient. The all-reduce may start only in an update's last batch."""
        try:
            loss.backward()
            self._add_gradients()
        finally:
            self._unsummed.clear()

    def _take_gradient(self, parameter: MasterParameter, weight: Tensor) -> None:
        """Autograd calls this during the backward pass, as soon as a gradient is complete."""
        if weight.grad is not None:
            self._unsummed[parameter], weight.grad = weight.grad, None
        if len(self._unsummed) >= self.model.ops.gradients_at_once:
            self._add_gradients()

    def _add_gradients(self) -> None:
        unsummed, self._unsummed = self._unsummed, {}
        if unsummed:
            self.model.ops.add_gradients([p.grad for p in unsummed], list(unsummed.values()))

    def start_over(self) -> bool:
        """Drop the update's gradients and return True, if this worker can redo them on its own."""
        self.zero_grad()
        return True

    def all_reduce(self) -> None:
        """Sum the gradients and `sums` over the workers."""
        for buffer in self.buffers:
            if isinstance(buffer, SparseParameter):
                buffer.coalesce()

    def norms(self, tensors: Sequence[Tensor], order: int) -> Tensor:
        """Return the L1 or L2 norm of each tensor. For a shard, return the whole tensor's norm."""
        return torch.stack(torch._foreach_norm(list(tensors), order))

    def clamp_grads(self, names: Container[str], lowest: float, highest: float) -> None:
        if grads := [parameter.grad for parameter in self.trained if parameter.name in names]:
            torch._foreach_clamp_min_(grads, lowest)
            torch._foreach_clamp_max_(grads, highest)

    def bitcast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Reinterpret the bits as another dtype of the same width."""
        return tensor.view(dtype)

    def copy_to_model(self, buffers: Sequence[MasterParameter]) -> None:
        """End a step by rounding the master weights of these buffers into the model."""
        for buffer in buffers:
            buffer.copy_to_model()

    def set_model_weights(self, values: Mapping[MasterParameter, Tensor]) -> None:
        """Overwrite the weights of the owned buffers, between two updates."""
        for buffer, value in values.items():
            buffer.set_weight(value)
        self.copy_to_model([])  # Where workers own different buffers, this sends them.

    def zero_grad(self) -> None:
        self.sums.zero_()
        for buffer in self.buffers:
            buffer.zero_grad()
        for parameter in self.trained:
            parameter.weight.grad = None

    # Moving per-parameter state from and to whole tensors on the CPU

    def scatter(self, whole: Callable[[MasterParameter], State]) -> dict[MasterParameter, State]:
        """Put state on the device, for each owned parameter and, flattened, for each buffer."""
        states: dict[MasterParameter, State] = {}
        for buffer in self.owned_buffers:
            wholes = [dict(whole(member)) for member in buffer.members]
            if isinstance(buffer, FlatParameter):
                states[buffer] = _flatten_states(wholes, like=buffer.grad)
                states.update(zip(buffer.members, wholes, strict=True))
            else:
                states[buffer] = {kind: self._place(tensor) for kind, tensor in wholes[0].items()}
        return states

    def _place(self, whole: Tensor) -> Tensor:
        """Copy this worker's shard of a whole tensor to the device."""
        return whole.to(self.device, torch.float32, copy=True)

    def gather(self, states: Mapping[str, State]) -> dict[str, State]:
        """Collect the workers' `states` on the CPU. All must call this, and rank 0 gets them."""
        return {
            name: {kind: self._whole(tensor) for kind, tensor in state.items()}
            for name, state in states.items()
        }

    def _whole(self, tensor: Tensor) -> Tensor:
        return cpu_copy(tensor)

    def gather_values(self, values: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Gather the master weights and the frozen ones. `values` replace the master weights."""
        if values is None:
            values = {parameter.name: parameter.value for parameter in self.owned}
        states = self.gather({name: {"value": value} for name, value in values.items()})
        return {**self.frozen, **{name: state["value"] for name, state in states.items()}}

    @contextmanager
    def whole_model(self) -> Iterator[Transformer]:
        """Yield a model that each worker can run on its own, for validation and decoding."""
        yield self.model


def _flatten_states(states: Sequence[State], like: Tensor) -> State:
    """Make a flat buffer for each kind of state, and replace the tensors in `states` by views."""
    flat = {}
    for kind in dict.fromkeys(kind for state in states for kind in state):
        holders = [state for state in states if kind in state]
        flat[kind], views = flatten([state[kind] for state in holders], like)
        for state, view in zip(holders, views, strict=True):
            state[kind] = view
    return flat


def cpu_copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().cpu().float()
    return copy.clone() if tensor.is_cpu and tensor.dtype == torch.float32 else copy
