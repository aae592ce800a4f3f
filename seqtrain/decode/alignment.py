"""Alignments from the decoder's attention, and the replacement of <unk> by the aligned word.

Alignments take one more pass over the finished translations, so the search stores no attention.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from seqtrain.data.batch import Side
from seqtrain.decode.search import Hypothesis
from seqtrain.decode.text import Source
from seqtrain.errors import InputError
from seqtrain.io.text import name_of, read_lines
from seqtrain.model.layers import Attention
from seqtrain.model.transformer import Decoder
from seqtrain.ops.reference import split_heads


def source_attention(
    decoder: Decoder, target: Side, memory: Tensor, source: Side, key: Tensor | None
) -> Tensor:
    """Return how the last decoder layer attends to the source, averaged over its heads: [B, T, S].

    Fused attention never stores its weights. So a hook captures that attention's input during an
    ordinary forward pass, and the weights are computed from it.
    """
    attention, captured = decoder.layers[-1].encoder_attn, []
    assert isinstance(attention, Attention)

    def capture(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        x, mask, attended, *_rest = arguments
        if attended is memory:  # Another thread may be searching with the same model.
            captured.append((x, mask))

    with attention.register_forward_pre_hook(capture):
        decoder(target, memory, source, key)
    ((x, mask),) = captured
    queries, keys, _ = split_heads(attention.project(x, memory), attention.heads)
    scores = ((queries * queries.shape[-1] ** -0.5) @ keys.transpose(2, 3)).float()
    weights: Tensor = (scores + mask.bias(scores.dtype)).softmax(-1)
    return weights.mean(1)


def alignment_text(hypothesis: Hypothesis, kind: str) -> str:
    """Format an alignment as in fairseq's A lines. A hard alignment leaves out the end markers."""
    assert hypothesis.attention is not None
    if kind == "soft":
        return " ".join(",".join(f"{weight:.6f}" for weight in row) for row in hypothesis.attention)
    weights = hypothesis.attention[:-1, :-1]
    sources = weights.argmax(1) if weights.size else ()
    return " ".join(f"{source}-{target}" for target, source in enumerate(sources))


@dataclass(frozen=True)
class UnkReplacer:
    replacements: Mapping[str, str]
    """Translations of source words. A word that is not listed is copied."""
    unk: int
    before: int
    after: int
    """The numbers of ids (tags and the end marker) before and after the words of a source."""

    def apply(self, source: Source, hypothesis: Hypothesis) -> Hypothesis:
        assert hypothesis.attention is not None and source.words is not None
        span = slice(self.before, len(source.ids) - self.after)
        if not (words := source.words[span]):
            return hypothesis
        rows = hypothesis.attention[np.equal(hypothesis.tokens, self.unk), span]
        aligned = (words[position] for position in rows.argmax(1))
        return replace(hypothesis, unk=[self.replacements.get(word, word) for word in aligned])


def read_replacements(path: str) -> dict[str, str]:
    """Read the dictionary file of --replace-unk. An empty path gives no replacements."""
    replacements = {}
    for number, line in enumerate(read_lines(path) if path else (), 1):
        if len(words := line.split()) == 1:
            problem = f"expected a source word and its translation, found {line[:80]!r}."
            raise InputError(problem, "Write one pair a line.", name_of(path), number)
        if words:
            replacements[words[0]] = words[1]
    return replacements
