"""From ids back to text."""

from collections.abc import Iterable
from dataclasses import dataclass

from seqtrain.data.codec import Codec, post_process
from seqtrain.data.dictionary import Dictionary

# Binarised references have lost their unknown words. What stands for them is one word under every
# tokeniser that splits at spaces, and no translation holds it.
UNKNOWN_IN_REFERENCE = "UNKNOWNTOKENINREF"


@dataclass(frozen=True)
class Renderer:
    """One language's ids as text."""

    dictionary: Dictionary
    codec: Codec
    remove_bpe: str | None = None

    def tokens(self, ids: Iterable[int], unk: str = "<unk>") -> str:
        """What the model wrote, after --remove-bpe."""
        return post_process(" ".join(self.dictionary.decode(ids, unk)), self.remove_bpe)

    def text(self, ids: Iterable[int], unk: str = "<unk>") -> str:
        """What a reader wants. Subwords are joined once, by the codec if that knows them."""
        if self.codec.joins_subwords:
            return self.codec.decode(self.dictionary.decode(ids, unk))
        return self.codec.decode(self.tokens(ids, unk).split())

    def reference(self, ids: Iterable[int]) -> str:
        return self.text(ids, UNKNOWN_IN_REFERENCE)

    def describe(self) -> str:
        joined = self.codec.joins_subwords or self.remove_bpe not in (None, "none")
        subwords = "subwords joined" if joined else "subwords not joined"
        if self.codec.detokenizes:
            return f"{subwords}, text detokenized"
        if self.codec.sentencepiece_model is not None or self.remove_bpe == "sentencepiece":
            return f"{subwords}, text detokenized to the form that SentencePiece was given"
        return f"{subwords}, text not detokenized"
