"""What validation and `generate` score a dataset's translations against."""

from seqtrain.data.dataset import Dataset
from seqtrain.decode.text import Detokenizer
from seqtrain.text.tokenizer import Tokenizer

# Ids have lost their unknown words. What stands for them is one word under every tokenizer that
# splits at spaces, and no translation holds it.
_UNKNOWN = "UNKNOWNTOKENINREF"


class ReferenceTexts:
    """The references as they were given, or else from their ids, in the translations' form."""

    def __init__(self, dataset: Dataset, target: Detokenizer) -> None:
        assert dataset.target is not None
        self._ids, self._target = dataset.target, target
        self._lines: list[str] | None = None
        given, words, subwords = (
            dataset.references(),
            target.tokenizer.words,
            target.tokenizer.subwords,
        )
        if given is None:
            return
        if (given.words_were_split and not words) or (given.subwords_were_split and not subwords):
            return  # the translations stay split, and so must the references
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
