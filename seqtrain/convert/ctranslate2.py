"""A CTranslate2 model, built through that library's own specification classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqtrain.convert.parts import NEVER, distinct_symbols, inexpressible, position_table
from seqtrain.data.dictionary import EOS, PAD
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import import_extra
from seqtrain.model.layers import Attention
from seqtrain.model.transformer import Stack, Transformer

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
    spec.decoder.projection.bias[PAD] = NEVER
    targets = distinct_symbols(vocabulary.target)
    spec.register_source_vocabulary(distinct_symbols(vocabulary.source))
    spec.register_target_vocabulary(targets)
    spec.config.add_source_eos = True
    spec.config.decoder_start_token = targets[EOS]
    spec.config.layer_norm_epsilon = 1e-5
    spec.validate()
    spec.optimize(quantization=quantization)
    spec.save(str(folder))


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
    for name in ("layernorm_embedding", "layer_norm"):
        if (norm := getattr(stack, name)) is not None:
            _fill_norm(getattr(spec, name), norm)
    layer: Any
    for part, layer in zip(spec.layer, stack.layers, strict=True):
        _fill_attention(part.self_attention, layer.self_attn, ["qkv", ["out"]])
        _fill_norm(part.self_attention.layer_norm, layer.self_attn_layer_norm)
        if hasattr(layer, "encoder_attn"):
            _fill_attention(part.attention, layer.encoder_attn, ["q", "kv", ["out"]])
            _fill_norm(part.attention.layer_norm, layer.encoder_attn_layer_norm)
        _fill_linear(part.ffn.linear_0, [layer.fc1])
        _fill_linear(part.ffn.linear_1, [layer.fc2])
        _fill_norm(part.ffn.layer_norm, layer.final_layer_norm)


def _fill_attention(spec: Any, attention: Attention, groups: Sequence[Sequence[str]]) -> None:
    for linear, group in zip(spec.linear, groups, strict=True):
        _fill_linear(linear, [getattr(attention, f"{name}_proj") for name in group])


def _fill_linear(spec: Any, stacked: Sequence[Any]) -> None:
    spec.weight = _array(torch.cat([linear.weight for linear in stacked]))
    spec.bias = _array(torch.cat([linear.bias for linear in stacked]))


def _fill_norm(spec: Any, norm: nn.LayerNorm) -> None:
    spec.gamma, spec.beta = _array(norm.weight), _array(norm.bias)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().numpy()
