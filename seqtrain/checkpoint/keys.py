"""The names of the weights in fairseq's files, old and new."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

SOURCE_TABLE = "encoder.embed_tokens.weight"
TARGET_TABLE = "decoder.embed_tokens.weight"
OUTPUT_TABLE = "decoder.output_projection.weight"
TABLES = (SOURCE_TABLE, TARGET_TABLE, OUTPUT_TABLE)

_NORMS_IN_ORDER = {
    "encoder": ("self_attn_layer_norm", "final_layer_norm"),
    "decoder": ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"),
}


def is_marker(name: str) -> bool:
    """A buffer that fairseq saves among the weights, and that holds none."""
    return name.endswith((".version", ".embed_positions._float_tensor", ".embed_positions.weights"))


def markers(settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """The buffers that fairseq expects. Without version 3 it drops a stack's final norm."""
    found = {}
    for side in ("encoder", "decoder"):
        found[f"{side}.version"] = torch.tensor([3.0])
        if not (settings[f"{side}_learned_pos"] or settings["no_token_positional_embeddings"]):
            found[f"{side}.embed_positions._float_tensor"] = torch.zeros(1)
    return found


def ties(settings: Mapping[str, Any]) -> dict[str, str]:
    """The later names of each tied table, with its first name."""
    if settings["share_all_embeddings"]:
        return {TARGET_TABLE: SOURCE_TABLE, OUTPUT_TABLE: SOURCE_TABLE}
    return {OUTPUT_TABLE: TARGET_TABLE} if settings["share_decoder_input_output_embed"] else {}


def current_names(name: str) -> list[str]:
    """Today's names for a stored weight: three for stacked projections, none for leftovers."""
    if re.fullmatch(r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)", name):
        return []  # 0.12.2's untrained copies for its fused inference.
    if match := re.fullmatch(r"(.+_attn)\.in_proj_(weight|bias)", name):
        return [f"{match[1]}.{part}_proj.{match[2]}" for part in "qkv"]
    if match := re.fullmatch(r"(.+_attn)\.([qkv])_proj_weight", name):
        return [f"{match[1]}.{match[2]}_proj.weight"]
    if match := re.fullmatch(r"((\w+)\.layers\.\d+)\.layer_norms\.(\d)\.(\w+)", name):
        return [f"{match[1]}.{_NORMS_IN_ORDER[match[2]][int(match[3])]}.{match[4]}"]
    return [OUTPUT_TABLE if name == "decoder.embed_out" else name]


def renamed(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """A stored tensor in fp32 under today's names, cut by rows where it has several."""
    names = current_names(name)
    if len(names) <= 1:
        return {new: tensor.detach().float() for new in names}
    parts = tensor.detach().float().chunk(len(names))
    return {new: part.clone() for new, part in zip(names, parts, strict=True)}
