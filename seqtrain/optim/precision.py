"""Which format the model computes in, and how fp32 values are rounded into it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from seqtrain.config.optim import PrecisionOptions
from seqtrain.model.embeddings import DTYPES
from seqtrain.ops.dropout import scramble


@dataclass(frozen=True)
class Precision:
    name: str = "fp32"
    """The format of the matmuls: fp32, bf16 or fp16."""
    keeps_masters: bool = True
    autocasts: bool = False
    cheap_dtype: torch.dtype = torch.float32
    """For rough matmuls outside the model: bf16 where the run uses it and the hardware has it."""

    @classmethod
    def chosen(cls, options: PrecisionOptions, fastest: str) -> "Precision":
        name = fastest if options.requested_format == "auto" else options.requested_format
        memory_efficient = options.memory_efficient_bf16 or options.memory_efficient_fp16
        cheap = torch.bfloat16 if name == fastest == "bf16" else torch.float32
        return cls(
            name,
            keeps_masters=not memory_efficient,
            autocasts=options.amp and name != "fp32",
            cheap_dtype=cheap,
        )

    @property
    def dtype(self) -> torch.dtype:
        """The format of the model's parameters."""
        return torch.float32 if self.autocasts else DTYPES[self.name]

    @property
    def scales_loss(self) -> bool:
        return self.name == "fp16"

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, DTYPES[self.name]) if self.autocasts else nullcontext()

    def __str__(self) -> str:
        if self.autocasts:
            return f"{self.name} autocast"
        if self.name == "fp32":
            return self.name
        return f"{self.name} with{'' if self.keeps_masters else 'out'} fp32 master weights"


def round_stochastically(
    value: Tensor, key: Tensor, bitcast: Callable[[Tensor, torch.dtype], Tensor] = Tensor.view
) -> Tensor:
    """fp32 to bf16, up or down with the odds that leave the mean unchanged.

    bf16 is the upper half of fp32, so adding 16 random bits and cutting does it. They are hashed
    from `key` [1] int32 and the element's index, alike on every device.
    """
    index = torch.arange(value.numel(), dtype=torch.int32, device=value.device).view(value.shape)
    noise = scramble(index + scramble(key)) & 0xFFFF
    return bitcast((bitcast(value, torch.int32) + noise) & -0x10000, torch.float32).bfloat16()
