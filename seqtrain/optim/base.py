"""The base class of the optimisers, which holds their state and suits a step to the device."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from seqtrain.config.optim import OptimizerOptions
from seqtrain.errors import InputError
from seqtrain.model.layers import Linear
from seqtrain.model.transformer import Transformer
from seqtrain.ops.fused_kernels import require_agreement
from seqtrain.ops.reference import Ops
from seqtrain.optim.fused import Formula, FusedUpdate
from seqtrain.optim.master import (
    FlatParameter,
    MasterParameter,
    State,
    StepInputs,
    StepTensors,
    changing_only_where,
)
from seqtrain.optim.parameters import GPU_BUFFER_BYTES, Parameters
from seqtrain.optim.precision import round_stochastically

StateShapes = dict[str, tuple[int, ...]]


class _Stack(NamedTuple):
    """Parameters that have the same shape, dtype and kinds of optimiser state."""

    members: list[MasterParameter]
    numbers: Tensor
    """The members' indices among the trained parameters, [N, 1, ...] int32."""


class Optimizer(ABC):
    """A subclass defines the shapes of its state, and its formula in `update`.

    On a GPU each kernel launch is costly. So a flat buffer takes one fused kernel, or parameters of
    one shape go to `update` as one stack. On XLA, all optimisers work on stacks.
    """

    is_elementwise = True
    """An elementwise optimiser steps whole flat buffers. Others step one parameter at a time."""

    def __init__(self, options: OptimizerOptions, params: Parameters) -> None:
        self.options, self._params = options, params
        self._state = params.scatter(self._zeros)
        flat = [buffer for buffer in params.owned_buffers if isinstance(buffer, FlatParameter)]
        self._fused = self._fused_updates(flat)
        self.steps_stacks = params.keeps_stacks or (
            params.device.type == "cuda" and not self.is_elementwise
        )
        """If True, the tensors of dense parameters reach `update` with an extra first axis."""
        self._stacks = list(self._stacked(flat)) if self.steps_stacks else []

        taken = flat if self._fused or self._stacks else []
        self._buffers = [buffer for buffer in params.owned_buffers if buffer not in taken]
        members = {member for buffer in self._buffers for member in buffer.members}
        self._singles = [parameter for parameter in params.owned if parameter in members]
        stepped = self._buffers if self.is_elementwise else self._singles
        self._groups = self.grouped([p for p in stepped if p.master is not None])

    @property
    def skips_by_itself(self) -> bool:
        """Whether `update` obeys `StepInputs.finite`. If not, a skipped step is made and undone."""
        return False

    def formula(self) -> Formula | None:
        """Describe this optimiser to the fused kernel, or return None if the kernel lacks it."""
        return None

    def step_size(self, inputs: StepInputs) -> Tensor:
        """Return the learning rate, with any bias correction."""
        return inputs.lr

    @abstractmethod
    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        """Return the shapes of a parameter's state tensors, which start as zeros."""

    @abstractmethod
    def update(self, group: Sequence[StepTensors], inputs: StepInputs) -> None:
        """Change values and state in place. It may overwrite the gradients."""

    def grouped(self, parameters: list[MasterParameter]) -> list[list[MasterParameter]]:
        """Split the parameters into the groups that go to `update` together."""
        return [[parameter] for parameter in parameters]

    def _fused_updates(self, flat: list[FlatParameter]) -> dict[FlatParameter, FusedUpdate]:
        params, formula, fused = self._params, self.formula(), self._params.model.ops.fused_kernels
        check = partial(_check_fused_update, partial(type(self), self.options), params)
        if formula is None or "triton" not in fused or not fused.admit("update", check):
            return {}
        return {b: FusedUpdate(b, params, formula, self.options.weight_decay) for b in flat}

    def _stacked(self, flat: list[FlatParameter]) -> Iterator[_Stack]:
        alike: dict[Hashable, list[MasterParameter]] = defaultdict(list)
        for member in (member for buffer in flat for member in buffer.members):
            alike[member.weight.shape, member.value.dtype, tuple(self._state[member])].append(
                member
            )
        for members in alike.values():
            most = max(1, GPU_BUFFER_BYTES // members[0].grad.nbytes)
            for part in (members[start : start + most] for start in range(0, len(members), most)):
                numbers = torch.tensor([self._params.numbers[member] for member in part]).int()
                yield _Stack(
                    part, numbers.view(-1, *[1] * part[0].grad.dim()).to(self._params.device)
                )

    @torch.no_grad()
    def step(self, inputs: StepInputs, key: Tensor, factor: Tensor) -> None:
        """Step with the gradients times `factor`, which is one number or one for each parameter.

        `key` [1] int32 seeds the stochastic rounding of weights that have no master copy.
        """
        if self._fused:
            step_size = self.step_size(inputs)
            for buffer, fused in self._fused.items():
                fused.step(self._state[buffer], inputs, step_size, key, factor)
        for stack in self._stacks:
            self._step_stack(stack, inputs, key, factor)
        if self._buffers:
            self._step_unfused(inputs, key, factor)
        self._params.copy_to_model([b for b in self._params.owned_buffers if b not in self._fused])

    def _step_stack(self, stack: _Stack, inputs: StepInputs, key: Tensor, factor: Tensor) -> None:
        members, numbers = stack
        values, states = [p.value for p in members], [self._state[p] for p in members]
        value = torch.stack(values).float()
        grad = torch.stack([p.grad for p in members]).mul_(
            factor[numbers] if factor.dim() else factor
        )
        state = {kind: torch.stack([member[kind] for member in states]) for kind in states[0]}
        self._update_or_skip([StepTensors(value, grad, state)], inputs)
        if values[0].dtype == torch.bfloat16:
            value = round_stochastically(value, key ^ numbers)
        torch._foreach_copy_(values, value.to(values[0].dtype).unbind())
        for kind, stacked in state.items():
            torch._foreach_copy_([member[kind] for member in states], stacked.unbind())

    def _step_unfused(self, inputs: StepInputs, key: Tensor, factor: Tensor) -> None:
        numbers = self._params.numbers
        if factor.dim():
            grads = [parameter.grad for parameter in self._singles]
            torch._foreach_mul_(grads, [_pick(factor, numbers[p]) for p in self._singles])
        else:
            torch._foreach_mul_([buffer.grad for buffer in self._buffers], factor)
        self._params.share_groups(
            lambda group: self._step_values({p: p.value for p in group}, inputs),
            self._groups,
        )
        for parameter in (parameter for parameter in self._singles if parameter.master is None):
            value = parameter.value.float()  # Widen one tensor at a time, to save memory.
            self._step_values({parameter: value}, inputs)
            if parameter.weight.dtype == torch.bfloat16:
                value = round_stochastically(value, key ^ numbers[parameter], self._params.bitcast)
            parameter.set_weight(value)

    def _step_values(self, values: Mapping[MasterParameter, Tensor], inputs: StepInputs) -> None:
        with ExitStack() as stack:
            group = [
                stack.enter_context(parameter.stepping(value, self._state[parameter]))
                for parameter, value in values.items()
            ]
            self._update_or_skip(group, inputs)

    def _update_or_skip(self, group: list[StepTensors], inputs: StepInputs) -> None:
        if inputs.finite is None or self.skips_by_itself:
            self.update(group, inputs)
            return
        changed = [tensor for value, _, state in group for tensor in (value, *state.values())]
        with changing_only_where(inputs.finite, changed):
            self.update(group, inputs)

    def state_dict(self) -> dict[str, State]:
        """Return the state by parameter name. All workers must call this together."""
        return self._params.gather({p.name: self._state[p] for p in self._params.owned})

    def load_state_dict(self, stored: Mapping[str, State], origin: str) -> None:
        """A parameter without stored state, such as one that was frozen, starts from zeros."""

        def state_of(parameter: MasterParameter) -> State:
            if not (state := stored.get(parameter.name)):
                return self._zeros(parameter)
            shapes = self.state_shapes(parameter.name, tuple(parameter.weight.shape))
            if any(kind not in state or state[kind].shape != shapes[kind] for kind in shapes):
                raise InputError(
                    f"its optimiser state for {parameter.name} does not fit these optimiser flags.",
                    "Use the flags that it was trained with, or --reset-optimizer.",
                    origin,
                )
            return {kind: state[kind] for kind in shapes}

        self._state.clear()  # Otherwise the device would hold the state twice.
        self._state = self._params.scatter(state_of)

    def _zeros(self, parameter: MasterParameter) -> State:
        shapes = self.state_shapes(parameter.name, tuple(parameter.weight.shape))
        return {kind: torch.zeros(()).expand(shape) for kind, shape in shapes.items()}

    def _decay(self, value: Tensor, lr: Tensor) -> None:
        if self.options.weight_decay:
            value.mul_(1 - lr * self.options.weight_decay)

    def _with_l2(self, value: Tensor, grad: Tensor) -> Tensor:
        decay = self.options.weight_decay
        return grad.add_(value * decay) if decay else grad


def _pick(values: Tensor, numbers: int | Tensor) -> Tensor:
    """Return `values[numbers]`, without the 64-bit indices that XLA would use for that."""
    if isinstance(numbers, int):
        return values[numbers]
    return values.index_select(0, numbers.flatten()).view_as(numbers)


def _check_fused_update(optimizer_of: Callable[[Parameters], Optimizer], like: Parameters) -> None:
    """Compare three steps of a small layer on the device and the CPU. fp16 skips the second."""

    def trained(device: torch.device, ops: Ops) -> list[Tensor]:
        layer, generator = Linear(48, 50), torch.Generator().manual_seed(0)
        layer.ops = ops
        for weight in layer.parameters():
            weight.detach().normal_(generator=generator)
        params = Parameters(cast(Transformer, layer), like.precision, device, num_sums=0)
        optimizer, key = optimizer_of(params), torch.ones(1, dtype=torch.int32).to(device)
        for number in (1, 2, 3):
            for parameter in params.trained:
                parameter.grad.copy_(torch.randn(parameter.grad.shape, generator=generator))
            values = 0.5, float(number), number != 2, 0.75
            lr, count, finite, factor = (torch.tensor(value).to(device) for value in values)
            inputs = StepInputs(lr, count, finite if like.precision.scales_loss else None)
            optimizer.step(inputs, key, factor)
        states = [tensor for state in optimizer.state_dict().values() for tensor in state.values()]
        return [*states, *(tensor for p in params.trained for tensor in (p.value, p.weight))]

    found, expected = trained(like.device, like.model.ops), trained(torch.device("cpu"), Ops())
    require_agreement(found, expected, like.precision.dtype)
