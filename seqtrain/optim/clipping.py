"""Gradient clipping, per tensor and then globally. It never reads a value back from the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.config.optim import ClipOptions
from seqtrain.model.state import matching_parameters
from seqtrain.optim.parameters import Parameters


class GradientStats(NamedTuple):
    """Statistics of the mean gradient, before clipping."""

    norm: Tensor
    norms: Tensor
    """One norm for each trained parameter."""
    clip_factor: Tensor
    """This is below 1 if --clip-norm scaled the gradient down."""
    norm_ratios: Tensor | None
    """One ratio for each trained parameter, under --log-norm-ratio."""


class Clipper:
    def __init__(self, options: ClipOptions, params: Parameters) -> None:
        self._options, self._params = options, params
        self._order = 1 if options.clip_tensor_norm_type == "l1" else 2
        included = matching_parameters(
            params.model, options.clip_tensor_include or ["*"], "--clip-tensor-include"
        )
        self.chosen = included - matching_parameters(
            params.model, options.clip_tensor_exclude, "--clip-tensor-exclude"
        )
        """The names of the parameters that are clipped one by one."""
        is_chosen = [parameter.name in self.chosen for parameter in params.trained]
        self._is_chosen = torch.tensor(is_chosen).to(params.device)

    def clip(self, unscale: Tensor) -> tuple[Tensor, GradientStats]:
        """Return the factor that unscales and clips the summed gradients, and their statistics.

        The optimiser applies it. It is one number, or one for each trained parameter.
        """
        options, params = self._options, self._params
        grads = [parameter.grad for parameter in params.trained]
        flat_grads = [buffer.grad for buffer in params.buffers]
        norms = params.norms(grads, 2) * unscale
        factors, ratios = self._tensor_factors(grads, norms, unscale)
        clipped_norms = norms if factors is None else norms * factors

        if options.clip_tensor_value is not None:
            torch._foreach_mul_(flat_grads, unscale)
            params.clamp_grads(self.chosen, *options.clip_tensor_value)
            unscale = torch.ones_like(unscale)
            clipped_norms = params.norms(grads, 2) if options.clip_norm else norms

        clip_factor = torch.ones_like(unscale)
        if options.clip_norm:
            clip_factor = (options.clip_norm / (_total(clipped_norms) + 1e-6)).clamp(max=1.0)
        factor = unscale * clip_factor if factors is None else factors * (unscale * clip_factor)
        return factor, GradientStats(_total(norms), norms, clip_factor, ratios)

    def _tensor_factors(
        self, grads: list[Tensor], l2_norms: Tensor, unscale: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return each gradient's factor under --clip-tensor-norm, and the norm ratios to log."""
        options, params = self._options, self._params
        if options.clip_tensor_norm is None and not options.log_norm_ratio:
            return None, None
        norms = l2_norms if self._order == 2 else params.norms(grads, 1) * unscale
        sizes = torch.ones_like(norms)
        if options.clip_tensor_relative or options.log_norm_ratio:
            values = [parameter.value.float() for parameter in params.trained]
            sizes = params.norms(values, self._order).clamp(min=options.clip_tensor_floor)
        ratios = norms / sizes
        factors = None
        if (limit := options.clip_tensor_norm) is not None:
            measures = ratios if options.clip_tensor_relative else norms
            too_large = self._is_chosen & (measures > limit)
            factors = torch.where(too_large, limit / measures, torch.ones_like(norms))
        return factors, ratios if options.log_norm_ratio else None


def _total(norms: Tensor) -> Tensor:
    return norms.square().sum().sqrt()
