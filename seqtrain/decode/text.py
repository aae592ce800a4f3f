"""Converts a line of text to the token ids that are translated, and token ids back to text."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from seqtrain.data.dataset import Dataset
from seqtrain.errors import InputError
from seqtrain.io.text import composed, has_loose_accents
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.tokenizer import Tokenizer, post_process
from seqtrain.text.vocabulary import DirectedVocabulary

logger = logging.getLogger(__name__)

_MOST_BUFFERED_CHARACTERS = 16_000_000


@dataclass(frozen=True)
class Source:
    number: int
    """The sentence's position in the input, counted from 0."""
    ids: Sequence[int]
    """The token ids, including the end marker and any language token or tag."""
    words: Sequence[str] | None = None
    """The original tokens, if the text is available. A blank line has an empty list."""
    prefix: Sequence[int] = ()
    """Target ids that every translation starts with."""
    part: int = 0
    """The sentence's index within its line, if lines are split into sentences."""
    constraints: Sequence[Sequence[int]] = ()
    """Phrases of target ids that every translation must contain."""


def sources_of(dataset: Dataset, indices: np.ndarray, prefix_size: int = 0) -> list[Source]:
    """Return the sources of binarised pairs, with `prefix_size` reference tokens as prefixes."""
    target = dataset.target if prefix_size else None
    return [
        Source(
            number=index,
            ids=dataset.source[index].tolist(),
            prefix=() if target is None else target[index][:prefix_size].tolist(),
        )
        for index in indices.tolist()
    ]


@dataclass(frozen=True)
class SourceReader:
    """Tokenizes and encodes lines of input."""

    vocabulary: DirectedVocabulary
    limit: int
    """The maximum source length, including the end marker."""
    truncate: bool
    skip: bool
    tag: str | None = None

    def read(self, line: str, number: int, input_name: str, part: int = 0) -> Source | None:
        """Encode a line. Return None if it is skipped as too long."""
        if has_loose_accents(line) and self.vocabulary.shared.composes_source:
            line = composed(line)
        dictionary = self.vocabulary.source
        prefix, suffix = self.vocabulary.source_prefix(self.tag), self.vocabulary.source_suffix
        words = self.vocabulary.source_tokenizer.encode(line)
        if len(words) > (room := max(0, self.limit - len(prefix) - len(suffix))):
            problem = (
                f"{len(words) + len(prefix) + len(suffix) - 1} tokens and the end marker are more "
                f"than the limit of {self.limit}"
            )
            if not (self.truncate or self.skip):
                remedy = (
                    "Split the line into sentences, as `translate --split-sentences` does, "
                    "or cut it with --truncate-source."
                )
                raise InputError(f"{problem}.", remedy, input_name, number + 1)
            outcome = f"truncated to {room}" if self.truncate else "not translated"
            logger.warning(f"{input_name}, line {number + 1}: {problem}; {outcome}")
            if not self.truncate:
                return None
            words = words[:room]
        ids = [*prefix, *dictionary.indices(words), *suffix]
        written = words and [*dictionary.decode(prefix), *words, *dictionary.decode(suffix)]
        return Source(number, ids, written, part=part)


def buffers(lines: Iterable[str], size: int) -> Iterator[list[tuple[int, str]]]:
    """Yield `size` numbered lines at a time, or fewer if they are very long. Never read ahead."""
    buffer, characters = [], 0
    for number, line in enumerate(lines):
        buffer.append((number, line))
        characters += len(line)
        if len(buffer) == size or characters > _MOST_BUFFERED_CHARACTERS:
            yield buffer
            buffer, characters = [], 0
    if buffer:
        yield buffer


@dataclass(frozen=True)
class Detokenizer:
    """Converts one language's token ids to text."""

    dictionary: Dictionary
    tokenizer: Tokenizer
    remove_bpe: str | None = None

    def tokens(self, ids: Iterable[int], unk: str | Sequence[str] = "<unk>") -> str:
        """Return the model's tokens after --remove-bpe, without detokenizing them."""
        tokens, subwords = self._symbols(ids, unk), self.tokenizer.subwords
        if self.remove_bpe == "sentencepiece" and subwords and self.tokenizer.covers_all_text:
            return subwords.decode(tokens)  # This also joins the byte pieces.
        return post_process(" ".join(tokens), self.remove_bpe)

    def text(self, ids: Iterable[int], unk: str | Sequence[str] = "<unk>") -> str:
        return self.join(self._symbols(ids, unk))

    def _symbols(self, ids: Iterable[int], unk: str | Sequence[str]) -> list[str]:
        """Look up the ids. `unk` is the text for <unk>, or has a word for each <unk> in turn."""
        if isinstance(unk, str):
            return self.dictionary.decode(ids, unk)
        words = iter(unk)
        return [symbol or next(words) for symbol in self.dictionary.decode(ids, "")]

    def join(self, tokens: Sequence[str]) -> str:
        """Detokenize. The tokenizer joins subwords if it knows them; else --remove-bpe does."""
        if self.tokenizer.subwords:
            return self.tokenizer.decode(tokens)
        return self.tokenizer.decode(post_process(" ".join(tokens), self.remove_bpe).split())

    def describe(self) -> str:
        joined = self.tokenizer.subwords or self.remove_bpe not in (None, "none")
        subwords = "subwords joined" if joined else "subwords not joined"
        if self.tokenizer.words:
            return f"{subwords}, text detokenized"
        if self.tokenizer.sentencepiece_model is not None or self.remove_bpe == "sentencepiece":
            return f"{subwords}, text detokenized to the form that SentencePiece was given"
        return f"{subwords}, text not detokenized"
