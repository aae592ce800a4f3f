"""An exponential moving average of the weights, for --store-ema."""

from collections.abc import Mapping

import torch
from torch import Tensor

from seqtrain.config.optim import EmaOptions
from seqtrain.optim.master import StepInputs
from seqtrain.optim.parameters import Parameters


class MovingAverage:
    """The average is kept in fp32, and sharded over the workers as the optimiser's state is."""

    def __init__(self, options: EmaOptions, params: Parameters) -> None:
        self._options, self._params = options, params
        self._averages = {b: b.value.to(torch.float32, copy=True) for b in params.owned_buffers}

    def update(self, inputs: StepInputs) -> None:
        """Call this after the optimiser's step. Before --ema-start-update it copies the weights."""
        options = self._options
        share = torch.where(inputs.number >= options.ema_start_update, 1 - options.ema_decay, 1.0)
        if options.ema_update_freq > 1:
            share = share * (inputs.number % options.ema_update_freq == 0)
        if inputs.finite is not None:
            share = share * inputs.finite
        if self._params.reads_are_free and not share:
            return
        for buffer, average in self._averages.items():
            if average.is_cuda:  # This is one kernel. The CPU keeps the rounding of stored runs.
                average.lerp_(buffer.value.float(), share)
            else:
                average.add_((buffer.value - average) * share)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the averages by parameter name. All workers must call this together."""
        averages = {
            member.name: part
            for buffer, average in self._averages.items()
            for member, part in zip(buffer.members, buffer.split(average), strict=True)
        }
        return self._params.gather_values(averages)

    def load_state_dict(self, values: Mapping[str, Tensor]) -> None:
        states = self._params.scatter(lambda parameter: {"value": values[parameter.name]})
        self._averages = {buffer: states[buffer]["value"] for buffer in self._averages}
