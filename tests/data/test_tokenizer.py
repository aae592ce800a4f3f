import pickle
from dataclasses import dataclass

import pytest

from seqtrain.config.data import TokenizerOptions
from seqtrain.data.layout import load_tokenizer
from seqtrain.errors import InputError
from seqtrain.text.tokenizer import Moses, SubwordNmt, Tokenizer

CODES = "#version: 0.2\nd o\ndo g</w>\n"
TOKENIZER = Tokenizer(Moses("en", dash_splits=False), SubwordNmt(CODES, "++"))


def test_stages_run_in_order_and_in_reverse():
    tokens = TOKENIZER.encode("dog, doe.")
    assert tokens == ["dog", ",", "do++", "e", "."]
    assert TOKENIZER.decode(tokens) == "dog, doe."


def test_the_stored_state_is_that_of_version_1():
    state = {"tokenizer": "moses", "language": "en", "dash_splits": "no", "escape": "yes"}
    state |= {"bpe": "subword_nmt", "codes": CODES, "separator": "++"}
    assert list(TOKENIZER.to_state().items()) == list(state.items())
    assert Tokenizer.from_state(state) == TOKENIZER


def test_a_used_tokenizer_pickles_and_comes_back_from_its_saved_options(tmp_path):
    TOKENIZER.encode("dog")
    assert pickle.loads(pickle.dumps(TOKENIZER)) == TOKENIZER
    options = TokenizerOptions(**TOKENIZER.save(tmp_path))
    assert Tokenizer.from_options(options, "en", Tokenizer()) == TOKENIZER


def test_another_kind_of_subwords_is_one_more_class():
    @dataclass(frozen=True)
    class Characters:
        name = "characters"

        def encode(self, text):
            return list(text.replace(" ", "|"))

        def decode(self, tokens):
            return "".join(tokens).replace("|", " ")

    tokenizer = Tokenizer(Moses("en"), Characters())
    assert tokenizer.encode("No.") == ["N", "o", "|", "."]
    assert tokenizer.decode(["N", "o", "|", "."]) == "No."
    assert tokenizer.describe() == "moses + characters"


@pytest.mark.parametrize(
    ("state", "message"),
    [('{"bpe": "wordpiece"}', "Upgrade"), ('{"tokenizer": "moses"}', "lacks its 'language'")],
)
def test_a_stored_tokenizer_that_is_unknown_or_incomplete_is_refused(state, message, tmp_path):
    (tmp_path / "codecs.json").write_text(f'{{"version": 1, "languages": {{"en": {state}}}}}')
    with pytest.raises(InputError, match=message):
        load_tokenizer(tmp_path, "en")
