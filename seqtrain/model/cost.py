"""The arithmetic of a token, by the usual count: six operations for each weight it meets."""

from typing import NamedTuple

from seqtrain.model.transformer import Transformer


class Cost(NamedTuple):
    source: int
    target: int


def training_operations(model: Transformer) -> Cost:
    """Forward and backward, without the attention scores, which are small for sentences."""
    source, target = 0, model.decoder.output_projection.weight.numel()
    for name, parameter in model.named_parameters():
        if ".layers." not in name or parameter.dim() != 2:
            continue
        if name.startswith("encoder.") or "encoder_attn.k_" in name or "encoder_attn.v_" in name:
            source += parameter.numel()
        else:
            target += parameter.numel()
    return Cost(6 * source, 6 * target)
