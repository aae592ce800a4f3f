"""The encoder-decoder Transformer. It does not know how its batches were padded or packed."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from seqtrain.config.model import ModelOptions
from seqtrain.data.batch import Batch, Side
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.model.embeddings import Embedding, LearnedPositions, Sinusoids
from seqtrain.model.initialisation import initialise
from seqtrain.model.layers import (
    SITES_PER_LAYER,
    Attend,
    AttendToSelf,
    AttendToSource,
    Layer,
    Linear,
)
from seqtrain.model.ngrams import NgramBags
from seqtrain.ops.dropout import DropoutMask, scramble, window_offsets
from seqtrain.ops.loss import Losses, smoothed_cross_entropy
from seqtrain.ops.mask import AttentionMask
from seqtrain.ops.reference import Ops

_FIRST_DECODER_SITE = 1 << 12


class Stack(nn.Module):
    """What encoder and decoder have in common: embeddings, layers and a last norm."""

    def __init__(self, options: ModelOptions, side: str, embed_tokens: Embedding) -> None:
        super().__init__()
        width, ffn_width, heads, depth, pre_norm, learned_positions = (
            getattr(options, f"{side}_{name}")
            for name in (
                *("embed_dim", "ffn_embed_dim", "attention_heads"),
                *("layers", "normalize_before", "learned_pos"),
            )
        )
        is_decoder = side == "decoder"
        limit = options.max_target_positions if is_decoder else options.max_source_positions
        source_width = options.encoder_embed_dim if is_decoder else None
        first_site = _FIRST_DECODER_SITE if is_decoder else 0

        self.options = options
        self.sites = range(first_site, first_site + 1 + depth * SITES_PER_LAYER)
        self.embed_scale = 1.0 if options.no_scale_embedding else math.sqrt(width)
        self.embed_tokens = embed_tokens
        self.embed_positions: LearnedPositions | Sinusoids | None = None
        if not options.no_token_positional_embeddings:
            kind = LearnedPositions if learned_positions else Sinusoids
            self.embed_positions = kind(limit, width)
        self.layernorm_embedding = nn.LayerNorm(width) if options.layernorm_embedding else None
        self.layers = nn.ModuleList(
            Layer(options, width, ffn_width, heads, pre_norm, source_width) for _ in range(depth)
        )
        self.layer_norm = nn.LayerNorm(width) if pre_norm else None

    def transform(
        self,
        embedded: Tensor,  # [B, L, D]: rows of `embed_tokens`
        positions: Tensor,  # [B, L], or what broadcasts to it
        ops: Ops,
        attend_to_self: Attend,
        attend_to_source: Attend | None = None,
        offsets: Tensor | None = None,  # [sites, B, L] int32; None turns dropout off
    ) -> Tensor:
        x = embedded * self.embed_scale
        if self.embed_positions is not None:
            x = x + self.embed_positions.at(positions).to(x.dtype)
        if self.layernorm_embedding is not None:
            x = ops.layer_norm(x, self.layernorm_embedding)
        if offsets is not None and self.options.dropout:
            x = ops.dropout(x, DropoutMask(offsets[-1], self.options.dropout))
        recompute = self.options.checkpoint_activations and torch.is_grad_enabled()
        for index, layer in enumerate(self.layers):
            own_sites = slice(index * SITES_PER_LAYER, (index + 1) * SITES_PER_LAYER)
            apply = partial(
                layer,
                ops=ops,
                attend_to_self=attend_to_self,
                attend_to_source=attend_to_source,
                offsets=None if offsets is None else offsets[own_sites],
            )
            x = ops.recompute(apply, x) if recompute else apply(x)
        return x if self.layer_norm is None else ops.layer_norm(x, self.layer_norm)

    def offsets_for(self, side: Side, key: Tensor | None) -> Tensor | None:
        options = self.options
        drops = options.dropout or options.attention_dropout or options.activation_dropout
        return window_offsets(side, key, self.sites) if drops and key is not None else None


class Encoder(Stack):
    def __init__(self, options: ModelOptions, vocabulary: Vocabulary) -> None:
        width = options.encoder_embed_dim
        super().__init__(options, "encoder", Embedding(len(vocabulary.source), width))
        self.embed_ngrams = None
        if options.encoder_char_ngrams:
            self.embed_ngrams = NgramBags(options, vocabulary.source.symbols, width)

    def forward(
        self,
        source: Side,
        ops: Ops,
        key: Tensor | None = None,
        spelled: Tensor | None = None,  # [B, S, K]: n-gram buckets from the text itself
    ) -> Tensor:
        """-> [B, S, D]"""
        embedded = self.embed_tokens(source.tokens, source.segments > 0)
        if self.embed_ngrams is not None:
            bags = self.embed_ngrams(source.tokens, ops, spelled)
            embedded = (embedded + bags).to(embedded.dtype)
        attend = AttendToSelf(AttentionMask.of_sentence(source, source), ops)
        offsets = self.offsets_for(source, key)
        return self.transform(embedded, source.positions, ops, attend, None, offsets)


class Decoder(Stack):
    def __init__(self, options: ModelOptions, size: int, shared: Embedding | None) -> None:
        width = options.decoder_embed_dim
        super().__init__(options, "decoder", Embedding(size, width) if shared is None else shared)
        # Sharing the module, and not just its parameter, keeps the tie when it changes device.
        tied = options.share_all_embeddings or options.share_decoder_input_output_embed
        self.output_projection = self.embed_tokens if tied else Linear(width, size, bias=False)

    def forward(self, batch: Batch, encoded: Tensor, ops: Ops, key: Tensor | None = None) -> Tensor:
        """-> [B, T, D], before the output projection"""
        target = batch.target
        return self.transform(
            self.embed_tokens(target.tokens, target.segments > 0),
            target.positions,
            ops,
            AttendToSelf(AttentionMask.causal(target), ops),
            AttendToSource(encoded, AttentionMask.of_sentence(target, batch.source), ops),
            self.offsets_for(target, key),
        )


class Transformer(nn.Module):
    def __init__(self, options: ModelOptions, vocabulary: Vocabulary, seed: int | None) -> None:
        """Without a seed, the parameters are left for a checkpoint to fill."""
        super().__init__()
        if options.share_all_embeddings and vocabulary.source != vocabulary.target:
            raise InputError(
                "--share-all-embeddings needs one dictionary for both languages, but they differ.",
                "Preprocess with --joined-dictionary, or use --share-decoder-input-output-embed.",
            )
        self.options = options
        self.encoder = Encoder(options, vocabulary)
        shared = self.encoder.embed_tokens if options.share_all_embeddings else None
        self.decoder = Decoder(options, len(vocabulary.target), shared)
        if seed is not None:
            initialise(self, seed)

    def hidden(self, batch: Batch, ops: Ops, key: Tensor | None = None) -> Tensor:
        """The decoder's output [B, T, D]. Dropout draws from `key`, and is off without one."""
        states: Tensor = self.decoder(batch, self.encoder(batch.source, ops, key), ops, key)
        return states

    def forward(
        self,
        batch: Batch,
        ops: Ops,
        smoothing: float = 0.0,
        key: Tensor | None = None,
        scale: Tensor | float = 1.0,
        rdrop_alpha: float = 0.0,
    ) -> Losses:
        hidden = self.hidden(batch, ops, key).flatten(0, 1)
        if rdrop_alpha and key is not None:
            again = self.hidden(batch, ops, scramble(key + 1)).flatten(0, 1)
            hidden = torch.stack([hidden, again])
        return smoothed_cross_entropy(
            hidden,
            self.decoder.output_projection.weight,
            batch.labels.flatten().long(),
            (batch.target.segments > 0).flatten().float(),
            smoothing,
            ops,
            scale,
            rdrop_alpha,
        )
