"""An exponential moving average of the weights, for --store-ema."""

from collections.abc import Mapping

import torch
from torch import Tensor

from seqtrain.config.optim import EmaOptions
from seqtrain.optim.weights import Weights


class MovingAverage:
    """It is fp32, and spread over the workers as the optimiser's state is."""

    def __init__(self, options: EmaOptions, weights: Weights) -> None:
        self._options, self._weights = options, weights
        self._values = [slot.value.to(torch.float32, copy=True) for slot in weights.stepped]

    def update(self, count: float | Tensor, only_if: Tensor | None) -> None:
        """After step number `count`. Before --ema-start-update it is a plain copy."""
        options = self._options
        share = 1 - options.ema_decay * (count >= options.ema_start_update)
        if options.ema_update_freq > 1:
            share = share * (count % options.ema_update_freq == 0)
        if only_if is not None:
            share = share * only_if
        if not isinstance(share, Tensor) and not share:
            return
        for average, slot in zip(self._values, self._weights.stepped, strict=True):
            average.add_((slot.value - average) * share)

    def restore(self, values: Mapping[str, Tensor]) -> None:
        weights = self._weights
        self._values = [weights.place_state(slot, values[slot.name]) for slot in weights.stepped]

    def gather(self) -> dict[str, Tensor]:
        """Like Weights.gather_values."""
        weights = self._weights
        own = zip(weights.stepped, self._values, strict=True)
        states = weights.gather_states({slot.name: {"value": value} for slot, value in own})
        return {**weights.frozen, **{name: state["value"] for name, state in states.items()}}
