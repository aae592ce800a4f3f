"""Initial weights: fairseq's distributions, as a pure function of the seed and each one's name."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor, nn

from seqtrain.data.dictionary import PAD
from seqtrain.model.embeddings import Embedding
from seqtrain.model.layers import Attention, Linear


@torch.no_grad()
def initialise(model: nn.Module, seed: int) -> None:
    for name, module in model.named_modules():
        draw = _Draw(seed, name)
        role = name.rpartition(".")[2]
        if role == "importance":
            module.get_parameter("weight").fill_(1.0)
        elif isinstance(module, Embedding):
            draw.normal(module.weight, module.weight.shape[1] ** -0.5)
            if role != "table":
                module.weight[PAD] = 0
        elif isinstance(module, Attention):
            _initialise_attention(module, draw)
        elif role == "output_projection" and isinstance(module, Linear):
            draw.normal(module.weight, module.weight.shape[1] ** -0.5)
        elif role in ("fc1", "fc2") and isinstance(module, Linear):
            for parameter in module.parameters():
                draw.uniform(parameter, module.weight.shape[1] ** -0.5)


def _initialise_attention(attention: Attention, draw: "_Draw") -> None:
    same_widths = attention.k_proj.weight.shape == attention.q_proj.weight.shape
    for projection in (attention.k_proj, attention.v_proj, attention.q_proj, attention.out_proj):
        assert projection.bias is not None
        outputs, inputs = projection.weight.shape
        is_output = projection is attention.out_proj
        gain = math.sqrt(0.5) if same_widths and not is_output else 1.0
        draw.uniform(projection.weight, gain * math.sqrt(6 / (inputs + outputs)))
        draw.uniform(projection.bias, 0.0 if is_output else inputs**-0.5)


class _Draw:
    """numpy's generator gives the same numbers on every CPU and under every torch."""

    def __init__(self, seed: int, name: str) -> None:
        self._generator = np.random.default_rng([seed, zlib.crc32(name.encode())])

    def normal(self, into: Tensor, deviation: float) -> None:
        self._generator.standard_normal(dtype=np.float32, out=into.detach().numpy())
        into.mul_(deviation)

    def uniform(self, into: Tensor, bound: float) -> None:
        self._generator.random(dtype=np.float32, out=into.detach().numpy())
        into.sub_(0.5).mul_(2 * bound)
