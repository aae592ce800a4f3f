"""The reference texts that validation and `generate` score translations against."""

from seqtrain.data.dataset import Dataset
from seqtrain.decode.text import Detokenizer
from seqtrain.text.tokenizer import Tokenizer

# This stands for <unk> in a reference that is rebuilt from ids. Every tokenizer that splits at
# spaces keeps it as one word, and no translation contains it.
_UNKNOWN = "UNKNOWNTOKENINREF"


class ReferenceTexts:
    """A dataset's references, detokenized as far as its translations are.

    They are the original text if that was stored, and are otherwise rebuilt from the token ids.
    """

    def __init__(self, dataset: Dataset, target: Detokenizer) -> None:
        assert dataset.target is not None
        self._ids, self._target = dataset.target, target
        self._lines: list[str] | None = None
        given = dataset.references()
        words, subwords = target.tokenizer.words, target.tokenizer.subwords
        if given is None:
            return
        if (given.words_were_split and not words) or (given.subwords_were_split and not subwords):
            return  # The translations stay tokenized, so the references must too.
        self._lines = given.lines
        # Text that was split before `preprocess` saw it is joined, as the translations are.
        earlier = Tokenizer(
            None if given.words_were_split else words,
            None if given.subwords_were_split else subwords,
        )
        remove_bpe = None if given.subwords_were_split else target.remove_bpe
        self._earlier_stages = Detokenizer(target.dictionary, earlier, remove_bpe)

    def __getitem__(self, number: int) -> str:
        if self._lines is None:
            return self.from_ids(number)
        return self._earlier_stages.join(self._lines[number].split())

    def from_ids(self, number: int) -> str:
        return self._target.text(self._ids[number], _UNKNOWN)

    @property
    def are_as_given(self) -> bool:
        return self._lines is not None

    def describe(self) -> str:
        origin = "as given" if self.are_as_given else "rebuilt from their ids"
        return f"{self._target.describe()}, references {origin}"
