"""The simulated GPU's real times mean nothing, so the choice of a kernel gets modelled ones."""

from unittest import mock

import torch

from seqtrain.ops.cuda import kernels
from seqtrain.train import attention_choice
from tests.simulated_gpu.cost_model import price_launch
from tests.simulated_gpu.device import GPU
from tests.simulated_gpu.triton_kernels import REAL_TILE

real_seconds_of = attention_choice.seconds_of


def install():
    attention_choice.seconds_of = _modelled_seconds_of


def _modelled_seconds_of(step, backend):
    costs = []
    with (
        mock.patch.object(kernels, "TILE", REAL_TILE),
        mock.patch.multiple(
            GPU, has_values=False, observers=[lambda *given: costs.append(price_launch(*given))]
        ),
    ):
        step(torch.zeros(1, device=backend.device))
    return sum(cost.seconds for cost in costs)
