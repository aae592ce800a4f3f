"""A folder for transformers: the stock class that computes what our model does, and a tokenizer.

Those classes have one vocabulary. Two dictionaries become their union: a source token that only the
target knows gets the row of <unk>, and a bias keeps tokens of the source alone out of the output.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.config.model import ModelOptions
from seqtrain.config.search import SearchOptions
from seqtrain.convert.parts import (
    NEVER,
    distinct_symbols,
    inexpressible,
    position_table,
    write_json,
)
from seqtrain.data.dictionary import BOS, EOS, PAD, SPECIAL_SYMBOLS, UNK
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import import_extra
from seqtrain.model.transformer import Transformer


class _Family(NamedTuple):
    model_type: str
    class_name: str
    first_position: int | None
    """The row of its position table that a sentence starts at; None if it computes sinusoids."""


_M2M100 = _Family("m2m_100", "M2M100ForConditionalGeneration", None)
_BY_PRE_NORM_AND_EMBEDDING_NORM = {
    (True, False): _Family("blenderbot", "BlenderbotForConditionalGeneration", 0),
    (True, True): _Family("mbart", "MBartForConditionalGeneration", 2),
    (False, False): _Family("marian", "MarianMTModel", 0),
    (False, True): _Family("bart", "BartForConditionalGeneration", 2),
}
_ACTIVATION_NAMES = {"relu_squared": "relu2", "gelu_fast": "gelu_new", "gelu_accurate": "gelu_new"}
_SPECIAL_IDS = {
    "bos_token_id": BOS,
    "pad_token_id": PAD,
    "eos_token_id": EOS,
    "decoder_start_token_id": EOS,
}


def write_huggingface(model: Transformer, vocabulary: Vocabulary, folder: Path) -> None:
    options = model.options
    family = _family_of(options, vocabulary)
    safetensors = import_extra("safetensors.torch", "--format hf")
    symbols = distinct_symbols(vocabulary.target)
    if vocabulary.source != vocabulary.target:
        symbols += dict.fromkeys(s for s in vocabulary.source.symbols if s not in vocabulary.target)

    weights: dict[str, Tensor] = {
        f"model.{name}": parameter
        for name, parameter in model.named_parameters()
        if ".layers." in name or "norm" in name
    }
    weights |= _token_tables(model, vocabulary, symbols, family) | _position_tables(model, family)
    separate = {name: tensor.detach().float().clone() for name, tensor in weights.items()}
    (folder / "model.safetensors").write_bytes(safetensors.save(separate, {"format": "pt"}))
    write_json(folder / "config.json", _config(options, family, len(symbols)))
    write_json(folder / "generation_config.json", _generation_config(options))
    write_tokenizer(vocabulary, symbols, options.max_source_positions, folder)


def _family_of(options: ModelOptions, vocabulary: Vocabulary) -> _Family:
    if options.encoder_char_ngrams:
        raise inexpressible("transformers", "--encoder-char-ngrams")
    for name in ("embed_dim", "normalize_before"):
        if getattr(options, f"encoder_{name}") != getattr(options, f"decoder_{name}"):
            flag = name.replace("_", "-")
            setting = f"--encoder-{flag}, which differs from its --decoder-{flag}"
            raise inexpressible("transformers", setting, "--format ctranslate2 can.")
    kind = options.decoder_normalize_before, options.layernorm_embedding
    learned = options.encoder_learned_pos or options.decoder_learned_pos
    sinusoids = not (learned or options.no_token_positional_embeddings)
    if kind == (True, False) and sinusoids and vocabulary.source == vocabulary.target:
        return _M2M100
    return _BY_PRE_NORM_AND_EMBEDDING_NORM[kind]


def _token_tables(
    model: Transformer, vocabulary: Vocabulary, symbols: list[str], family: _Family
) -> dict[str, Tensor]:
    size = len(vocabulary.target)
    bias = torch.zeros(1, len(symbols))
    bias[:, size:] = NEVER
    tables = {} if family is _M2M100 else {"final_logits_bias": bias}
    source = model.encoder.embed_tokens.weight
    target: Tensor = model.decoder.embed_tokens.weight
    if model.options.share_all_embeddings:
        return {**tables, "model.shared.weight": target}
    target = torch.cat([target, target[UNK].expand(len(symbols) - size, -1)])
    output = F.pad(model.decoder.output_projection.weight, (0, 0, 0, len(symbols) - size))
    if family.model_type != "marian":
        tables["model.shared.weight"] = target  # unused, but it would be reported as missing
    return {
        **tables,
        "model.encoder.embed_tokens.weight": source[vocabulary.source.indices(symbols)],
        "model.decoder.embed_tokens.weight": target,
        "lm_head.weight": output,
    }


def _position_tables(model: Transformer, family: _Family) -> dict[str, Tensor]:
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


def _config(options: ModelOptions, family: _Family, vocabulary_size: int) -> dict[str, Any]:
    config = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "is_encoder_decoder": True,
        "vocab_size": vocabulary_size,
        "d_model": options.decoder_embed_dim,
        "max_position_embeddings": _positions(options),
        "activation_function": _ACTIVATION_NAMES.get(options.activation_fn, options.activation_fn),
        "scale_embedding": not options.no_scale_embedding,
        "tie_word_embeddings": options.share_all_embeddings,
        "dropout": float(options.dropout),
        "attention_dropout": float(options.attention_dropout),
        "activation_dropout": float(options.activation_dropout),
        **_SPECIAL_IDS,
    }
    for side in ("encoder", "decoder"):
        config[f"{side}_layers"] = getattr(options, f"{side}_layers")
        config[f"{side}_attention_heads"] = getattr(options, f"{side}_attention_heads")
        config[f"{side}_ffn_dim"] = getattr(options, f"{side}_ffn_embed_dim")
        config[f"{side}_layerdrop"] = 0.0
    if family.model_type == "marian":
        config["share_encoder_decoder_embeddings"] = options.share_all_embeddings
    if family.model_type == "blenderbot":
        config["encoder_no_repeat_ngram_size"] = 0  # older releases default to a chatbot's 3
    return config


def _generation_config(options: ModelOptions) -> dict[str, Any]:
    """Our search's default limits. Its lengths count the start token and the end marker."""
    longest = SearchOptions().longest_translation(0, options.max_target_positions)
    return {
        **_SPECIAL_IDS,
        "max_length": longest + 2,
        "forced_eos_token_id": EOS,
        "suppress_tokens": [PAD],
        "begin_suppress_tokens": [EOS],
    }


