"""Byte order marks in a dictionary, where fairseq takes them for part of a token."""

import pytest

from seqtrain.errors import InputError
from seqtrain.text.dictionary import Dictionary


@pytest.mark.parametrize(
    "text",
    [
        "the 2\ncat 1\n\ufeffthe 1\n",
        "\ufeffthe 1\nthe 1\n",
        "the 2\n\ufeff 1\n",
        "\ufeff 2\nthe 1\n",
        "the 2\n\ufeffthe 1\n\ufeff\ufeffthe 1\n",
        "the 2\n\ufeff<s> 1\n",
    ],
)
def test_a_mark_that_tells_tokens_apart_stays(text, tmp_path):
    (tmp_path / "dict.txt").write_bytes(text.encode())
    dictionary = Dictionary.load(tmp_path / "dict.txt")
    tokens = [line.split(" ")[0] for line in text.splitlines()]
    assert dictionary.indices(tokens) == list(range(4, 4 + len(tokens)))
    assert dictionary.to_text() == text
    assert Dictionary.from_text(text) == dictionary


@pytest.mark.parametrize(
    "text", ["\ufeffthe 2\ncat 1\n", "the 2\r\n\ufeffcat 1\r\n", "\ufeff\nthe 2\ncat 1\n\ufeff"]
)
def test_any_other_mark_is_dropped_as_it_is_from_text(text, tmp_path):
    (tmp_path / "dict.txt").write_bytes(text.encode())
    assert Dictionary.load(tmp_path / "dict.txt").to_text() == "the 2\ncat 1\n"


def test_the_files_own_mark_goes_but_a_token_with_one_may_not_be_repeated(tmp_path):
    text = "the 2\n\ufeffthe 1\n"
    (tmp_path / "dict.txt").write_text(text, "utf-8-sig")
    assert Dictionary.load(tmp_path / "dict.txt").to_text() == text
    (tmp_path / "dict.txt").write_text(f"{text}\ufeffthe 1\n", "utf-8")
    with pytest.raises(InputError, match="listed twice, on lines 2 and 3"):
        Dictionary.load(tmp_path / "dict.txt")


def test_a_corpus_with_a_mark_inside_a_line_gives_a_dictionary_that_loads(work):
    work.run(work.paired(["a \ufeffa"], ["x"]))
    assert work.pairs() == [("a \ufeffa", "x")]
