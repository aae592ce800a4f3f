"""A folder for transformers: the stock class that computes what our model does, and a tokenizer.

Those classes have one vocabulary. Two dictionaries become their union: a source token that only the
target knows gets the row of <unk>, and a bias keeps tokens of the source alone out of the output.
"""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.config.model import ModelOptions
from seqtrain.config.search import SearchOptions
from seqtrain.convert.common import (
    NEVER,
    distinct_symbols,
    inexpressible,
    position_table,
)
from seqtrain.convert.languages import write_languages
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.languages import MARIAN_SPELLING, TokenPlacement
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import import_extra
from seqtrain.model.transformer import Transformer

logger = logging.getLogger(__name__)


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
    _write_json(
        folder / "config.json", _config(options, family, len(symbols)) | _special_ids(vocabulary)
    )
    _write_json(folder / "generation_config.json", _generation_config(options, vocabulary))
    _write_tokenizer(vocabulary, symbols, options.max_source_positions, folder)
    places = vocabulary.placement
    of_target = tuple(slot for slot in places.decoder_start if slot != "eos")
    left = TokenPlacement(places.before_source, (), of_target)
    write_languages(vocabulary, left, MARIAN_SPELLING, folder)


def _family_of(options: ModelOptions, vocabulary: Vocabulary) -> _Family:
    if options.encoder_char_ngrams:
        raise inexpressible("transformers", "--encoder-char-ngrams")
    if len(vocabulary.forced_ids) > 1:
        raise inexpressible("transformers", "several forced tokens", "--format ctranslate2 can.")
    if vocabulary.placement.after_source != ("eos",):
        setting = "language token after the source"
        raise inexpressible("transformers", setting, "--format ctranslate2 can.")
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
    # M2M100 has one dictionary, and derives its positions from the padding id.
    fairseq_ids = vocabulary.follows_fairseq and vocabulary.source == vocabulary.target
    if kind == (True, False) and sinusoids and fairseq_ids:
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
    target = torch.cat([target, target[vocabulary.target.unk].expand(len(symbols) - size, -1)])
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
        "encoder_layers": options.encoder_layers,
        "encoder_attention_heads": options.encoder_attention_heads,
        "encoder_ffn_dim": options.encoder_ffn_embed_dim,
        "encoder_layerdrop": 0.0,
        "decoder_layers": options.decoder_layers,
        "decoder_attention_heads": options.decoder_attention_heads,
        "decoder_ffn_dim": options.decoder_ffn_embed_dim,
        "decoder_layerdrop": 0.0,
    }
    if family.model_type == "marian":
        config["share_encoder_decoder_embeddings"] = options.share_all_embeddings
    if family.model_type == "blenderbot":
        config["encoder_no_repeat_ngram_size"] = 0  # older releases default to a chatbot's 3
    return config


def _special_ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {
        "bos_token_id": vocabulary.target.bos,
        "pad_token_id": vocabulary.target.pad,
        "eos_token_id": vocabulary.target.eos,
        "decoder_start_token_id": vocabulary.start_id,
    }


def _generation_config(options: ModelOptions, vocabulary: Vocabulary) -> dict[str, Any]:
    """Our search's default limits. Its lengths count the start token and the end marker."""
    longest = SearchOptions().longest_translation(0, options.max_target_positions)
    config = {
        **_special_ids(vocabulary),
        "max_length": longest + 2,
        "forced_eos_token_id": vocabulary.target.eos,
        "suppress_tokens": [vocabulary.target.pad],
        "begin_suppress_tokens": [vocabulary.target.eos],
    }
    if vocabulary.forced_ids:
        config["forced_bos_token_id"] = vocabulary.forced_ids[0]
    return config


def _write_tokenizer(vocabulary: Vocabulary, symbols: list[str], limit: int, folder: Path) -> None:
    target, languages = vocabulary.target, vocabulary.languages
    # Marian's class finds a language token in a text only in its own spelling.
    respelled = {}
    if languages is not None:
        respelled = {languages.token(n): MARIAN_SPELLING.format(n) for n in languages.names}
    ids = {respelled.get(symbol, symbol): index for index, symbol in enumerate(symbols)}
    config: dict[str, Any] = {
        "bos_token": target.symbols[target.bos],
        "pad_token": target.symbols[target.pad],
        "eos_token": target.symbols[target.eos],
        "unk_token": target.symbols[target.unk],
        "model_max_length": limit,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": True,  # or it would find a marker inside of a<pad>b
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if respelled:  # so that skip_special_tokens drops them
        config["additional_special_tokens"] = list(respelled.values())
    pieces = vocabulary.source_tokenizer.sentencepiece_model
    if pieces is None:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        _write_whitespace_tokenizer(ids, target, folder / "tokenizer.json")
    else:
        # Marian's class runs the SentencePiece model itself, and then looks pieces up, as we do.
        config["tokenizer_class"] = "MarianTokenizer"
        config |= {"source_lang": vocabulary.source_lang, "target_lang": vocabulary.target_lang}
        _write_json(folder / "vocab.json", ids)
        (folder / "source.spm").write_bytes(pieces)
        target_pieces = vocabulary.target_tokenizer.sentencepiece_model or pieces
        (folder / "target.spm").write_bytes(target_pieces)
        if target_pieces != pieces:
            config["separate_vocabs"] = True  # or it would decode with the source's model
            _write_json(folder / "target_vocab.json", ids)
        logger.warning(
            "transformers' MarianTokenizer differs from seqtrain in two cases: it takes >>xx<< at "
            "the very start of a text for one token, and it writes the character U+2581 as a space"
        )
    _write_json(folder / "tokenizer_config.json", config)


def _write_whitespace_tokenizer(ids: dict[str, int], dictionary: Dictionary, path: Path) -> None:
    """It splits, looks up, and appends the end marker."""
    tokenizers = import_extra("tokenizers", "--format hf")
    eos, unk = dictionary.symbols[dictionary.eos], dictionary.symbols[dictionary.unk]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=unk))
    white_space = tokenizers.Regex(r"[\s\x1c-\x1f]+")  # that of str.split
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(white_space, "removed")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {eos}", pair=f"$A $B {eos}", special_tokens=[(eos, dictionary.eos)]
    )
    path.write_text(tokenizer.to_str(pretty=True), encoding="utf-8")


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
