"""The shape of the model, and which of its parameters are trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from seqtrain.config.options import Options, flag_of, option
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class NgramOptions(Options):
    """Character n-gram source embeddings."""

    encoder_char_ngrams: list[int] | None = option(
        None,
        "add to each source token a weighted bag of its character n-grams of these lengths",
        nargs=2,
        metavar=("MIN", "MAX"),
        at_least=1,
    )
    char_ngram_buckets: int = option(50_000, "rows that n-grams are hashed into", at_least=1)
    char_ngram_max_per_token: int = option(
        32, "n-grams kept of a token, shortest first", at_least=1
    )
    char_ngram_dtype: Literal["fp16", "bf16", "fp32"] = option("fp16", "format of their table")

    def check(self) -> None:
        if self.encoder_char_ngrams is None:
            for name in sorted(name for name in self.given if name.startswith("char_ngram_")):
                raise InputError(f"{flag_of(name)} needs --encoder-char-ngrams MIN MAX.")
        elif self.encoder_char_ngrams[0] > self.encoder_char_ngrams[1]:
            raise InputError("--encoder-char-ngrams takes the shorter length first.")


@dataclass(kw_only=True)
class ParameterOptions(Options):
    """Pretrained, frozen and sparse parameters."""

    encoder_embed_path: str | None = option(
        None, "word2vec, GloVe or fastText text file that starts the source table", metavar="FILE"
    )
    decoder_embed_path: str | None = option(None, "the same for the target table", metavar="FILE")
    encoder_freeze_embed: bool = option(False, "do not train the source table")
    decoder_freeze_embed: bool = option(False, "do not train the target table")
    freeze: list[str] = option(
        [], "do not train the parameters that match, such as 'encoder.layers.*'", metavar="GLOB"
    )
    sparse_embed_grad: bool = option(False, "update only the rows that the batches looked up")
    sparse_embed_side: Literal["both", "encoder", "decoder"] = option(
        "both", "whose tables --sparse-embed-grad applies to"
    )

    @property
    def sparse_sides(self) -> tuple[str, ...]:
        if not self.sparse_embed_grad:
            return ()
        side = self.sparse_embed_side
        return ("encoder", "decoder") if side == "both" else (side,)

    def check(self) -> None:
        if "sparse_embed_side" in self.given and not self.sparse_embed_grad:
            raise InputError("--sparse-embed-side needs --sparse-embed-grad.")


Activation = Literal[
    "relu", "relu_squared", "gelu", "gelu_fast", "gelu_accurate", "tanh", "linear", "swish"
]


def _sizes(width: int, ffn: int, heads: int, layers: int) -> dict[str, Any]:
    sizes = {"embed_dim": width, "ffn_embed_dim": ffn, "attention_heads": heads, "layers": layers}
    return {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}


_PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}
_BIG = {**_sizes(1024, 4096, 16, 6), "dropout": 0.3}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "transformer": {},
    "transformer_wmt_en_de": {},
    "transformer_tiny": _sizes(64, 64, 2, 2),
    "transformer_small": {**_sizes(128, 256, 4, 4), **_PRE_NORM},
    "transformer_iwslt_de_en": _sizes(512, 1024, 4, 6),
    "transformer_vaswani_wmt_en_de_big": _BIG,
    "transformer_vaswani_wmt_en_fr_big": {**_BIG, "dropout": 0.1},
    "transformer_wmt_en_de_big": {**_BIG, "attention_dropout": 0.1},
    "transformer_wmt_en_de_big_t2t": {
        **_BIG,
        **_PRE_NORM,
        "attention_dropout": 0.1,
        "activation_dropout": 0.1,
    },
}
_DECODER_FOLLOWS_ENCODER = ("transformer", "transformer_wmt_en_de", "transformer_tiny")


def architecture_defaults(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What --arch implies for the model options, given those that are already chosen."""
    arch = chosen.get("arch", "transformer")
    if arch not in ARCHITECTURES:
        raise InputError(
            f"there is no architecture {arch!r}.", f"Choose among {', '.join(ARCHITECTURES)}."
        )
    defaults = dict(ARCHITECTURES[arch])
    for size in ("embed_dim", "ffn_embed_dim"):
        if arch in _DECODER_FOLLOWS_ENCODER and f"encoder_{size}" in chosen:
            defaults[f"decoder_{size}"] = chosen[f"encoder_{size}"]
    return defaults


