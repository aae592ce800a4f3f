"""Optimisers, with fairseq's formulas. A step takes tensors alone, and never waits for a device."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.config.optim import OptimizerOptions
from seqtrain.errors import InputError
from seqtrain.optim.master import MasterParameter, State, StepTensors, changing_only_where
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import round_stochastically

StateShapes = dict[str, tuple[int, ...]]


class StepInputs(NamedTuple):
    """What changes from step to step, as 0-d tensors."""

    lr: Tensor
    number: Tensor
    """Steps count from 1."""
    finite: Tensor | None = None
    """False skips the step. None where no step is ever skipped."""


class Optimizer(ABC):
    """A subclass gives the shapes of its state, and its formula in `update`."""

    is_elementwise = True
    """Then it steps whole flat buffers, and otherwise one parameter at a time."""
    skips_by_itself = False
    """Whether `update` heeds `StepInputs.finite`. If not, a skipped step is made and undone."""

    def __init__(self, options: OptimizerOptions, params: Parameters) -> None:
        self.options, self._params = options, params
        self._state = params.scatter(self._zeros)
        self._groups = self.grouped(
            [p for p in (params.own_buffers if self.is_elementwise else params.own) if _is_exact(p)]
        )
        own = set(params.own)
        self._without_master = {
            index: p for index, p in enumerate(params.trained) if p in own and not _is_exact(p)
        }

    @abstractmethod
    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        """The state of a parameter, which starts as zeros."""

    @abstractmethod
    def update(self, group: Sequence[StepTensors], inputs: StepInputs) -> None:
        """Change values and state in place. It may overwrite the gradients."""

    def grouped(self, parameters: list[MasterParameter]) -> list[list[MasterParameter]]:
        """Which parameters go to `update` together."""
        return [[parameter] for parameter in parameters]

    @torch.no_grad()
    def step(self, inputs: StepInputs, key: Tensor) -> None:
        """`key` [1] int32 seeds the rounding of weights that have no master."""
        for group in self._groups:
            self._step_values({parameter: parameter.value for parameter in group}, inputs)
        for index, parameter in self._without_master.items():
            value = parameter.value.float()  # one tensor at a time, to save memory
            self._step_values({parameter: value}, inputs)
            if parameter.weight.dtype == torch.bfloat16:
                value = round_stochastically(value, key ^ index, self._params.bitcast)
            parameter.value.copy_(value)
        self._params.copy_to_model()

    def _step_values(self, values: Mapping[MasterParameter, Tensor], inputs: StepInputs) -> None:
        with ExitStack() as stack:
            group = [
                stack.enter_context(parameter.stepping(value, self._state[parameter]))
                for parameter, value in values.items()
            ]
            if inputs.finite is not None and not self.skips_by_itself:
                changed = [t for each in group for t in (each.value, *each.state.values())]
                stack.enter_context(changing_only_where(inputs.finite, changed))
            self.update(group, inputs)

    def state_dict(self) -> dict[str, State]:
        """By parameter, as `Parameters.gather` gives it."""
        return self._params.gather({p.name: self._state[p] for p in self._params.own})

    def load_state_dict(self, stored: Mapping[str, State], origin: str) -> None:
        """A parameter that has no stored state, as it was frozen, starts afresh."""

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

        self._state.clear()  # first, or the device would hold the state twice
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


def _is_exact(parameter: MasterParameter) -> bool:
    return parameter.master is not None


class Adam(Optimizer):
    """Weight decay is decoupled, and epsilon joins the uncorrected second moment."""

    def __init__(self, options: OptimizerOptions, params: Parameters) -> None:
        super().__init__(options, params)
        self.skips_by_itself = params.has_fused_kernels

    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        return {"exp_avg": shape, "exp_avg_sq": shape}

    def grouped(self, parameters: list[MasterParameter]) -> list[list[MasterParameter]]:
        return [parameters] if parameters else []

    def update(self, group: Sequence[StepTensors], inputs: StepInputs) -> None:
        if self._params.has_fused_kernels:
            self._fused_update([each for each in group if each.value.numel()], inputs)
            return
        (beta1, beta2), step_size = self.options.adam_betas, self._step_size(inputs)
        for value, grad, state in group:
            mean = state["exp_avg"].mul_(beta1).add_(grad * (1 - beta1))
            square = state["exp_avg_sq"].mul_(beta2).add_(grad * grad * (1 - beta2))
            self._decay(value, inputs.lr)
            value.sub_(mean / (square.sqrt() + self.options.adam_eps) * step_size)

    def _step_size(self, inputs: StepInputs) -> Tensor:
        (beta1, beta2), number = self.options.adam_betas, inputs.number
        return inputs.lr * _bias_correction(beta2, number).sqrt() / _bias_correction(beta1, number)

    def _fused_update(self, group: list[StepTensors], inputs: StepInputs) -> None:
        """torch's kernel adds epsilon after the bias correction, which the arguments undo."""
        if not group:
            return
        values, (lr, number, finite) = [each.value for each in group], inputs
        (beta1, beta2), eps = self.options.adam_betas, self.options.adam_eps
        decay = self.options.weight_decay
        if self._params.reads_are_free:
            eps /= math.sqrt(1 - beta2 ** float(number))
        else:
            # Epsilon cannot be a tensor. So the rate does the correcting, and the kernel, at step
            # infinity, does none. That rate is the wrong one for the decay.
            if decay:
                torch._foreach_mul_(values, 1 - (lr if finite is None else lr * finite) * decay)
            lr, number, decay = self._step_size(inputs), torch.full_like(number, math.inf), 0.0
        torch._fused_adamw_(
            values,
            [each.grad for each in group],
            [each.state["exp_avg"] for each in group],
            [each.state["exp_avg_sq"] for each in group],
            [],
            [number.float()] * len(group),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
            found_inf=None if finite is None else (~finite).float(),
        )


