"""A folder for transformers: the stock class that computes what our model does, and a tokenizer.

Those classes have one vocabulary. Two dictionaries become their union: a source token that only the
target knows gets the row of <unk>, and a bias keeps tokens of the source alone out of the output.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.config.model import ModelOptions
from seqtrain.config.search import search_from_json
from seqtrain.interop.common import (
    NEVER,
    distinct_symbols,
    inexpressible,
    position_table,
    write_json,
)
from seqtrain.interop.read_huggingface import (
    CONFIG,
    GENERATION_CONFIG,
    M2M100,
    MARIAN,
    MODEL_CLASSES,
    SAFETENSORS,
    SEARCH_NAMES,
    SIZE_NAMES,
    ModelClass,
)
from seqtrain.interop.write_huggingface_tokenizers import write_tokenizer
from seqtrain.model.transformer import Transformer
from seqtrain.text.dictionary import FAIRSEQ_IDS
from seqtrain.text.vocabulary import Vocabulary

_ACTIVATION_NAMES = {"relu_squared": "relu2", "gelu_fast": "gelu_new", "gelu_accurate": "gelu_new"}


def write_huggingface(model: Transformer, vocabulary: Vocabulary, folder: Path) -> None:
    options = model.options
    family = _family_of(options, vocabulary)
    symbols = distinct_symbols(vocabulary.target)
    if vocabulary.source != vocabulary.target:
        symbols += dict.fromkeys(s for s in vocabulary.source.symbols if s not in vocabulary.target)
    write_tokenizer(vocabulary, symbols, options.max_source_positions, folder)
    write_json(folder / CONFIG, _config(options, family, len(symbols)) | _special_ids(vocabulary))
    write_json(folder / GENERATION_CONFIG, _generation_config(options, vocabulary))

    weights: dict[str, Tensor] = {
        f"model.{name}": parameter
        for name, parameter in model.named_parameters()
        if ".layers." in name or "norm" in name
    }
    weights |= _token_tables(model, vocabulary, symbols, family) | _position_tables(model, family)
    separate = {name: tensor.detach().float().clone() for name, tensor in weights.items()}
    safetensors.torch.save_file(separate, folder / SAFETENSORS, {"format": "pt"})
    # The library makes it readable by its owner alone.
    (folder / SAFETENSORS).chmod((folder / CONFIG).stat().st_mode)


def _family_of(options: ModelOptions, vocabulary: Vocabulary) -> ModelClass:
    if options.encoder_char_ngrams:
        raise inexpressible("transformers", "--encoder-char-ngrams")
    if len(vocabulary.forced_ids) > 1:
        raise inexpressible("transformers", "several forced tokens", "--format ctranslate2 can.")
    for flag, of_encoder, of_decoder in (
        ("embed-dim", options.encoder_embed_dim, options.decoder_embed_dim),
        ("normalize-before", options.encoder_normalize_before, options.decoder_normalize_before),
    ):
        if of_encoder != of_decoder:
            setting = f"--encoder-{flag}, which differs from its --decoder-{flag}"
            raise inexpressible("transformers", setting, "--format ctranslate2 can.")
    kind = options.decoder_normalize_before, options.layernorm_embedding
    learned = options.encoder_learned_pos or options.decoder_learned_pos
    sinusoids = not (learned or options.no_token_positional_embeddings)
    # M2M100 has one dictionary and no output bias, and derives its positions from the padding id.
    fairseq_ids = (
        vocabulary.source == vocabulary.target and vocabulary.target.special_ids == FAIRSEQ_IDS
    )
    is_plain = sinusoids and options.sinusoid_layout == "fairseq" and not options.output_bias
    if kind == (M2M100.pre_norm, M2M100.embedding_norm) and is_plain and fairseq_ids:
        return M2M100
    return next(each for each in MODEL_CLASSES if (each.pre_norm, each.embedding_norm) == kind)


def _token_tables(
    model: Transformer, vocabulary: Vocabulary, symbols: list[str], family: ModelClass
) -> dict[str, Tensor]:
    size = len(vocabulary.target)
    bias = torch.zeros(1, len(symbols))
    bias[:, size:] = NEVER
    if model.output_bias is not None:
        bias[:, :size] = model.output_bias
    tables = {} if family is M2M100 else {"final_logits_bias": bias}
    source = model.encoder.embed_tokens.weight
    target: Tensor = model.decoder.embed_tokens.weight
    if model.options.share_all_embeddings:
        return {**tables, "model.shared.weight": target}
    target = torch.cat([target, target[vocabulary.target.unk].expand(len(symbols) - size, -1)])
    output = F.pad(model.decoder.output_projection.weight, (0, 0, 0, len(symbols) - size))
    if family is not MARIAN:
        tables["model.shared.weight"] = target  # unused, but it would be reported as missing
    return {
        **tables,
        "model.encoder.embed_tokens.weight": source[vocabulary.source.indices(symbols)],
        "model.decoder.embed_tokens.weight": target,
        "lm_head.weight": output,
    }


def _position_tables(model: Transformer, family: ModelClass) -> dict[str, Tensor]:
    if family.first_position is None:
        return {}
    options, tables = model.options, {}
    for side, stack, limit in (
        ("encoder", model.encoder, options.max_source_positions),
        ("decoder", model.decoder, options.max_target_positions),
    ):
        padding = (0, 0, family.first_position, _positions(options) - limit)
        tables[f"model.{side}.embed_positions.weight"] = F.pad(
            position_table(stack, limit), padding
        )
    return tables


def _positions(options: ModelOptions) -> int:
    return max(options.max_source_positions, options.max_target_positions)


def _config(options: ModelOptions, family: ModelClass, vocabulary_size: int) -> dict[str, Any]:
    config = {
        "model_type": family.model_type,
        "architectures": [family.name],
        "is_encoder_decoder": True,
        "vocab_size": vocabulary_size,
        **{theirs: getattr(options, ours) for ours, theirs in SIZE_NAMES.items()},
        "max_position_embeddings": _positions(options),
        "activation_function": _ACTIVATION_NAMES.get(options.activation_fn, options.activation_fn),
        "scale_embedding": not options.no_scale_embedding,
        "tie_word_embeddings": options.share_all_embeddings,
        "dropout": float(options.dropout),
        "attention_dropout": float(options.attention_dropout),
        "activation_dropout": float(options.activation_dropout),
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
    }
    if family is MARIAN:
        config["share_encoder_decoder_embeddings"] = options.share_all_embeddings
    if family.model_type == "blenderbot":
        config["encoder_no_repeat_ngram_size"] = 0  # older releases default to a chatbot's 3
    return config


def _has_no_direction(vocabulary: Vocabulary) -> bool:
    """As a published model of many languages, which has not been fine-tuned."""
    return vocabulary.languages is not None and vocabulary.source_lang == vocabulary.target_lang


def _special_ids(vocabulary: Vocabulary) -> dict[str, int]:
    ids = {
        "bos_token_id": vocabulary.target.bos,
        "pad_token_id": vocabulary.target.pad,
        "eos_token_id": vocabulary.target.eos,
    }
    if not (_has_no_direction(vocabulary) and vocabulary.placement.decoder_start == ("tgt",)):
        ids["decoder_start_token_id"] = vocabulary.start_id
    return ids


def _generation_config(options: ModelOptions, vocabulary: Vocabulary) -> dict[str, Any]:
    """The model's search defaults, and our limits. Its lengths count the start and the end too."""
    search = search_from_json(options.search_defaults, "--search-defaults")
    longest = search.longest_translation(options.max_source_positions, options.max_target_positions)
    config = {
        **_special_ids(vocabulary),
        **{SEARCH_NAMES[n]: getattr(search, n) for n in sorted(search.given & SEARCH_NAMES.keys())},
        "max_length": longest + 2,
        "forced_eos_token_id": vocabulary.target.eos,
        "suppress_tokens": [vocabulary.target.pad, *vocabulary.source_markers],
        "begin_suppress_tokens": [vocabulary.target.eos],
    }
    if search.min_len > 1:
        config["min_length"] = 1 + len(vocabulary.forced_ids) + search.min_len
    if vocabulary.forced_ids and not (
        _has_no_direction(vocabulary) and vocabulary.placement.decoder_start
    ):
        config["forced_bos_token_id"] = vocabulary.forced_ids[0]
    return config
