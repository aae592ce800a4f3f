"""Update rules, with fairseq's formulas. Each steps fp32 tensors in place."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.config.optim import OptimizerOptions
from seqtrain.optim.slots import Target

StateShapes = dict[str, tuple[int, ...]]


class Tick(NamedTuple):
    """What changes with each step: numbers, or 0-d tensors where the step is a compiled graph."""

    lr: float | Tensor
    number: float | Tensor
    """Steps count from 1."""


class Optimizer(ABC):
    def __init__(self, options: OptimizerOptions) -> None:
        self.options = options

    @abstractmethod
    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        """The state of a parameter, which starts as zeros."""

    @abstractmethod
    def step(self, targets: Sequence[Target], tick: Tick) -> None:
        """It may overwrite the gradients."""

    def _decay(self, value: Tensor, lr: float | Tensor) -> None:
        if self.options.weight_decay:
            value.mul_(1 - lr * self.options.weight_decay)

    def _with_l2(self, target: Target) -> Tensor:
        decay = self.options.weight_decay
        return target.grad.add_(target.value * decay) if decay else target.grad


class Adam(Optimizer):
    """Weight decay is decoupled, and epsilon joins the uncorrected second moment."""

    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        return {"exp_avg": shape, "exp_avg_sq": shape}

    def step(self, targets: Sequence[Target], tick: Tick) -> None:
        lr, count = tick
        if not isinstance(count, Tensor):
            self._fused_step(targets, float(lr), count)
            return
        beta1, beta2 = self.options.adam_betas
        step_size = lr * _correction(beta2, count).sqrt() / _correction(beta1, count)
        for _, value, grad, state in targets:
            mean = state["exp_avg"].mul_(beta1).add_(grad * (1 - beta1))
            square = state["exp_avg_sq"].mul_(beta2).add_(grad * grad * (1 - beta2))
            self._decay(value, lr)
            value.sub_(mean / (square.sqrt() + self.options.adam_eps) * step_size)

    def _fused_step(self, targets: Sequence[Target], lr: float, count: float) -> None:
        targets = [target for target in targets if target.value.numel()]
        if not targets:
            return
        beta1, beta2 = self.options.adam_betas
        torch._fused_adamw_(
            [target.value for target in targets],
            [target.grad for target in targets],
            [target.state["exp_avg"] for target in targets],
            [target.state["exp_avg_sq"] for target in targets],
            [],
            [targets[0].value.new_full((), count)] * len(targets),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=self.options.weight_decay,
            # torch adds epsilon after the correction.
            eps=self.options.adam_eps / math.sqrt(1 - beta2**count),
            amsgrad=False,
            maximize=False,
        )


def _correction(beta: float, count: Tensor) -> Tensor:
    """1 - beta ** count, without the cancellation."""
    return -torch.expm1(count * math.log(beta)) if beta else torch.ones_like(count)


class SGD(Optimizer):
    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        return {"momentum_buffer": shape} if self.options.momentum else {}

    def step(self, targets: Sequence[Target], tick: Tick) -> None:
        for target in targets:
            direction = self._with_l2(target)
            if momentum := self.options.momentum:
                direction = target.state["momentum_buffer"].mul_(momentum).add_(direction)
            target.value.sub_(direction * tick.lr)


class Nesterov(Optimizer):
    """`velocity` is fairseq's momentum buffer divided by the last learning rate."""

    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        return {"velocity": shape}

    def step(self, targets: Sequence[Target], tick: Tick) -> None:
        momentum = 0.99 if self.options.momentum is None else self.options.momentum
        for _, value, grad, state in targets:
            velocity = state["velocity"].mul_(momentum).sub_(grad)
            self._decay(value, tick.lr)
            value.add_((velocity * momentum - grad) * tick.lr)
            velocity.mul_(tick.lr > 0)  # a step at rate 0 leaves no momentum behind


class Adagrad(Optimizer):
    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        return {"sum": shape}

    def step(self, targets: Sequence[Target], tick: Tick) -> None:
        for target in targets:
            grad = self._with_l2(target)
            squares = target.state["sum"].add_(grad * grad)
            target.value.sub_(grad / (squares.sqrt() + 1e-10) * tick.lr)


class Adafactor(Optimizer):
    """Shazeer and Stern, 2018: a matrix's second moment is kept by row and by column."""

    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        shapes: StateShapes = {} if self.options.beta1 is None else {"exp_avg": shape}
        if len(shape) == 2:
            return {**shapes, "exp_avg_sq_row": shape[:1], "exp_avg_sq_col": shape[1:]}
        return {**shapes, "exp_avg_sq": shape}

    def step(self, targets: Sequence[Target], tick: Tick) -> None:
        options = self.options
        fresh = tick.number**options.decay_rate
        rate = self._relative_rate(tick.number) if options.relative_step else tick.lr
        for target in targets:
            lr = rate
            if options.scale_parameter:
                lr = rate * _rms(target.value).clamp(min=options.adafactor_eps[1])
            update = self._normalised(target, fresh)
            update = update / (_rms(update) / options.clip_threshold).clamp(min=1.0) * lr
            if (beta1 := options.beta1) is not None:
                update = target.state["exp_avg"].mul_(beta1).add_(update * (1 - beta1))
            self._decay(target.value, lr)
            target.value.sub_(update)

    def _relative_rate(self, count: float | Tensor) -> Tensor:
        count = torch.as_tensor(count)
        cap = 1e-6 * count if self.options.warmup_init else torch.full_like(count, 1e-2)
        return torch.minimum(cap, count.rsqrt())

    def _normalised(self, target: Target, fresh: float | Tensor) -> Tensor:
        """The gradient over the root of its second moment, in which this step weighs `fresh`."""

        def average(key: str, latest: Tensor) -> Tensor:
            return target.state[key].mul_(1 - fresh).add_(latest * fresh)

        squares = target.grad * target.grad + self.options.adafactor_eps[0]
        if squares.dim() != 2:
            return target.grad * average("exp_avg_sq", squares).rsqrt()
        rows = average("exp_avg_sq_row", squares.mean(1))
        columns = average("exp_avg_sq_col", squares.mean(0))
        return target.grad * ((rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt())


def _rms(tensor: Tensor) -> Tensor:
    return (tensor * tensor).mean().sqrt()
