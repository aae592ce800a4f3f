"""Transformer layers. Their parameters have fairseq's names, in fairseq's order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqtrain.config.model import ModelOptions
from seqtrain.ops.dropout import DropoutMask
from seqtrain.ops.mask import AttentionMask
from seqtrain.ops.reference import Ops

# Each may overwrite its input.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu_,
    "relu_squared": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "gelu_accurate": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "linear": lambda x: x,
    "swish": F.silu,
}

# The places in a layer where dropout draws.
SELF_WEIGHTS, SELF_OUTPUT, SOURCE_WEIGHTS, SOURCE_OUTPUT, ACTIVATION, FFN_OUTPUT = range(6)
SITES_PER_LAYER = 6


class Linear(nn.Module):
    """Holds a projection's parameters, without drawing from torch's global generator."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, key_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.k_proj = Linear(key_width, width)
        self.v_proj = Linear(key_width, width)
        self.q_proj = Linear(width, width)
        self.out_proj = Linear(width, width)

    def stacked(self, parts: str) -> tuple[Tensor, Tensor]:
        """The weights and biases of "q", "kv" or "qkv" as one projection."""
        projections = [getattr(self, f"{part}_proj") for part in parts]
        if len(projections) == 1:
            return projections[0].weight, projections[0].bias
        return torch.cat([p.weight for p in projections]), torch.cat([p.bias for p in projections])

    def project(self, x: Tensor, parts: str, ops: Ops) -> Sequence[Tensor]:
        """x [B, L, D] -> one [B, L, H, Dh] for each of `parts`, from a single matmul."""
        projected = ops.linear(x, *self.stacked(parts))
        heads = projected.unflatten(-1, (len(parts) * self.heads, -1))
        return heads.chunk(len(parts), dim=-2) if len(parts) > 1 else [heads]


class Attend(Protocol):
    """Where an attention finds its keys: in whole sentences, or in a decoding cache."""

    def __call__(self, attention: Attention, x: Tensor, drop: DropoutMask | None) -> Tensor:
        """x [B, T, D] -> the heads' results [B, T, D] or [B, T, H, Dh], not yet projected."""


@dataclass(frozen=True)
class AttendToSelf:
    mask: AttentionMask
    ops: Ops

    def __call__(self, attention: Attention, x: Tensor, drop: DropoutMask | None) -> Tensor:
        projected = self.ops.linear(x, *attention.stacked("qkv"))
        return self.ops.attention([projected], attention.heads, self.mask, drop)


@dataclass(frozen=True)
class AttendToSource:
    encoded: Tensor  # [B, S, D]
    mask: AttentionMask
    ops: Ops

    def __call__(self, attention: Attention, x: Tensor, drop: DropoutMask | None) -> Tensor:
        query = attention.q_proj.forward(x, self.ops)
        source = self.ops.linear(self.encoded, *attention.stacked("kv"))
        return self.ops.attention([query, source], attention.heads, self.mask, drop)


class Layer(nn.Module):
    """An encoder layer or, given the encoder's width as `source_width`, a decoder layer."""

    def __init__(
        self,
        options: ModelOptions,
        width: int,
        ffn_width: int,
        heads: int,
        pre_norm: bool,
        source_width: int | None,
    ) -> None:
        super().__init__()
        self.options, self.pre_norm = options, pre_norm
        self.self_attn = Attention(width, heads, width)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        if source_width is not None:
            self.encoder_attn = Attention(width, heads, source_width)
            self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.fc1 = Linear(width, ffn_width)
        self.fc2 = Linear(ffn_width, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,  # [B, L, D]
        ops: Ops,
        attend_to_self: Attend,
        attend_to_source: Attend | None = None,
        offsets: Tensor | None = None,  # [SITES_PER_LAYER, B, L] int32; None turns dropout off
    ) -> Tensor:
        return ops.fused(Layer._compute, self, x, ops, attend_to_self, attend_to_source, offsets)

    def _compute(
        self,
        x: Tensor,
        ops: Ops,
        attend_to_self: Attend,
        attend_to_source: Attend | None,
        offsets: Tensor | None,
    ) -> Tensor:
        options = self.options

        def drop(site: int, rate: float) -> DropoutMask | None:
            return DropoutMask(offsets[site], rate) if rate and offsets is not None else None

        def attention(module: Attention, attend: Attend, site: int, x: Tensor) -> Tensor:
            heads = attend(module, x, drop(site, options.attention_dropout))
            return module.out_proj.forward(heads.flatten(2), ops)

        def feed_forward(x: Tensor) -> Tensor:
            # From flat rows the product is no view, which autograd would copy when it changes.
            wide = ACTIVATIONS[options.activation_fn](self.fc1.forward(x.flatten(0, 1), ops))
            x = wide.unflatten(0, x.shape[:2])
            x = ops.dropout(x, drop(ACTIVATION, options.activation_dropout))
            return self.fc2.forward(x, ops)

        def add(
            x: Tensor, sublayer: Callable[[Tensor], Tensor], norm: nn.LayerNorm, site: int
        ) -> Tensor:
            x, branch = ops.fork_norm(x, norm) if self.pre_norm else (x, x)
            x = ops.dropout(sublayer(branch), drop(site, options.dropout), residual=x)
            return x if self.pre_norm else ops.layer_norm(x, norm)

        own = partial(attention, self.self_attn, attend_to_self, SELF_WEIGHTS)
        x = add(x, own, self.self_attn_layer_norm, SELF_OUTPUT)
        if attend_to_source is not None:
            source = partial(attention, self.encoder_attn, attend_to_source, SOURCE_WEIGHTS)
            x = add(x, source, self.encoder_attn_layer_norm, SOURCE_OUTPUT)
        return add(x, feed_forward, self.final_layer_norm, FFN_OUTPUT)
