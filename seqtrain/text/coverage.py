"""How well a dictionary that was made for other text can spell a text."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from seqtrain.text.dictionary import Dictionary
from seqtrain.text.tokenizer import BYTE_OF_PIECE, WORD_START

_EXAMPLES = 8


@dataclass(frozen=True)
class Coverage:
    """It counts characters, since unknown words are usual in a new domain."""

    path: str
    """The text, for messages."""
    unknown: float
    """The share of its characters that no symbol of the dictionary holds."""
    examples: str
    """The most frequent of those."""
    in_bytes: float
    """The share of its tokens that are byte pieces."""

    @classmethod
    def of(cls, path: str, counts: Mapping[str, int], dictionary: Dictionary) -> "Coverage":
        """`counts` are those of the text's tokens."""
        known = set("".join(dictionary.words))
        unknown: Counter[str] = Counter()
        characters = in_bytes = 0
        for token, count in counts.items():
            if token in BYTE_OF_PIECE:
                characters, in_bytes = characters + count, in_bytes + count
                continue
            text = token.removeprefix(WORD_START).removesuffix("@@")
            characters += len(text) * count
            for character in text if token not in dictionary else ():
                if character not in known:
                    unknown[character] += count
        examples = " ".join(repr(c) for c, count in unknown.most_common(_EXAMPLES) if count)
        tokens = sum(counts.values())
        return cls(path, unknown.total() / max(1, characters), examples, in_bytes / max(1, tokens))
