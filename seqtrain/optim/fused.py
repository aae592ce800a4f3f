"""An elementwise optimiser's step on a GPU, as one Triton kernel for each flat buffer.

The kernel also unscales and clips the gradient, skips a step that overflowed, and rounds the master
weights into the model.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.optim.master import ALIGNMENT, FlatParameter, State, StepInputs, padded_size
from seqtrain.optim.parameters import Parameters


class Formula(NamedTuple):
    """An optimiser's settings for the kernel, which takes its state in `state_shapes` order."""

    name: str
    momentum: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0


class FusedUpdate:
    def __init__(
        self, buffer: FlatParameter, params: Parameters, formula: Formula, decay: float
    ) -> None:
        self._buffer, self._formula, self._decay = buffer, formula, decay
        numbers = torch.tensor([params.numbers[member] for member in buffer.members])
        sizes = torch.tensor([padded_size(member.weight) for member in buffer.members])
        starts = torch.zeros(len(params.trained), dtype=torch.int64)
        starts[numbers] = sizes.cumsum(0) - sizes
        self._starts = starts.to(params.device)
        self._owners = numbers.int().repeat_interleave(sizes // ALIGNMENT).to(params.device)

    def step(
        self, state: State, inputs: StepInputs, step_size: Tensor, key: Tensor, factor: Tensor
    ) -> None:
        from seqtrain.ops.cuda import kernels  # needs Triton

        buffer, formula, size = self._buffer, self._formula, self._buffer.grad.numel()
        first, second, *_ = *state.values(), None, None
        rounds_at_random = buffer.value.dtype == torch.bfloat16
        kernels.update[(-(-size // kernels.TILE),)](
            master=buffer.value,
            weight=buffer.weight if buffer.has_separate_master else None,
            grad=buffer.grad,
            first=first,
            second=second,
            factors=factor,
            owners=self._owners if rounds_at_random or factor.dim() else None,
            starts=self._starts if rounds_at_random else None,
            key=key if rounds_at_random else None,
            finite=inputs.finite,
            learning_rate=inputs.lr,
            step_size=step_size,
            size=size,
            momentum=float(formula.momentum),
            first_share=1.0 - formula.momentum,
            second_share=1.0 - formula.beta2,
            eps=float(formula.eps),
            decay=float(self._decay),
            FORMULA=formula.name,
            FACTOR_PER_PARAMETER=factor.dim() > 0,
            ALIGNMENT=ALIGNMENT,
            BLOCK=kernels.TILE,
            num_warps=kernels.WARPS,
        )
