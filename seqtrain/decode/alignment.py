"""Alignments from the decoder's attention, and the replacement of <unk> by the aligned word.

They take one more pass over the finished translations, so the search keeps no attention.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.batch import Side
from seqtrain.decode.search import Hypothesis
from seqtrain.decode.text import Source
from seqtrain.errors import InputError
from seqtrain.io.text import name_of, read_lines
from seqtrain.model.transformer import Transformer
from seqtrain.ops.dropout import scramble


class EncoderInput(NamedTuple):
    side: Side
    spelled: list[Tensor | None]
    """For each model, [B, S, n-grams]: the buckets of the words as they were written."""
    key: Tensor | None = None
    """What dropout draws from, under --retain-dropout."""

    def key_of(self, model: int) -> Tensor | None:
        return None if self.key is None else scramble(self.key + model)

    def encoded_by(self, models: Sequence[Transformer]) -> list[Tensor]:
        """For each model, [B, S, D]."""
        return [
            model.encoder(self.side, self.key_of(index), self.spelled[index])
            for index, model in enumerate(models)
        ]


def mean_attention(
    models: Sequence[Transformer], source: EncoderInput, memories: Sequence[Tensor], target: Side
) -> Tensor:
    """[B, T, S]: that of the last decoder layer, averaged over its heads and over the models."""
    each = [
        model.decoder.attention(target, memories[index], source.side, source.key_of(index))
        for index, model in enumerate(models)
    ]
    return torch.stack(each).mean(0)


def alignment_text(hypothesis: Hypothesis, kind: str) -> str:
    """As in fairseq's A lines. End markers take no part in a hard alignment."""
    assert hypothesis.attention is not None
    if kind == "soft":
        return " ".join(",".join(f"{weight:.6f}" for weight in row) for row in hypothesis.attention)
    weights = hypothesis.attention[:-1, :-1]
    sources = weights.argmax(1) if weights.size else ()
    return " ".join(f"{source}-{target}" for target, source in enumerate(sources))


@dataclass(frozen=True)
class UnkReplacer:
    replacements: Mapping[str, str]
    """A source word that has none is copied."""
    unk: int
    before: int
    after: int
    """How many ids of a source stand before and after its words: tags, and the end marker."""

    def apply(self, source: Source, hypothesis: Hypothesis) -> Hypothesis:
        assert hypothesis.attention is not None and source.words is not None
        span = slice(self.before, len(source.ids) - self.after)
        if not (words := source.words[span]):
            return hypothesis
        rows = hypothesis.attention[np.equal(hypothesis.tokens, self.unk), span]
        aligned = (words[position] for position in rows.argmax(1))
        return replace(hypothesis, unk=[self.replacements.get(word, word) for word in aligned])


def read_replacements(path: str) -> dict[str, str]:
    """The file of --replace-unk. Without one, words are copied."""
    replacements = {}
    for number, line in enumerate(read_lines(path) if path else (), 1):
        if len(words := line.split()) == 1:
            problem = f"expected a source word and its translation, found {line[:80]!r}."
            raise InputError(problem, "Write one pair a line.", name_of(path), number)
        if words:
            replacements[words[0]] = words[1]
    return replacements
