"""Reads the checkpoints of fairseq 0.12.2, of the versions before it and of its TPU fork."""

import argparse
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from seqtrain.config.conditions import flag_of
from seqtrain.config.model import ARCHITECTURES, ModelOptions, architecture_defaults
from seqtrain.config.parser import boolean, integers, numbers
from seqtrain.data.text_profile import OF_DOCUMENTS
from seqtrain.errors import InputError
from seqtrain.io.archive import Inert
from seqtrain.model.checkpoint import Checkpoint, OptimizerState, Progress
from seqtrain.model.state import (
    OUTPUT_PROJECTION,
    SOURCE_EMBEDDINGS,
    TARGET_EMBEDDINGS,
    is_marker,
    markers,
)

logger = logging.getLogger(__name__)

_OPTIMIZER_TENSORS = (
    "exp_avg",
    "exp_avg_sq",
    "momentum_buffer",
    "sum",
    "exp_avg_sq_row",
    "exp_avg_sq_col",
)
_NORMS_IN_ORDER = {
    "encoder": ("self_attn_layer_norm", "final_layer_norm"),
    "decoder": ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"),
}
# These are the groups of fairseq's `cfg`. If two hold the same name, the later one wins.
_GROUPS = (
    "common",
    "distributed_training",
    "dataset",
    "checkpoint",
    "task",
    "criterion",
    "optimizer",
    "lr_scheduler",
    "optimization",
    "bpe",
    "tokenizer",
    "model",
)
# The `_name` of each of these groups is the value of the flag that is called like the group.
_NAMED_GROUPS = ("task", "criterion", "optimizer", "lr_scheduler", "bpe", "tokenizer")
_OLD_NAMES = {"relu_dropout": "activation_dropout", "max_sentences": "batch_size"}
# Each option changes what the model computes, and not all of them show in the weights' names.
_UNSUPPORTED_OPTIONS = (
    "cross_self_attention",
    "no_cross_attention",
    "no_decoder_final_norm",
    "adaptive_softmax_cutoff",
    "adaptive_input",
    "base_layers",
    "layer_wise_attention",
    "scale_attn",
    "scale_heads",
    "scale_fc",
    "scale_resids",
    "quant_noise_pq",
    "quant_noise_scalar",
    "encoder_xformers_att_config",
    "decoder_xformers_att_config",
)
PROFILE_KEY = "seqtrain_training_text"
"""Our exports keep their TextProfile under this key of extra_state, which fairseq ignores."""


def is_from_fairseq(payload: Any) -> bool:
    if not isinstance(payload, dict) or not isinstance(payload.get("model"), dict):
        return False
    return payload.get("args") is not None or payload.get("cfg") is not None


def updates_in(payload: Mapping[str, Any]) -> int:
    return int(_history(payload).get("num_updates", 0))


def from_fairseq(payload: Mapping[str, Any], url: str) -> Checkpoint:
    settings = _read_settings(payload, url)
    extra = payload.get("extra_state") or {}
    return Checkpoint(
        model=_weights(payload["model"], settings),
        settings=settings,
        vocabulary=None,
        progress=_progress(extra, settings, updates_in(payload)),
        optimizer=_optimizer(payload, settings, url),
        parts=_parts(payload, settings),
        ema=_weights(extra["ema"], settings) if extra.get("ema") else None,
    )


def _history(payload: Mapping[str, Any]) -> Mapping[str, Any]:
    return (payload.get("optimizer_history") or [{}])[-1]


