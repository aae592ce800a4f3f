"""fp16's dynamic loss scale. It lives on the device, and skips a step without asking the host."""

from typing import Any

import torch
from torch import Tensor

from seqtrain.config.optim import PrecisionOptions

_FIELDS = ("scale", "skipped", "clean_steps", "steps_at_scale", "overflows_at_scale")
_LARGEST_SCALE = 2.0**120


class LossScaler:
    """For fp32 and bf16, which scale nothing and skip nothing: there an overflow ends the run."""

    @property
    def scale(self) -> Tensor | float:
        return 1.0

    def scaled(self, loss: Tensor) -> Tensor:
        return loss

    def update(self, grad_norm: Tensor) -> Tensor | None:
        """Whether the step is to be made; None means always."""
        return None


class DynamicLossScaler(LossScaler):
    def __init__(
        self, options: PrecisionOptions, batches_per_update: int, device: torch.device
    ) -> None:
        self._options = options
        self._window = options.fp16_scale_window or max(1, 2**14 // batches_per_update)
        self._state = torch.tensor([options.fp16_init_scale, 0, 0, 0, 0]).float().to(device)

    @property
    def scale(self) -> Tensor:
        return self._state[0]

    @property
    def skipped(self) -> Tensor:
        return self._state[1]

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.scale

    def update(self, grad_norm: Tensor) -> Tensor:
        """Halve after too many overflows; double after a window of clean steps."""
        options, finite = self._options, grad_norm.isfinite()
        scale, skipped, clean, steps, overflows = self._state.unbind()
        overflowed = (~finite).float()
        clean, steps, overflows = (clean + 1) * finite.float(), steps + 1, overflows + overflowed
        halve = ~finite & (overflows >= steps * options.fp16_scale_tolerance)
        double = clean >= self._window
        halved = (scale / 2).clamp(min=options.threshold_loss_scale or 0.0)
        doubled = (scale * 2).clamp(max=_LARGEST_SCALE)
        scale = torch.where(halve, halved, torch.where(double, doubled, scale))
        same = (~(halve | double)).float()
        counters = [skipped + overflowed, clean * same, steps * same, overflows * same]
        self._state.copy_(torch.stack([scale, *counters]))
        return finite

    def state_dict(self) -> dict[str, Any]:
        return dict(zip(_FIELDS, self._state.cpu().tolist(), strict=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A fairseq checkpoint has only the scale."""
        values = [state.get("scale", self._options.fp16_init_scale)]
        values += [state.get(name, 0) for name in _FIELDS[1:]]
        self._state = torch.tensor(values).float().to(self._state.device)
