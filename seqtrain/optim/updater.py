"""From summed gradients to new weights: unscale, measure, clip, step, round."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from seqtrain.config.optim import OptimizerOptions, UpdateOptions
from seqtrain.errors import InputError
from seqtrain.optim import optimizers
from seqtrain.optim.clipping import Clipper
from seqtrain.optim.loss_scale import LossScale
from seqtrain.optim.moving_average import MovingAverage
from seqtrain.optim.muon import Muon
from seqtrain.optim.optimizers import Optimizer, Tick
from seqtrain.optim.precision import Precision, round_stochastically
from seqtrain.optim.slots import Slot, State, changing_only_where
from seqtrain.optim.weights import SENTENCES, TOKENS, TOTALS, Weights


@dataclass(frozen=True)
class Outcome:
    """A step's figures, as the host reads them later. Losses are sums, in nats."""

    loss: float
    nll: float
    tokens: int
    sentences: int
    target_slots: int
    source_tokens: int
    gnorm: float
    clipped: bool
    loss_scale: float
    """The scale for the next step."""
    first_at_fault: str | None
    """The first tensor, in the order of the backward pass, whose gradient is not finite."""
    norm_ratios: dict[str, float] | None

    @property
    def finite(self) -> bool:
        return math.isfinite(self.gnorm)


def make_optimizer(options: OptimizerOptions, precision: Precision) -> Optimizer:
    if options.optimizer == "muon":
        return Muon(options, precision.cheap_dtype)
    rules: dict[str, type[Optimizer]] = {
        "adam": optimizers.Adam,
        "sgd": optimizers.SGD,
        "nag": optimizers.Nesterov,
        "adagrad": optimizers.Adagrad,
        "adafactor": optimizers.Adafactor,
    }
    return rules[options.optimizer](options)