@dataclass(kw_only=True)
class PositionLimits(Options):
    """Length limits."""

    max_source_positions: int = option(1024, "longest source, end marker included", at_least=1)
    max_target_positions: int = option(1024, "longest target, end marker included", at_least=1)


@dataclass(kw_only=True)
class ModelOptions(PositionLimits, NgramOptions):
    """Model.

    The defaults are those of `--arch transformer`.
    """

    arch: str = option(
        "transformer",
        "named defaults for the flags below: " + ", ".join(ARCHITECTURES),
        aliases=["-a"],
        metavar="NAME",
    )
    encoder_embed_dim: int = option(512, "encoder width", at_least=1)
    encoder_ffn_embed_dim: int = option(2048, "encoder feed-forward width", at_least=1)
    encoder_layers: int = option(6, "encoder layers", at_least=0)
    encoder_attention_heads: int = option(8, "encoder attention heads", at_least=1)
    encoder_normalize_before: bool = option(False, "pre-norm in the encoder")
    encoder_learned_pos: bool = option(False, "learned source positions in place of sinusoids")
    decoder_embed_dim: int = option(512, "decoder width", at_least=1)
    decoder_ffn_embed_dim: int = option(2048, "decoder feed-forward width", at_least=1)
    decoder_layers: int = option(6, "decoder layers", at_least=1)
    decoder_attention_heads: int = option(8, "decoder attention heads", at_least=1)
    decoder_normalize_before: bool = option(False, "pre-norm in the decoder")
    decoder_learned_pos: bool = option(False, "learned target positions in place of sinusoids")
    activation_fn: Activation = option("relu", "feed-forward activation")
    dropout: float = option(0.1, "dropout on embeddings and sublayers", at_least=0, below=1)
    attention_dropout: float = option(0.0, "dropout on attention weights", at_least=0, below=1)
    activation_dropout: float = option(
        0.0, "dropout after the activation", aliases=["--relu-dropout"], at_least=0, below=1
    )
    share_decoder_input_output_embed: bool = option(
        False, "tie the output projection to the target embeddings"
    )
    share_all_embeddings: bool = option(
        False, "one table for source, target and output; needs a joined dictionary"
    )
    layernorm_embedding: bool = option(False, "normalise the embeddings")
    no_scale_embedding: bool = option(False, "do not multiply embeddings by the root of the width")
    no_token_positional_embeddings: bool = option(False, "add no position embeddings")
    checkpoint_activations: bool = option(
        False, "recompute each layer in the backward pass, to save memory"
    )

    def check(self) -> None:
        for side, width, heads in (
            ("encoder", self.encoder_embed_dim, self.encoder_attention_heads),
            ("decoder", self.decoder_embed_dim, self.decoder_attention_heads),
        ):
            if width % heads:
                raise InputError(
                    f"--{side}-embed-dim {width} cannot be split among {heads} heads.",
                    f"Make it a multiple of --{side}-attention-heads.",
                )
        if self.share_all_embeddings and self.encoder_embed_dim != self.decoder_embed_dim:
            raise InputError(
                "--share-all-embeddings needs one width, but the encoder has "
                f"{self.encoder_embed_dim} and the decoder {self.decoder_embed_dim}.",
                "Set --encoder-embed-dim and --decoder-embed-dim alike.",
            )
        if self.share_all_embeddings and self.encoder_char_ngrams:
            raise InputError(
                "--encoder-char-ngrams cannot work with --share-all-embeddings: the decoder would "
                "get source rows without their n-grams.",
                "Use --share-decoder-input-output-embed.",
            )
