import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.data.sentence_splitting import join_sentences, split_sentences


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", "Dr. Smith came at 3 p.m. today! |Did he? |He did."),
        ("en", '"Yes. He did," she said.'),
        ("en", "Call os.Path or see example.com/a?B=1. |Then stop. :)"),
        ("en", "1. First item. |2. Second item."),
        ("de_AT", "Am 3. Oktober kam z. B. Anna. |Gut."),
        ("zh", "你好。|你来吗？|好的"),
        ("ja", "あれ 。@@ 」 です"),
        ("hi", "यह है। |वह है।"),
        ("src", "One. |Two."),
        ("en", "  "),
    ],
)
def test_boundaries(language, marked):
    assert split_sentences(marked.replace("|", ""), language) == marked.split("|")


@given(
    st.lists(st.text(max_size=6) | st.sampled_from([". ", "。", "? A", "\n\n", '"', "(", "1."])),
    st.sampled_from(["en", "de", "zh", "ar", "el", "my"]),
)
def test_the_parts_are_the_line(pieces, language):
    line = "".join(pieces)
    parts = split_sentences(line, language)
    assert "".join(parts) == line
    assert len(parts) == 1 or all(part.strip() for part in parts)


@pytest.mark.parametrize(
    ("sentences", "line"),
    [
        (["Eins.", "", "Zwei."], "Eins. Zwei."),
        (["你好。", "“来吗？”", "好"], "你好。“来吗？”好"),
        (["你好 。", "好 。"], "你好 。 好 。"),
        (["안녕", "네."], "안녕 네."),
        (["", ""], ""),
    ],
)
def test_joining_follows_the_script(sentences, line):
    assert join_sentences(sentences) == line
