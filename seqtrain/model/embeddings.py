"""Embeddings of tokens, of positions and of character n-grams."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqtrain.config.model import NgramOptions, SinusoidLayout
from seqtrain.model.base import UNSEEDED, Init, Seedable, UsesOps
from seqtrain.text.dictionary import Dictionary

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# In fairseq's position embeddings, row 0 is unused and row 1 is for padding.
FIRST_POSITION = 2
NO_NGRAM = -1

RowSink = Callable[[Tensor, Tensor, Tensor], None]
"""Takes ids [N], the gradients of their rows [N, D], and a mask [N] that is False for padding."""


class OutputLayer(UsesOps):
    """A module whose weight [V, D] turns hidden states into logits. A tied embedding is one too."""

    weight: Tensor

    def logits(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        return self.ops.linear(hidden, self.weight, bias)

    def search_projection(self, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Return `logits` as a function for a search, during which the weights do not change."""
        return self.ops.projection(self.weight, bias)

    def tail_logits(self, hidden: Tensor) -> Tensor | None:
        """Return what a subclass adds to the last n logits, [..., n], for the fused loss."""
        return None


class Embedding(OutputLayer, Seedable, nn.Embedding):
    """An embedding matrix whose gradient is summed in fp32.

    Autograd would sum the gradients of a repeated row in the weight's dtype, and bf16 cannot count
    past 256. So training sets `grad_sink`, which receives them unsummed.
    """

    def __init__(
        self,
        rows: int,
        width: int,
        padding_idx: int | None = None,
        fixed_dtype: torch.dtype | None = None,
    ) -> None:
        """An embedding with a `fixed_dtype` keeps it, whatever the model's dtype is."""
        super().__init__(rows, width, padding_idx)
        self.fixed_dtype = fixed_dtype
        self.grad_sink: RowSink | None = None

    def reset_parameters(self, init: Init = UNSEEDED) -> None:
        init.normal(self.weight, self.embedding_dim**-0.5)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def forward(self, ids: Tensor, real: Tensor | None = None, *, upcast: bool = False) -> Tensor:
        """ids [...] -> [..., D]. `real` is False at padding, or None if there is no padding."""
        weight, sink, ids = self.weight, self.grad_sink, ids.to(self.ops.index_dtype)
        rows = F.embedding(ids, weight.detach()).to(self.fixed_dtype or weight.dtype)
        rows = rows.float() if upcast else rows
        if not (torch.is_grad_enabled() and weight.requires_grad):
            return rows
        if sink is None:
            # This adds zero, but lets the gradient bypass the rounding to the weight's dtype.
            exact = F.embedding(ids, weight.float())
            return rows + (exact - exact.detach()).to(rows.dtype)
        used = torch.ones_like(ids, dtype=torch.bool) if real is None else real
        rows.requires_grad_().register_hook(
            lambda grad: sink(ids.flatten(), grad.flatten(0, -2), used.flatten())
        )
        return rows


class LearnedPositions(Embedding):
    def __init__(self, max_positions: int, width: int) -> None:
        super().__init__(max_positions + FIRST_POSITION, width, padding_idx=FIRST_POSITION - 1)

    def forward(self, ids: Tensor, real: Tensor | None = None, *, upcast: bool = False) -> Tensor:
        return super().forward(ids + FIRST_POSITION, real, upcast=upcast)


class SinusoidalPositions(nn.Module):
    """Fixed position embeddings. A row holds all the sines, and then all the cosines."""

    table: Tensor

    def __init__(self, max_positions: int, width: int, layout: SinusoidLayout = "fairseq") -> None:
        super().__init__()
        half = width // 2
        first, steps = (FIRST_POSITION, half - 1) if layout == "fairseq" else (0, half)
        self.frequencies = 10000.0 ** (-torch.arange(half, dtype=torch.float64) / max(steps, 1))
        angles = (torch.arange(max_positions) + first)[:, None] * self.frequencies
        table = F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 2))
        self.register_buffer("table", table.float(), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions, self.table)


def character_ngrams(word: str, shortest: int, longest: int) -> list[str]:
    """List the n-grams of `<word>`, shortest first, so that truncation keeps the commonest."""
    marked = f"<{word}>"
    return [
        marked[start : start + length]
        for length in range(shortest, longest + 1)
        for start in range(len(marked) - length + 1)
    ]


def fnv1a(text: str) -> int:
    """Compute the 32-bit FNV-1a hash with sign-extended bytes, as fastText does."""
    value = 2166136261
    for byte in text.encode():
        value = ((value ^ (byte | 0xFFFFFF00 if byte > 127 else byte)) * 16777619) & 0xFFFFFFFF
    return value


def weighted_bag(rows: Tensor, weights: Tensor) -> Tensor:
    """rows [..., K, D], weights [..., K] -> [..., D]. Autocast would round a matmul here."""
    return (rows * weights[..., None]).sum(-2)


class NgramEmbedding(UsesOps, Seedable, nn.Module):
    """Embeds a word as a weighted bag of its hashed character n-grams."""

    token_buckets: Tensor

    def __init__(self, options: NgramOptions, dictionary: Dictionary, width: int) -> None:
        super().__init__()
        self.options, self.special_symbols = options, dictionary.special_symbols
        buckets = options.char_ngram_buckets
        self.table = Embedding(buckets, width, fixed_dtype=DTYPES[options.char_ngram_dtype])
        self.importance = Embedding(buckets, 1, fixed_dtype=torch.float32)
        hashed = self.hash_words(dictionary.symbols)
        self.register_buffer("token_buckets", hashed, persistent=False)
        self.reset_parameters()

    def reset_parameters(self, init: Init = UNSEEDED) -> None:
        nn.init.ones_(self.importance.weight)

    def hash_words(self, words: Sequence[str]) -> Tensor:
        """Return each word's n-gram buckets, padded with NO_NGRAM: [words, K] int32."""
        options = self.options
        assert options.encoder_char_ngrams is not None
        shortest, longest = options.encoder_char_ngrams
        limit = options.char_ngram_max_per_token
        buckets = np.full((len(words), limit), NO_NGRAM, dtype=np.int32)
        known: dict[str, int] = {}
        for row, word in zip(buckets, words, strict=True):
            if word in self.special_symbols:
                continue
            ngrams = character_ngrams(word, shortest, longest)[:limit]
            for ngram in ngrams:
                if ngram not in known:
                    known[ngram] = fnv1a(ngram) % options.char_ngram_buckets
            row[: len(ngrams)] = [known[ngram] for ngram in ngrams]
        return torch.from_numpy(buckets)

    def forward(self, tokens: Tensor, buckets: Tensor | None = None) -> Tensor:
        """tokens [B, S] -> [B, S, D] fp32. `buckets` [B, S, K] overrides the tokens' buckets."""
        if buckets is not None:
            return self._bags(buckets)
        words, inverse = self.ops.unique(tokens.to(self.ops.index_dtype))
        bags = self._bags(F.embedding(words, self.token_buckets))
        return bags if inverse is None else F.embedding(inverse, bags)

    def _bags(self, buckets: Tensor) -> Tensor:
        real = buckets != NO_NGRAM
        buckets = buckets.clamp(min=0)
        share = real.float() / real.float().sum(-1, keepdim=True).clamp(min=1)
        weights = self.importance(buckets, real, upcast=True)[..., 0] * share
        return weighted_bag(self.table(buckets, real, upcast=True), weights)
