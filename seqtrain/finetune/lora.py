"""LoRA for a whole model: where its adapters go, and the plain weights that they amount to."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from seqtrain.config.finetune import LoraOptions
from seqtrain.errors import InputError
from seqtrain.model.base import SeededInit, skipping_init
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.model.embeddings import Embedding
from seqtrain.model.layers import Linear, LoraLinear, merged
from seqtrain.model.state import TABLES
from seqtrain.model.transformer import Transformer

# What an adapter's keys have in place of ".weight".
_A, _B, _ROWS = ".lora_a", ".lora_b", ".lora_rows.weight"


def add_adapters(
    model: Transformer, options: LoraOptions, seed: int, new_rows: Mapping[str, int]
) -> None:
    """Freeze the model and give each target an adapter, which starts as no change.

    `new_rows` says how many of each table's last rows are trained too.
    """
    model.requires_grad_(False)
    for name, base in _targets(model, options.lora_targets).items():
        adapted = LoraLinear(base, options.lora_rank, options.lora_scale)
        SeededInit(seed, name + _A).uniform(adapted.lora_a, base.in_features**-0.5)
        model.set_submodule(name, adapted)
    for key in filter(new_rows.get, TABLES):
        with skipping_init():
            rows = Embedding(new_rows[key], model.get_parameter(key).shape[1])
        rows.weight.detach().zero_()
        model.get_submodule(key.removesuffix(".weight")).lora_rows = rows


def _targets(model: Transformer, patterns: list[str]) -> dict[str, Linear]:
    modules = model.named_modules()
    linears = {name: each for name, each in modules if ".layers." in name and type(each) is Linear}
    found: dict[str, Linear] = {}
    for pattern in patterns:
        # `q_proj` alone is how PEFT names a target.
        matches = {
            name: linear
            for name, linear in linears.items()
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
        }
        if not matches:
            raise InputError(
                f"--lora-targets {pattern!r} matches no matrix of the layers.",
                "Names look like decoder.layers.0.self_attn.q_proj, and end in q_proj, k_proj, "
                "v_proj, out_proj, fc1 or fc2; * stands for any run of characters.",
            )
        found |= matches
    return found


def cast_frozen(model: Transformer, dtype: torch.dtype) -> None:
    """For good: the adapters learn to correct these values, so checkpoints hold them as well."""
    for module in model.modules():
        fixed_dtype = module.fixed_dtype if isinstance(module, Embedding) else None
        for parameter in module.parameters(recurse=False):
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(fixed_dtype or dtype)


def adapted_rows(state: Mapping[str, Tensor]) -> dict[str, int]:
    """The `new_rows` that a checkpoint's adapters were made for."""
    return {key: len(state.get(key.removesuffix(".weight") + _ROWS, ())) for key in TABLES}


def merge_adapters(state: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """The fp32 weights of a plain model that computes the same. Tied tables stay one tensor."""

    def plain(module: str, weight: Tensor) -> Tensor:
        if module + _A in state:
            return merged(weight, state[module + _A], state[module + _B], scale)
        if (rows := state.get(module + _ROWS)) is None:
            return weight.float()
        table = weight.to(torch.float32, copy=True)
        table[-len(rows) :] += rows
        return table

    found: dict[str, Tensor] = {}
    by_memory: dict[tuple[int, ...], Tensor] = {}
    for key, weight in state.items():
        if not key.endswith((_A, _B, _ROWS)):
            module = key.removesuffix(".weight")
            memory = weight.data_ptr(), state.get(module + _ROWS, weight).data_ptr()
            if memory not in by_memory:
                by_memory[memory] = plain(module, weight)
            found[key] = by_memory[memory]
    return found


def without_adapters(checkpoint: Checkpoint) -> Checkpoint:
    """Add any LoRA adapters into the weights, and drop the adapters' optimiser state."""
    lora = LoraOptions.from_dict(checkpoint.settings)
    if not lora.lora_rank:
        return checkpoint
    return replace(
        checkpoint,
        model=merge_adapters(checkpoint.model, lora.lora_scale),
        ema=checkpoint.ema and merge_adapters(checkpoint.ema, lora.lora_scale),
        settings=checkpoint.settings | LoraOptions().to_dict(),
        optimizer=None,
    )