def _weights(stored: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    weights = markers(ModelOptions.from_dict(settings))
    for name, tensor in stored.items():
        if not is_marker(name):
            weights.update(_renamed(name, tensor))
    for alias, name in _tied_names(settings).items():
        weights[alias] = weights[name]  # Old files omit a tied output projection.
    return weights


def _progress(extra: Mapping[str, Any], settings: Mapping[str, Any], updates: int) -> Progress:
    iterator = extra.get("train_iterator") or {}
    epoch, batches = iterator.get("epoch", 1), iterator.get("iterations_in_epoch", 0)
    if iterator and "version" not in iterator and batches == 0:
        epoch += 1  # Before 0.10, fairseq stored the epoch that had just ended.
    workers = max(settings.get("distributed_world_size", 1), 1)
    frequencies = settings.get("update_freq", [1])
    best = extra.get("best")
    return Progress(
        epoch=epoch,
        position=batches * workers,  # fairseq counts one worker's batches.
        num_updates=updates,
        steps=updates,
        training_seconds=float(extra.get("previous_training_time", 0.0)),
        best_is_result=True,
        best=None if best is None else float(best),
        world_size=workers,
        update_freq=frequencies[min(epoch, len(frequencies)) - 1],
    )


def _parts(payload: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    stored = payload.get("last_optimizer_state") or {}
    parts: dict[str, dict[str, Any]] = {}
    if profile := (payload.get("extra_state") or {}).get(PROFILE_KEY):
        parts["data"] = dict(profile)
    elif settings.get("arch", "").startswith("bart"):
        parts["data"] = dict(vars(OF_DOCUMENTS))
    if stored.get("loss_scale") is not None:
        parts["loss_scale"] = {"scale": float(stored["loss_scale"])}
    # No other schedule has a state: they depend only on the number of updates and epochs.
    on_plateau = settings.get("lr_scheduler") == "reduce_lr_on_plateau"
    if on_plateau and stored and updates_in(payload) > settings.get("warmup_updates", 0):
        best = float(_history(payload)["lr_scheduler_state"]["best"])
        parts["schedule"] = {
            "factor": stored["param_groups"][0]["lr"] / settings["lr"][0],
            "best": best if math.isfinite(best) else None,
        }
    return parts


def _optimizer(
    payload: Mapping[str, Any], settings: Mapping[str, Any], url: str
) -> OptimizerState | None:
    stored = payload.get("last_optimizer_state") or {}
    if "param_groups" not in stored:
        return None
    # fairseq lists the states in the order of the parameters, among which tied weights count once.
    aliases = _tied_names(settings)
    parameters = {
        name: tensor
        for name, tensor in payload["model"].items()
        if not is_marker(name) and name not in aliases
    }
    states = [stored["state"].get(key, {}) for g in stored["param_groups"] for key in g["params"]]
    steps = max((int(state["step"]) for state in states if "step" in state), default=None)
    if len(states) == 1:
        states = _unflattened(states[0], parameters)
    if len(states) != len(parameters):
        logger.warning("%s: the optimiser state does not fit the weights, so it is ignored", url)
        return None
    name = settings.get("optimizer", "")
    tensors = _by_parameter(dict(zip(parameters, states, strict=True)))
    if name == "nag":
        # fairseq's buffer is multiplied by the last learning rate, and ours is not.
        lr = stored["param_groups"][0].get("lr_old") or 1.0
        tensors = {n: {"velocity": s["momentum_buffer"] / lr} for n, s in tensors.items()}
    return OptimizerState(name, updates_in(payload) if steps is None else steps, tensors)


def _by_parameter(states: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Tensor]]:
    """Return the optimiser's tensors under the current names of their parameters."""
    tensors: dict[str, dict[str, Tensor]] = {}
    for name, state in states.items():
        for kind in (kind for kind in _OPTIMIZER_TENSORS if state.get(kind) is not None):
            if kind == "exp_avg_sq_col":  # Stacked projections share their columns.
                parts = dict.fromkeys(_current_names(name), state[kind].float())
            else:
                parts = _renamed(name, state[kind])
            for new, tensor in parts.items():
                tensors.setdefault(new, {})[kind] = tensor
    return tensors


def _unflattened(flat: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Split the flat state of --fp16 by parameter. Return no states if its size is wrong."""
    sizes = [tensor.numel() for tensor in parameters.values()]
    states: list[dict[str, Any]] = [{} for _ in sizes]
    for kind in _OPTIMIZER_TENSORS:
        if flat.get(kind) is None:
            continue
        if flat[kind].numel() != sum(sizes):
            return []
        pieces = flat[kind].split(sizes)
        for state, piece, tensor in zip(states, pieces, parameters.values(), strict=True):
            state[kind] = piece.view(tensor.shape)
    return states


def _as_json(value: Any) -> Any:
    """Convert namespaces and omegaconf's containers to JSON types, and other objects to None."""
    if isinstance(value, argparse.Namespace):
        return _as_json(vars(value))
    if isinstance(value, Inert):
        state = value.state if isinstance(value.state, dict) else {}
        return _as_json(state.get("_content", state.get("_val")))
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value if isinstance(value, str | int | float) else None


def _read_settings(payload: Mapping[str, Any], url: str) -> dict[str, Any]:
    """Return the settings by option name. Every model option is present."""
    stored = _as_json(payload.get("args")) or _flattened(_as_json(payload["cfg"]))
    settings = {name: value for name, value in stored.items() if not _is_unset(value)}
    for old, new in _OLD_NAMES.items():
        if old in settings and not settings.get(new):
            settings[new] = settings.pop(old)
    if isinstance(settings.get("adam_betas"), str):
        settings["adam_betas"] = numbers(settings["adam_betas"])
    for name in ("left_pad_source", "left_pad_target"):
        if isinstance(settings.get(name), str):
            settings[name] = boolean(settings[name])
    for side in ("encoder", "decoder"):  # The file holds only the layers that were kept.
        if kept := settings.pop(f"{side}_layers_to_keep", None):
            settings[f"{side}_layers"] = len(integers(str(kept)))
    if settings.get("upsample_primary") == -1:
        settings["upsample_primary"] = 1  # The default of 0.12.2 is -1, which means the same.
    _refuse_other_models(settings, payload["model"], url)
    if settings.get("arch") not in ARCHITECTURES:
        settings["arch"] = "transformer"  # A user's own architecture only names a set of sizes.
    return {**ModelOptions().to_dict(), **architecture_defaults(settings), **settings}


def _is_unset(value: Any) -> bool:
    # omegaconf writes ??? for a missing value, and ${...} for a reference to another value.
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
        arch = settings.get("arch", "unnamed")
        raise InputError(f"seqtrain lacks this fairseq architecture ({arch}).", remedy, url)
    for name in _UNSUPPORTED_OPTIONS:
        if settings.get(name):
            problem = f"this model was built with {flag_of(name)}, which seqtrain lacks."
            raise InputError(problem, remedy, url)


def _tied_names(settings: Mapping[str, Any]) -> dict[str, str]:
    """Map each further name of a tied embedding matrix to its first name."""
    if settings["share_all_embeddings"]:
        return {TARGET_EMBEDDINGS: SOURCE_EMBEDDINGS, OUTPUT_PROJECTION: SOURCE_EMBEDDINGS}
    return (
        {OUTPUT_PROJECTION: TARGET_EMBEDDINGS}
        if settings["share_decoder_input_output_embed"]
        else {}
    )


def _current_names(name: str) -> list[str]:
    """Return a stored weight's current names: three for stacked projections, none if unused."""
    if re.fullmatch(r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)", name):
        return []  # fairseq 0.12.2 keeps these untrained copies for its fused inference.
    if match := re.fullmatch(r"(.+_attn)\.in_proj_(weight|bias)", name):
        return [f"{match[1]}.{part}_proj.{match[2]}" for part in "qkv"]
    if match := re.fullmatch(r"(.+_attn)\.([qkv])_proj_weight", name):
        return [f"{match[1]}.{match[2]}_proj.weight"]
    if match := re.fullmatch(r"((\w+)\.layers\.\d+)\.layer_norms\.(\d)\.(\w+)", name):
        return [f"{match[1]}.{_NORMS_IN_ORDER[match[2]][int(match[3])]}.{match[4]}"]
    return [OUTPUT_PROJECTION if name == "decoder.embed_out" else name]


def _renamed(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return a stored tensor in fp32 under its current names, split by rows if it has several."""
    names = _current_names(name)
    if len(names) <= 1:
        return {new: tensor.detach().float() for new in names}
    parts = tensor.detach().float().chunk(len(names))
    return {new: part.clone() for new, part in zip(names, parts, strict=True)}