class Updater:
    """With `traced`, a step is one graph that takes changing numbers as inputs and reads none."""

    def __init__(
        self, options: UpdateOptions, weights: Weights, world_size: int, traced: bool
    ) -> None:
        self._options, self._weights, self._traced = options, weights, traced
        self._optimizer = make_optimizer(options, weights.precision)
        self._clipper = Clipper(options, weights)
        self.loss_scale = None
        if weights.precision.scales_loss:
            batches = world_size * options.update_freq[0]
            self.loss_scale = LossScale(options, batches, weights.device)
        self.states = {slot.name: self._new_state(slot, {}) for slot in weights.stepped}
        self.average = MovingAverage(options, weights) if options.store_ema else None
        self.attempts = 0
        """Steps since the optimiser's state was new, skipped ones included."""
        self.skips_before = 0
        """How many of the loss scale's skips came before those."""
        self.on_gradients: Callable[[Tensor], None] | None = None
        """Called when the gradients are summed, with the factor that makes them a mean."""

    @property
    def scale(self) -> Tensor | float:
        return 1.0 if self.loss_scale is None else self.loss_scale.scale

    def step(self, rates: Sequence[float], known_skips: int, key: Tensor) -> Tensor:
        """Make one update, and return its figures for `read`.

        The host may not know yet that a traced step was skipped. So `rates[k]` is the learning
        rate in case k steps were skipped beyond `known_skips`, and the device picks.
        """
        weights = self._weights
        self.attempts += 1
        weights.reduce()
        samples = weights.totals[SENTENCES if self._options.sentence_avg else TOKENS]
        unscale = 1 / (samples.clamp(min=1) * self.scale)
        if self.on_gradients is not None:
            self.on_gradients(unscale)
        norms = weights.norms([slot.grad for slot in weights.slots], 2) * unscale
        gnorm = norms.square().sum().sqrt()
        finite = gnorm.isfinite()
        shrink, ratios = self._clipper.clip(norms, unscale)

        tick = self._tick(rates, known_skips)
        # Without a loss scale an overflow ends the run before the next save, so it needs no guard.
        if self.loss_scale is None:
            self._apply(tick, key, None)
        else:
            if self._traced or finite:
                self._apply(tick, key, finite if self._traced else None)
            self.loss_scale.update(finite)

        places = torch.arange(len(norms), dtype=torch.float32, device=norms.device)
        at_fault = torch.where(norms.isfinite(), -1.0, places).max()
        figures = torch.stack([gnorm, shrink, torch.ones_like(gnorm) * self.scale, at_fault])
        row = torch.cat([weights.totals, figures, *([] if ratios is None else [ratios])])
        weights.clear()
        return row

    def read(self, row: Tensor) -> Outcome:
        numbers = row.cpu().tolist()
        loss, nll = numbers[:2]
        tokens, sentences, slots, source_tokens = map(round, numbers[2:TOTALS])
        gnorm, shrink, scale, at_fault, *ratios = numbers[TOTALS:]
        return Outcome(
            *(loss, nll, tokens, sentences, slots, source_tokens, gnorm, shrink < 1, scale),
            first_at_fault=self._weights.slots[round(at_fault)].name if at_fault >= 0 else None,
            norm_ratios=self._clipper.named_ratios(ratios) if ratios else None,
        )

    def steps_taken(self, skips: int) -> int:
        return self.attempts - (skips - self.skips_before)

    def restore(self, steps: int, states: Mapping[str, State], origin: str) -> None:
        """Take over stored state. A parameter that has none, as it was frozen, starts afresh."""
        self.attempts = steps
        for slot in self._weights.stepped:
            stored = states.get(slot.name, {})
            shapes = self._optimizer.state_shapes(slot.name, tuple(slot.parameter.shape))
            if stored and any(k not in stored or stored[k].shape != s for k, s in shapes.items()):
                raise InputError(
                    f"its optimiser state for {slot.name} does not fit these optimiser flags.",
                    "Use the flags that it was trained with, or --reset-optimizer.",
                    origin,
                )
            self.states[slot.name] = self._new_state(slot, stored)

    def _new_state(self, slot: Slot, stored: State) -> State:
        shapes = self._optimizer.state_shapes(slot.name, tuple(slot.parameter.shape))
        return {
            key: self._weights.place_state(slot, stored[key] if stored else torch.zeros(shape))
            for key, shape in shapes.items()
        }

    def _tick(self, rates: Sequence[float], known_skips: int) -> Tick:
        count = self.steps_taken(known_skips)
        if not self._traced:
            return Tick(rates[0], count)
        inputs = torch.tensor([count, known_skips, *rates]).float().to(self._weights.device)
        if self.loss_scale is None:
            return Tick(inputs[2], inputs[0])
        unknown_skips = self.loss_scale.skipped - inputs[1]
        choices = torch.arange(len(rates), dtype=torch.float32, device=inputs.device)
        lr = (inputs[2:] * (choices == unknown_skips).float()).sum()
        return Tick(lr, inputs[0] - unknown_skips)

    @torch.no_grad()
    def _apply(self, tick: Tick, key: Tensor, only_if: Tensor | None) -> None:
        slots = self._weights.stepped
        mastered = [(slot, slot.master) for slot in slots if slot.master is not None]
        self._step_values(mastered, tick, only_if)
        for index, slot in enumerate(self._weights.slots):
            if slot.master is None and slot.name in self.states:
                value = slot.value.float()  # one tensor at a time, to save memory
                self._step_values([(slot, value)], tick, only_if)
                if slot.parameter.dtype == torch.bfloat16:
                    value = round_stochastically(value, key ^ index, self._weights.bitcast)
                slot.value.copy_(value)
        self._weights.publish()
        if self.average is not None:
            self.average.update(tick.number, only_if)

    def _step_values(
        self, values: Sequence[tuple[Slot, Tensor]], tick: Tick, only_if: Tensor | None
    ) -> None:
        with ExitStack() as stack:
            targets = []
            for slot, value in values:
                state = self.states[slot.name]
                if only_if is not None:
                    stack.enter_context(changing_only_where(only_if, [value, *state.values()]))
                targets.append(stack.enter_context(slot.stepping(value, state)))
            self._optimizer.step(targets, tick)
