"""Reads transformers' Marian, M2M100, NLLB, mBART and BART models, from a folder or from the Hub.

It needs no transformers, and reads only data: JSON, SentencePiece models and tensors.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.config.model import Activation, ModelOptions, SinusoidLayout
from seqtrain.errors import InputError
from seqtrain.interop.read_huggingface_tokenizers import TOKENIZER_FILES, read_json, read_vocabulary
from seqtrain.io import hub
from seqtrain.io.archive import read_archive
from seqtrain.io.cache import local_directory
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.model.embeddings import FIRST_POSITION, SinusoidalPositions
from seqtrain.model.state import OUTPUT_BIAS, OUTPUT_TABLE, SOURCE_TABLE, TABLES, TARGET_TABLE

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SAFETENSORS = "model.safetensors"


class ModelClass(NamedTuple):
    """What one of transformers' classes computes, whatever its configuration says."""

    model_type: str
    name: str
    pre_norm: bool
    embedding_norm: bool
    first_position: int | None
    """The row of its position table that a sentence starts at; None if it has no such table."""


MARIAN = ModelClass("marian", "MarianMTModel", False, False, 0)
M2M100 = ModelClass("m2m_100", "M2M100ForConditionalGeneration", True, False, None)
MODEL_CLASSES = (
    MARIAN,
    ModelClass("bart", "BartForConditionalGeneration", False, True, 2),
    ModelClass("mbart", "MBartForConditionalGeneration", True, True, 2),
    ModelClass("blenderbot", "BlenderbotForConditionalGeneration", True, False, 0),
    M2M100,
)

SIZE_NAMES = {
    f"{side}_{ours}": theirs.format(side)
    for side in ("encoder", "decoder")
    for ours, theirs in (
        ("embed_dim", "d_model"),
        ("layers", "{}_layers"),
        ("attention_heads", "{}_attention_heads"),
        ("ffn_embed_dim", "{}_ffn_dim"),
    )
}
"""transformers' name for each of our options."""
SEARCH_NAMES = {
    "beam": "num_beams",
    "lenpen": "length_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
}

_ACTIVATIONS = {
    **{name: name for name in get_args(Activation)},
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_accurate"),
    "gelu_python": "gelu",
    "relu2": "relu_squared",
    "silu": "swish",
}
_WEIGHTS = (SAFETENSORS, "pytorch_model.bin")
_SHARED_TABLE = "shared.weight"
_POSITION_TABLES = ("encoder.embed_positions.weight", "decoder.embed_positions.weight")
_RENAMED = {"lm_head.weight": OUTPUT_TABLE, "final_logits_bias": OUTPUT_BIAS}
# Old configurations spell these defaults out, so they tell nothing about a model.
_UNSET = {"max_length": 20, "num_beams": 1, "length_penalty": 1.0, "no_repeat_ngram_size": 0}


def from_huggingface(location: str, *, with_weights: bool) -> Checkpoint:
    folder = _download(location) if hub.is_name(location) else local_directory(location)
    config = read_json(folder / CONFIG)
    model_class = _class_of(config, location)
    config["model_type"] = model_class.model_type
    generation = config | read_json(folder / GENERATION_CONFIG, optional=True)
    weights = _read_weights(folder)
    try:
        settings = _settings(config, model_class, location)
        settings |= _take_token_tables(weights, config)
        settings |= _take_position_tables(weights, model_class, settings)
        rows = len(weights[SOURCE_TABLE]), len(weights[TARGET_TABLE])
        vocabulary = read_vocabulary(folder, generation, rows)
        settings["search_defaults"] = _search_defaults(generation, len(vocabulary.forced_ids))
        options = ModelOptions.from_dict(settings)
        options.validate()
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        problem = f"a part of this model is missing or malformed ({error!r})."
        remedy = "Save the model and its tokenizer again, with their save_pretrained."
        raise InputError(problem, remedy, location) from error
    # BART reads whole documents, so `translate` need not warn of several sentences in a line.
    parts = {"data": {"multi_sentence_share": 1.0}} if vocabulary.source_bos else {}
    weights = _in_fp32(weights) if with_weights else {}
    return Checkpoint(weights, options.to_dict(), vocabulary, parts=parts)


def _download(name: str) -> Path:
    """Only a model that can be read, and only one form of its weights."""
    _class_of(read_json(hub.download(name, CONFIG) / CONFIG), name)
    folder = hub.download(name, GENERATION_CONFIG, *TOKENIZER_FILES, "model*.safetensors*")
    return (
        folder if any(folder.glob("*.safetensors")) else hub.download(name, "pytorch_model*.bin*")
    )


def _class_of(config: Mapping[str, Any], location: str) -> ModelClass:
    remedy = "seqtrain reads Marian, M2M100, NLLB, mBART, mBART-50 and BART."
    if config.get("auto_map"):
        raise InputError(
            "this model is defined by its own code, which is never run.", remedy, location
        )
    if MARIAN.name in (config.get("architectures") or ()):
        return MARIAN  # the first OPUS-MT models have the model_type bart
    for model_class in MODEL_CLASSES:
        if model_class.model_type == config.get("model_type"):
            return model_class
    kind = f"the model_type {config['model_type']!r}" if "model_type" in config else "no model_type"
    raise InputError(f"its {CONFIG} has {kind}.", remedy, location)


