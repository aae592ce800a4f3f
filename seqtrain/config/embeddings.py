"""Embeddings beyond a plain table."""

from dataclasses import dataclass
from typing import Literal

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
class EmbeddingOptions(Options):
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
