import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.data.sentence_splitting import join_sentences, split_sentences


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", "Dr. Smith came at 3 p.m. today! |Did he? |He did."),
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


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", '"A dog runs. |Who sings? |It rains." |He left.'),
        ("en", '"Yes. |He did," she said.'),
        ("en", "“It's late. |Dr. Smith isn’t here. |‘Go home,’ he said.”"),
        ("en", "'It rains. |The dogs run.'"),
        ("en", "(It rains. |The dog runs.)"),
        ("en", '"Who sings?" she asked.'),
        ("en", "It rains (so they say. Who knows?) in May."),
        ("de", "„Am 3. Oktober kam er. |Gut.“ |»Ja. |So ist es.«"),
        ("fr", "« Il pleut. |Le chien court. »"),
        ("zh", "“你好。|你来吗？”"),
        ("ja", "「はい。|そうです。」"),
    ],
)
def test_s77_a_quotation_is_split_too(language, marked):
    assert split_sentences(marked.replace("|", ""), language) == marked.split("|")


@pytest.mark.parametrize("code", ["de", "deu", "ger", "deu_Latn", "de_DE", "DE-at", "German"])
def test_s78_any_code_of_a_language_gets_its_rules(code):
    line = "Am 3. Oktober kam er. Gut."
    assert split_sentences(line, code) == ["Am 3. Oktober kam er. ", "Gut."]
    assert len(split_sentences(line, "eng_Latn")) == 3


def test_s78_no_text_makes_the_splitter_panic_or_lose_characters(capfd):
    rng = random.Random(1)
    pieces = [
        *" \t\n\r\0\x1c\x85\xa0\u2009\u200b\u2028\u202f\u3000\ud800",
        *"...?!…。।։၏;:\"'`“”„«»「」()[]1IAaéİßЯ你😀\u0301",
        *(". ", " I", "Dr", "[1]", "\n\n", "@@ "),
    ]
    languages = [
        "en",
        "de",
        "fr",
        "pt",
        "ru",
        "kk",
        "fi",
        "sk",
        "el",
        "hy",
        "ar",
        "hi",
        "my",
        "ja",
        "zho_Hans",
        "src",
    ]
    lines = ["".join(rng.choices(pieces, k=rng.randint(0, 14))) for _ in range(8000)]
    for line in ["And I\xa0.\xa0.\xa0. I ran.", "A\u2009. ", *lines]:
        parts = split_sentences(line, rng.choice(languages))
        assert "".join(parts) == line
        assert len(parts) == 1 or all(part.strip() for part in parts)
    assert not capfd.readouterr().err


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