def _bias_correction(beta: float, number: Tensor) -> Tensor:
    """1 - beta ** number, without the cancellation."""
    return -torch.expm1(number * math.log(beta)) if beta else torch.ones_like(number)


class Muon(Adam):
    """Jordan et al., 2024: orthogonalised momentum for the layers' matrices, Adam for the rest."""

    is_elementwise = False

    def __init__(self, options: OptimizerOptions, params: Parameters) -> None:
        super().__init__(options, params)
        self.skips_by_itself = False

    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        if ".layers." in name and len(shape) == 2:
            return {"momentum_buffer": shape}
        return super().state_shapes(name, shape)

    def grouped(self, parameters: list[MasterParameter]) -> list[list[MasterParameter]]:
        """Matrices of one shape are orthogonalised as a batch."""
        groups = defaultdict(list)
        for parameter in parameters:
            is_matrix = "momentum_buffer" in self._state[parameter]
            groups[parameter.weight.shape if is_matrix else None].append(parameter)
        return list(groups.values())

    def update(self, group: Sequence[StepTensors], inputs: StepInputs) -> None:
        if "momentum_buffer" not in group[0].state:
            super().update(group, inputs)
            return
        momentum = 0.95 if self.options.momentum is None else self.options.momentum
        lr = inputs.lr * (self.options.muon_lr / self.options.lr[0])
        for _, grad, state in group:
            grad.add_(state["momentum_buffer"].mul_(momentum).add_(grad), alpha=momentum)
        grads = torch.stack([each.grad for each in group])  # [N, rows, columns]
        size = lr * max(1.0, grads.shape[1] / grads.shape[2]) ** 0.5
        updates = orthogonalize(grads, self._params.precision.cheap_dtype) * size
        kept = 1 - lr * self.options.weight_decay
        for (value, _, _), update in zip(group, updates, strict=True):
            value.mul_(kept).sub_(update)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, R, C] with every singular value pushed to about 1, by Newton-Schulz steps in `dtype`."""
    a, b, c = 3.4445, -4.7750, 2.0315  # the quintic of Jordan et al.
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (x.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float()


class SGD(Optimizer):
    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        return {"momentum_buffer": shape} if self.options.momentum else {}

    def update(self, group: Sequence[StepTensors], inputs: StepInputs) -> None:
        for value, grad, state in group:
            direction = self._with_l2(value, grad)
            if momentum := self.options.momentum:
                direction = state["momentum_buffer"].mul_(momentum).add_(direction)
            value.sub_(direction * inputs.lr)


class Nesterov(Optimizer):
    """`velocity` is fairseq's momentum buffer divided by the last learning rate."""

    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        return {"velocity": shape}

    def update(self, group: Sequence[StepTensors], inputs: StepInputs) -> None:
        momentum = 0.99 if self.options.momentum is None else self.options.momentum
        for value, grad, state in group:
            velocity = state["velocity"].mul_(momentum).sub_(grad)
            self._decay(value, inputs.lr)
            value.add_((velocity * momentum - grad) * inputs.lr)
            velocity.mul_(inputs.lr > 0)  # a step at rate 0 leaves no momentum behind