def _settings(config: Mapping[str, Any], model_class: ModelClass, location: str) -> dict[str, Any]:
    activation = config.get("activation_function", "relu" if model_class is M2M100 else "gelu")
    if activation not in _ACTIVATIONS:
        raise InputError(f"seqtrain lacks this model's activation, {activation}.", path=location)
    positions = int(config.get("max_position_embeddings", 1024))
    # LayerDrop is left out: it serves pre-training, and --encoder-layerdrop brings it back.
    dropouts = ("dropout", "attention_dropout", "activation_dropout")
    return {
        **{ours: int(config[theirs]) for ours, theirs in SIZE_NAMES.items()},
        **{name: float(config[name]) for name in dropouts if name in config},
        "encoder_normalize_before": model_class.pre_norm,
        "decoder_normalize_before": model_class.pre_norm,
        "layernorm_embedding": model_class.embedding_norm,
        "no_scale_embedding": not config.get("scale_embedding", model_class is M2M100),
        "activation_fn": _ACTIVATIONS[activation],
        "max_source_positions": positions,
        "max_target_positions": positions,
    }


def _search_defaults(generation: Mapping[str, Any], forced: int) -> dict[str, Any]:
    """transformers' lengths count the decoder's first input, and its maximum the end marker too."""
    given = {k: v for k, v in generation.items() if v is not None and v != _UNSET.get(k)}
    defaults = {ours: given[theirs] for ours, theirs in SEARCH_NAMES.items() if theirs in given}
    if "max_new_tokens" in given or "max_length" in given:
        most = given.get("max_new_tokens") or given["max_length"] - 1
        defaults |= {"max_len_a": 0.0, "max_len_b": most - 1}
    if (fewest := given.get("min_new_tokens", given.get("min_length", 0) - 1) - forced) > 1:
        defaults["min_len"] = fewest
    return defaults


def _read_weights(folder: Path) -> dict[str, Tensor]:
    """Under our names where they have one, in the format in which they are stored."""
    for name in _WEIGHTS:
        if (folder / name).exists():
            names = {name}
        elif (index := folder / f"{name}.index.json").exists():
            names = {
                Path(str(shard)).name for shard in read_json(index).get("weight_map", {}).values()
            }
        else:
            continue
        return {
            _RENAMED.get(key, key.removeprefix("model.")): tensor
            for shard in sorted(names)
            for key, tensor in _read_tensors(folder / shard).items()
            if not key.startswith("classification_head.")
        }
    problem = f"there are no weights here: neither {' nor '.join(_WEIGHTS)}, whole or in shards."
    raise InputError(problem, "Download or copy all of the model's files.", folder)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    remedy = "Download or copy it again; a clone with git needs `git lfs pull`."
    if not path.is_file():
        raise InputError("this part of the weights is missing.", remedy, path)
    if path.suffix == ".safetensors":
        try:
            with safetensors.safe_open(path, "pt") as file:
                return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise InputError(f"these weights are damaged ({error}).", remedy, path) from error
    tensors = read_archive(str(path))
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise InputError("this file holds something else than weights.", remedy, path)
    return tensors


def _take_token_tables(weights: dict[str, Tensor], config: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the tied tables, of which a file may hold any one. Returns the options they imply."""
    ties = config.get("tie_word_embeddings", True)
    groups = [[_SHARED_TABLE, SOURCE_TABLE, TARGET_TABLE], [OUTPUT_TABLE]]
    if not config.get("share_encoder_decoder_embeddings", True):
        groups = [[SOURCE_TABLE], [TARGET_TABLE], [OUTPUT_TABLE]]
    if ties:
        groups[-2:] = [groups[-2] + groups[-1]]
    for group in groups:
        stored = weights[next((key for key in group if key in weights), group[0])]
        for key in group:
            if key not in weights or torch.equal(weights[key], stored):
                weights[key] = stored
    weights.pop(_SHARED_TABLE, None)
    if (bias := weights.pop(OUTPUT_BIAS, None)) is not None and bias.any():
        weights[OUTPUT_BIAS] = bias.flatten()
    source, target, output = (weights[key] for key in TABLES)
    return {
        "share_all_embeddings": source is target is output,
        "share_decoder_input_output_embed": target is output,
        "output_bias": OUTPUT_BIAS in weights,
    }


def _take_position_tables(
    weights: dict[str, Tensor], model_class: ModelClass, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Keep the tables that are learned, and drop sinusoids. Returns the options they imply."""
    first = model_class.first_position
    if first is None or (model_class is MARIAN and _POSITION_TABLES[0] not in weights):
        return {"sinusoid_layout": "marian" if model_class is MARIAN else "fairseq"}
    stored = [weights.pop(key) for key in _POSITION_TABLES]
    limit, width = settings["max_source_positions"], settings["encoder_embed_dim"]
    for layout in get_args(SinusoidLayout):
        sinusoids = SinusoidalPositions(limit, width, layout).table
        if all(_is_rounded(table[first:], sinusoids) for table in stored):
            return {"sinusoid_layout": layout}
    for key, table in zip(_POSITION_TABLES, stored, strict=True):
        weights[key] = F.pad(table, (0, 0, FIRST_POSITION - first, 0))
    return {"encoder_learned_pos": True, "decoder_learned_pos": True}


def _is_rounded(table: Tensor, exact: Tensor) -> bool:
    tolerance = max(torch.finfo(table.dtype).eps, 1e-5)
    return table.shape == exact.shape and torch.allclose(table.float(), exact, 0, tolerance)


def _in_fp32(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tied table stays one tensor."""
    converted = {tensor: tensor.detach().float() for tensor in set(weights.values())}
    return {key: converted[tensor] for key, tensor in weights.items()}
