"""The flags of the run that wrote a fairseq checkpoint."""

import argparse
from collections.abc import Mapping
from typing import Any

from seqtrain.checkpoint.archive import Inert
from seqtrain.config import values
from seqtrain.config.model import ARCHITECTURES, ModelOptions, architecture_defaults
from seqtrain.config.options import flag_of
from seqtrain.errors import InputError

# Later groups win where two hold one name.
_GROUPS = (
    *("common", "distributed_training", "dataset", "checkpoint", "task", "criterion"),
    *("optimizer", "lr_scheduler", "optimization", "bpe", "tokenizer", "model"),
)
_NAMED_GROUPS = ("task", "criterion", "optimizer", "lr_scheduler", "bpe", "tokenizer")
_OLD_NAMES = {"relu_dropout": "activation_dropout", "max_sentences": "batch_size"}
# Each changes what the model computes, and not all of them show in the names of the weights.
_FOREIGN_FEATURES = (
    *("cross_self_attention", "no_cross_attention", "no_decoder_final_norm"),
    *("adaptive_softmax_cutoff", "adaptive_input", "base_layers", "layer_wise_attention"),
    *("scale_attn", "scale_heads", "scale_fc", "scale_resids"),
)


def plain(value: Any) -> Any:
    """Namespaces and omegaconf's containers as JSON types; None for what has no such form."""
    if isinstance(value, argparse.Namespace):
        return plain(vars(value))
    if isinstance(value, Inert):
        state = value.state if isinstance(value.state, dict) else {}
        return plain(state.get("_content", state.get("_val")))
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float) else None


def read_settings(payload: Mapping[str, Any], url: str) -> dict[str, Any]:
    """Flat, by option name, with every model option present."""
    stored = plain(payload.get("args")) or _flattened(plain(payload["cfg"]))
    settings = {name: value for name, value in stored.items() if not _is_unset(value)}
    for old, new in _OLD_NAMES.items():
        if old in settings and not settings.get(new):
            settings[new] = settings.pop(old)
    if isinstance(settings.get("adam_betas"), str):
        settings["adam_betas"] = values.numbers(settings["adam_betas"])
    for name in ("left_pad_source", "left_pad_target"):
        if isinstance(settings.get(name), str):
            settings[name] = values.boolean(settings[name])
    if settings.get("upsample_primary") == -1:
        settings["upsample_primary"] = 1  # 0.12.2's default, which means the same.
    _refuse_other_models(settings, payload["model"], url)
    if settings.get("arch") not in ARCHITECTURES:
        settings["arch"] = "transformer"  # A user's own name for a set of sizes.
    return {**ModelOptions().to_dict(), **architecture_defaults(settings), **settings}


def _is_unset(value: Any) -> bool:
    # omegaconf's marks for a missing value and for a reference to another one.
    return value is None or (isinstance(value, str) and value.startswith(("???", "${")))


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for group_name in _GROUPS:
        group = config.get(group_name) or {}
        for name, value in group.items():
            if name in ("encoder", "decoder") and isinstance(value, dict):
                flat.update({f"{name}_{k}": v for k, v in value.items() if not _is_unset(v)})
            elif name != "_name" and not _is_unset(value):
                flat[name] = value
        if group_name in _NAMED_GROUPS and group.get("_name"):
            flat[group_name] = group["_name"]
    return flat


def _refuse_other_models(settings: Mapping[str, Any], weights: Mapping[str, Any], url: str) -> None:
    remedy = "seqtrain runs fairseq's encoder-decoder Transformer for translation."
    stacks = ("encoder.embed_tokens.", "decoder.layers.0.self_attn.")
    if not all(any(name.startswith(stack) for name in weights) for stack in stacks):
        arch = settings.get("arch", "of another kind")
        raise InputError(f"this fairseq model ({arch}) is not one seqtrain has.", remedy, url)
    for name in _FOREIGN_FEATURES:
        if settings.get(name):
            problem = f"this model was built with {flag_of(name)}, which seqtrain lacks."
            raise InputError(problem, remedy, url)
