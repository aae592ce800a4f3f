"""The model's parameters under fairseq's checkpoint keys."""

import difflib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from seqtrain.config.model import ModelOptions
from seqtrain.errors import InputError
from seqtrain.model.transformer import Transformer

SOURCE_EMBEDDINGS = "encoder.embed_tokens.weight"
TARGET_EMBEDDINGS = "decoder.embed_tokens.weight"
OUTPUT_PROJECTION = "decoder.output_projection.weight"
ALL_EMBEDDINGS = (SOURCE_EMBEDDINGS, TARGET_EMBEDDINGS, OUTPUT_PROJECTION)
OUTPUT_BIAS = "decoder.output_bias"

# Below version 3, fairseq silently drops the last norm of a pre-norm stack.
_FAIRSEQ_STACK_VERSION = 3.0


def is_marker(key: str) -> bool:
    """Tell whether a key names one of the buffers that fairseq saves, which hold no weights."""
    return key.endswith((".version", "._float_tensor", ".embed_positions.weights"))


def markers(options: ModelOptions) -> dict[str, Tensor]:
    """Return the marker buffers that fairseq expects in a checkpoint of such a model."""
    found = {}
    for side, learned in (
        ("encoder", options.encoder_learned_pos),
        ("decoder", options.decoder_learned_pos),
    ):
        found[f"{side}.version"] = torch.tensor([_FAIRSEQ_STACK_VERSION])
        if not (learned or options.no_token_positional_embeddings):
            found[f"{side}.embed_positions._float_tensor"] = torch.zeros(1)
    return found


def first_names(model: Transformer) -> dict[str, str]:
    """Map each key to its parameter's first name, which differs for tied embedding matrices."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {key: first[p] for key, p in model.named_parameters(remove_duplicate=False)}


def checkpoint_state(
    model: Transformer, values: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Return a state with all of fairseq's keys. `values`, by first name, replace the model's."""
    if values is None:
        values = {name: parameter.detach() for name, parameter in model.named_parameters()}
    state = {key: values[name] for key, name in first_names(model).items()}
    return state | markers(model.options)


@torch.no_grad()
def load_state(model: Transformer, state: Mapping[str, Tensor], origin: str) -> None:
    """Fill the model from a checkpoint's keys, which must match it exactly."""
    remedy = "Use the model flags that the checkpoint was trained with."
    names = first_names(model)
    found = {key for key in state if not is_marker(key)}
    for problem, keys in (("lacks", names.keys() - found), ("also holds", found - names.keys())):
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise InputError(
                f"this checkpoint does not fit the model: it {problem} {min(keys)}{more}.",
                remedy,
                origin,
            )
    for key, name in names.items():
        parameter, stored = model.get_parameter(name), state[key]
        if stored.shape != parameter.shape:
            shapes = f"{list(stored.shape)}, but the model's is {list(parameter.shape)}"
            raise InputError(f"{key} has the shape {shapes}.", remedy, origin)
        if key == name:
            parameter.copy_(stored)
        elif not torch.equal(stored, state[name]):
            raise InputError(
                f"the model ties {key} to {name}, but here they differ.", remedy, origin
            )


def matching_parameters(model: Transformer, patterns: Sequence[str], flag: str) -> set[str]:
    """Return the first names of the parameters that match a pattern under any of their names."""
    names = first_names(model)
    matched = set()
    for pattern in patterns:
        found = {name for key, name in names.items() if fnmatchcase(key, pattern)}
        if not found:
            nearest = difflib.get_close_matches(pattern, names, n=1, cutoff=0)[0]
            raise InputError(
                f"{flag} {pattern!r} matches no parameter.",
                f"Names look like {nearest}; * stands for any run of characters.",
            )
        matched |= found
    return matched
