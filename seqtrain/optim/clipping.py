"""Gradient clipping, per tensor and then globally. No step of it reads the device."""

import torch
from torch import Tensor

from seqtrain.config.optim import ClipOptions
from seqtrain.model.state import matching_parameters
from seqtrain.optim.weights import Weights


class Clipper:
    def __init__(self, options: ClipOptions, weights: Weights) -> None:
        self._options, self._weights = options, weights
        self._order = 1 if options.clip_tensor_norm_type == "l1" else 2
        model = weights.model
        included = matching_parameters(
            model, options.clip_tensor_include or ["*"], "--clip-tensor-include"
        )
        excluded = matching_parameters(model, options.clip_tensor_exclude, "--clip-tensor-exclude")
        self._chosen = [s.name in included and s.name not in excluded for s in weights.slots]
        self._is_chosen = torch.tensor(self._chosen).to(weights.device)

    def named_ratios(self, ratios: list[float]) -> dict[str, float]:
        rows = zip(self._weights.slots, ratios, self._chosen, strict=True)
        return {slot.name: ratio for slot, ratio, chosen in rows if chosen}

    def clip(self, l2_norms: Tensor, unscale: Tensor) -> tuple[Tensor, Tensor | None]:
        """Multiply the gradients by `unscale` and clip them, in one pass where possible.

        `l2_norms` [slots] are those of the unscaled gradients. Returns the factor of the global
        clip, and the norm ratios [slots] if they are logged.
        """
        options, weights = self._options, self._weights
        grads = [slot.grad for slot in weights.slots]
        factors, ratios = self._tensor_factors(grads, l2_norms, unscale)
        if options.clip_tensor_value is not None:
            low, high = options.clip_tensor_value
            torch._foreach_mul_(grads, unscale)
            for grad, chosen in zip(grads, self._chosen, strict=True):
                if chosen:
                    grad.clamp_(low, high)
            unscale = torch.ones_like(unscale)
            l2_norms = weights.norms(grads, 2) if options.clip_norm else l2_norms

        shrink = torch.ones_like(unscale)
        if options.clip_norm:
            norm = (l2_norms if factors is None else l2_norms * factors).square().sum().sqrt()
            shrink = (options.clip_norm / (norm + 1e-6)).clamp(max=1.0)
        if factors is not None:
            torch._foreach_mul_(grads, (factors * (unscale * shrink)).unbind())
        elif options.clip_tensor_value is None or options.clip_norm:
            torch._foreach_mul_(grads, unscale * shrink)
        return shrink, ratios

    def _tensor_factors(
        self, grads: list[Tensor], l2_norms: Tensor, unscale: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        options, weights = self._options, self._weights
        if options.clip_tensor_norm is None and not options.log_norm_ratio:
            return None, None
        norms = l2_norms if self._order == 2 else weights.norms(grads, 1) * unscale
        sizes = torch.ones_like(norms)
        if options.clip_tensor_relative or options.log_norm_ratio:
            values = [slot.value.float() for slot in weights.slots]
            sizes = weights.norms(values, self._order).clamp(min=options.clip_tensor_floor)
        ratios = norms / sizes
        factors = None
        if (limit := options.clip_tensor_norm) is not None:
            measures = ratios if options.clip_tensor_relative else norms
            too_large = self._is_chosen & (measures > limit)
            factors = torch.where(too_large, limit / measures, torch.ones_like(norms))
        return factors, ratios if options.log_norm_ratio else None