class Adagrad(Optimizer):
    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        return {"sum": shape}

    def update(self, group: Sequence[StepTensors], inputs: StepInputs) -> None:
        for value, grad, state in group:
            grad = self._with_l2(value, grad)
            squares = state["sum"].add_(grad * grad)
            value.sub_(grad / (squares.sqrt() + 1e-10) * inputs.lr)


class Adafactor(Optimizer):
    """Shazeer and Stern, 2018: a matrix's second moment is kept by row and by column."""

    is_elementwise = False

    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        shapes: StateShapes = {} if self.options.beta1 is None else {"exp_avg": shape}
        if len(shape) == 2:
            return {**shapes, "exp_avg_sq_row": shape[:1], "exp_avg_sq_col": shape[1:]}
        return {**shapes, "exp_avg_sq": shape}

    def update(self, group: Sequence[StepTensors], inputs: StepInputs) -> None:
        options = self.options
        rate = self._relative_rate(inputs.number.float()) if options.relative_step else inputs.lr
        for value, grad, state in group:
            lr = rate
            if options.scale_parameter:
                lr = rate.float() * _rms(value).clamp(min=options.adafactor_eps[1])
            update = self._normalized(grad, state, inputs.number**options.decay_rate)
            update = update / (_rms(update) / options.clip_threshold).clamp(min=1.0) * lr
            if (beta1 := options.beta1) is not None:
                update = state["exp_avg"].mul_(beta1).add_(update * (1 - beta1))
            self._decay(value, lr)
            value.sub_(update)

    def _relative_rate(self, number: Tensor) -> Tensor:
        cap = 1e-6 * number if self.options.warmup_init else torch.full_like(number, 1e-2)
        return torch.minimum(cap, number.rsqrt())

    def _normalized(self, grad: Tensor, state: State, share: Tensor) -> Tensor:
        """The gradient over the root of its second moment, of which this step makes up `share`."""

        def average(kind: str, latest: Tensor) -> Tensor:
            return state[kind].mul_(1 - share).add_(latest * share)

        squares = grad * grad + self.options.adafactor_eps[0]
        if squares.dim() != 2:
            return grad * average("exp_avg_sq", squares).rsqrt()
        rows = average("exp_avg_sq_row", squares.mean(1))
        columns = average("exp_avg_sq_col", squares.mean(0))
        return grad * ((rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt())


def _rms(tensor: Tensor) -> Tensor:
    return (tensor * tensor).mean().sqrt()


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adam": Adam,
    "muon": Muon,
    "sgd": SGD,
    "nag": Nesterov,
    "adagrad": Adagrad,
    "adafactor": Adafactor,
}