_ROLES = {"bos_token": BOS, "pad_token": PAD, "eos_token": EOS, "unk_token": UNK}


def write_tokenizer(vocabulary: Vocabulary, symbols: list[str], limit: int, folder: Path) -> None:
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    config: dict[str, Any] = {role: SPECIAL_SYMBOLS[index] for role, index in _ROLES.items()}
    config |= {
        "model_max_length": limit,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    pieces = vocabulary.source_tokenizer.sentencepiece_model
    if pieces is None:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        write_json(folder / "tokenizer.json", _whitespace_tokenizer(ids))
    else:
        # Marian's class runs the SentencePiece model itself, and then looks pieces up, as we do.
        config["tokenizer_class"] = "MarianTokenizer"
        config |= {"source_lang": vocabulary.source_lang, "target_lang": vocabulary.target_lang}
        write_json(folder / "vocab.json", ids)
        (folder / "source.spm").write_bytes(pieces)
        (folder / "target.spm").write_bytes(
            vocabulary.target_tokenizer.sentencepiece_model or pieces
        )
    write_json(folder / "tokenizer_config.json", config)


def _whitespace_tokenizer(ids: dict[str, int]) -> dict[str, Any]:
    """In the format of the tokenizers library: split, look up, and append the end marker."""
    marker = SPECIAL_SYMBOLS[EOS]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    end = {"SpecialToken": {"id": marker, "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": SPECIAL_SYMBOLS[UNK]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, end],
            "pair": [first, second, end],
            "special_tokens": {marker: {"id": marker, "ids": [EOS], "tokens": [marker]}},
        },
    }
