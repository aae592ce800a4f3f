"""Character n-gram embeddings: a word is also a weighted bag of its hashed n-grams."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqtrain.config.model import NgramOptions
from seqtrain.data.dictionary import SPECIAL_SYMBOLS
from seqtrain.model.embeddings import Embedding
from seqtrain.ops.reference import Ops

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
NO_NGRAM = -1


def character_ngrams(word: str, shortest: int, longest: int) -> list[str]:
    """The n-grams of `<word>`, shortest first, so that a cut keeps those most widely shared."""
    marked = f"<{word}>"
    return [
        marked[start : start + length]
        for length in range(shortest, longest + 1)
        for start in range(len(marked) - length + 1)
    ]


def fnv1a(text: str) -> int:
    """32-bit FNV-1a with sign-extended bytes, as fastText hashes."""
    value = 2166136261
    for byte in text.encode():
        value = ((value ^ (byte | 0xFFFFFF00 if byte > 127 else byte)) * 16777619) & 0xFFFFFFFF
    return value


def weighted_bag(rows: Tensor, weights: Tensor) -> Tensor:
    """rows [..., K, D], weights [..., K] -> [..., D]. No matmul, which autocast would round."""
    return (rows * weights[..., None]).sum(-2)


class NgramBags(nn.Module):
    buckets_of: Tensor

    def __init__(self, options: NgramOptions, words: Sequence[str], width: int) -> None:
        super().__init__()
        self.options = options
        self.table = Embedding(options.char_ngram_buckets, width, DTYPES[options.char_ngram_dtype])
        self.importance = Embedding(options.char_ngram_buckets, 1, torch.float32)
        self.register_buffer("buckets_of", self.spell(words), persistent=False)

    def spell(self, words: Sequence[str]) -> Tensor:
        """[words, K] int32: each word's buckets, then NO_NGRAM."""
        options = self.options
        assert options.encoder_char_ngrams is not None
        shortest, longest = options.encoder_char_ngrams
        limit = options.char_ngram_max_per_token
        buckets = np.full((len(words), limit), NO_NGRAM, dtype=np.int32)
        known: dict[str, int] = {}
        for row, word in zip(buckets, words, strict=True):
            if word in SPECIAL_SYMBOLS:
                continue
            ngrams = character_ngrams(word, shortest, longest)[:limit]
            for ngram in ngrams:
                if ngram not in known:
                    known[ngram] = fnv1a(ngram) % options.char_ngram_buckets
            row[: len(ngrams)] = [known[ngram] for ngram in ngrams]
        return torch.from_numpy(buckets)

    def forward(self, tokens: Tensor, ops: Ops, spelled: Tensor | None = None) -> Tensor:
        """tokens [B, S] -> [B, S, D] fp32. `spelled` [B, S, K] stands in for their buckets."""
        if spelled is not None:
            return self._bags(spelled)
        words, way_back = ops.distinct(tokens.long())
        bags = self._bags(F.embedding(words, self.buckets_of))
        return bags if way_back is None else F.embedding(way_back, bags)

    def _bags(self, buckets: Tensor) -> Tensor:
        real = buckets != NO_NGRAM
        buckets = buckets.clamp(min=0)
        share = real.float() / real.float().sum(-1, keepdim=True).clamp(min=1)
        weights = self.importance.forward(buckets, real, upcast=True)[..., 0] * share
        return weighted_bag(self.table.forward(buckets, real, upcast=True), weights)
