"""A CTranslate2 model, built through that library's own specification classes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqtrain.errors import import_extra
from seqtrain.interop.common import NEVER, distinct_symbols, inexpressible, position_table
from seqtrain.interop.languages import write_languages
from seqtrain.interop.write_huggingface_tokenizers import byte_bpe_tokenizer
from seqtrain.model.layers import Attention
from seqtrain.model.transformer import Stack, Transformer
from seqtrain.text.byte_bpe import ByteBpe
from seqtrain.text.languages import TokenPlacement
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_fast": "GELUTanh",
    "gelu_accurate": "GELUTanh",
    "tanh": "Tanh",
    "swish": "SWISH",
}


def write_ctranslate2(
    model: Transformer, vocabulary: Vocabulary, folder: Path, quantization: str
) -> None:
    options = model.options
    if options.encoder_char_ngrams:
        raise inexpressible("CTranslate2", "--encoder-char-ngrams")
    if options.activation_fn not in _ACTIVATIONS:
        raise inexpressible("CTranslate2", f"--activation-fn {options.activation_fn}")
    if options.encoder_layers == 0:
        raise inexpressible("CTranslate2", "--encoder-layers 0")

    spec = _empty_spec(model)
    _fill_stack(spec.encoder, model.encoder, options.max_source_positions)
    _fill_stack(spec.decoder, model.decoder, options.max_target_positions)
    spec.encoder.embeddings[0].weight = _array(model.encoder.embed_tokens.weight)
    spec.decoder.embeddings.weight = _array(model.decoder.embed_tokens.weight)
    spec.decoder.projection.weight = _array(model.decoder.output_projection.weight)
    spec.decoder.projection.bias = np.zeros(len(vocabulary.target), np.float32)
    if model.output_bias is not None:
        spec.decoder.projection.bias += _array(model.output_bias)
    spec.decoder.projection.bias[vocabulary.target.pad] = NEVER
    sources, targets = distinct_symbols(vocabulary.source), distinct_symbols(vocabulary.target)
    if isinstance(stage := vocabulary.source_tokenizer.subwords, ByteBpe):
        byte_bpe_tokenizer(stage, list(dict.fromkeys(targets + sources))).save(
            str(folder / "tokenizer.json")
        )
        sources, targets = list(map(stage.piece, sources)), list(map(stage.piece, targets))
    spec.register_source_vocabulary(sources)
    spec.register_target_vocabulary(targets)
    # It adds an end marker and a first input only where they are the same for all directions.
    places = vocabulary.placement
    adds_eos, adds_start = places.after_source == ("eos",), places.decoder_start[:1] != ("tgt",)
    spec.config.add_source_eos = adds_eos
    spec.config.add_source_bos = vocabulary.source_bos and "bos" not in places
    spec.config.decoder_start_token = targets[vocabulary.start_id] if adds_start else None
    spec.config.layer_norm_epsilon = 1e-5
    spec.validate()
    spec.optimize(quantization=quantization)
    spec.save(str(folder))
    left = TokenPlacement(
        places.before_source, places.after_source[adds_eos:], places.decoder_start[adds_start:]
    )
    languages = vocabulary.languages
    write_languages(vocabulary, left, languages.spelling if languages else "", folder)
    if not places.decoder_start and (forced := [targets[i] for i in vocabulary.forced_ids]):
        logger.warning("CTranslate2 needs %s as the target_prefix of each sentence", forced)


def _empty_spec(model: Transformer) -> Any:
    specs, options = import_extra("ctranslate2.specs", "--format ctranslate2"), model.options
    common = {
        "activation": specs.Activation[_ACTIVATIONS[options.activation_fn]],
        "layernorm_embedding": options.layernorm_embedding,
    }
    return specs.TransformerSpec(
        specs.TransformerEncoderSpec(
            options.encoder_layers,
            options.encoder_attention_heads,
            pre_norm=options.encoder_normalize_before,
            **common,
        ),
        specs.TransformerDecoderSpec(
            options.decoder_layers,
            options.decoder_attention_heads,
            pre_norm=options.decoder_normalize_before,
            **common,
        ),
    )


def _fill_stack(spec: Any, stack: Stack, positions: int) -> None:
    spec.scale_embeddings = stack.embed_scale != 1
    spec.position_encodings.encodings = _array(position_table(stack, positions))
    if stack.layernorm_embedding is not None:
        _fill_norm(spec.layernorm_embedding, stack.layernorm_embedding)
    if stack.layer_norm is not None:
        _fill_norm(spec.layer_norm, stack.layer_norm)
    layer: Any
    for part, layer in zip(spec.layer, stack.layers, strict=True):
        _fill_self_attention(part.self_attention, layer.self_attn)
        _fill_norm(part.self_attention.layer_norm, layer.self_attn_layer_norm)
        if hasattr(layer, "encoder_attn"):
            _fill_cross_attention(part.attention, layer.encoder_attn)
            _fill_norm(part.attention.layer_norm, layer.encoder_attn_layer_norm)
        _fill_linear(part.ffn.linear_0, [layer.fc1])
        _fill_linear(part.ffn.linear_1, [layer.fc2])
        _fill_norm(part.ffn.layer_norm, layer.final_layer_norm)


def _fill_self_attention(spec: Any, attention: Attention) -> None:
    _fill_linear(spec.linear[0], [attention.q_proj, attention.k_proj, attention.v_proj])
    _fill_linear(spec.linear[1], [attention.out_proj])


def _fill_cross_attention(spec: Any, attention: Attention) -> None:
    _fill_linear(spec.linear[0], [attention.q_proj])
    _fill_linear(spec.linear[1], [attention.k_proj, attention.v_proj])
    _fill_linear(spec.linear[2], [attention.out_proj])


def _fill_linear(spec: Any, stacked: Sequence[Any]) -> None:
    spec.weight = _array(torch.cat([linear.weight for linear in stacked]))
    spec.bias = _array(torch.cat([linear.bias for linear in stacked]))


def _fill_norm(spec: Any, norm: nn.LayerNorm) -> None:
    spec.gamma, spec.beta = _array(norm.weight), _array(norm.bias)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().numpy()
