"""`preprocess --lang-pairs`: which text each direction gets, and the one tokenizer."""

import json
from pathlib import Path

import pytest

from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from tests.support.commands import seqtrain
from tests.support.multilingual import PAIRS, meanings, sentence, write_text

LANGUAGES = "en", "de", "fr"
NUMBERS = meanings(12, 0)
WITH_FRENCH = 5


@pytest.fixture(autouse=True)
def _in_a_new_folder(work):
    pass


def expected(pair):
    numbers = NUMBERS[:WITH_FRENCH] if "fr" in pair else NUMBERS
    return [tuple(sentence(each, language) for language in pair.split("-")) for each in numbers]


def stored(pair, subset="train"):
    source, target = pair.split("-")
    directory = DataDirectory(DataOptions(data="data-bin", source_lang=source, target_lang=target))
    dataset, vocabulary = directory.subset(subset), directory.vocabulary
    return [
        tuple(
            vocabulary.source_tokenizer.decode(vocabulary.source.decode(side[index]))
            for side in (dataset.source, dataset.target)
        )
        for index in range(len(dataset))
    ]


def units():
    for index, each in enumerate(NUMBERS):
        present = LANGUAGES if index < WITH_FRENCH else LANGUAGES[:2]
        yield {language: sentence(each, language) for language in present}


def files_of_one_pair():
    write_text(Path("t"), ("en", "de"), NUMBERS)
    write_text(Path("t.fr-en"), ("en", "fr"), NUMBERS[:WITH_FRENCH])
    return ["t"]


def several_prefixes():
    write_text(Path("a"), ("en", "de"), NUMBERS)
    write_text(Path("b"), ("en", "fr"), NUMBERS[:WITH_FRENCH])
    return ["a", "b"]


def table_with_empty_cells():
    rows = [[str(n), unit.get("fr", ""), unit["en"], unit["de"]] for n, unit in enumerate(units())]
    rows.insert(0, ["id", "French", "en", "de"])
    Path("t.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    return ["t.tsv"]


def tables_that_their_names_explain():
    Path("t.de-en.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in expected("de-en")))
    rows = (json.dumps({"en": a, "translation": b}) + "\n" for a, b in expected("en-fr"))
    Path("t.en-fr.jsonl").write_text("".join(rows))
    return ["t.de-en.tsv", "t.en-fr.jsonl"]


def translation_memory():
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{name}"><seg>{text}</seg></tuv>' for name, text in unit.items())
        + "</tu>\n"
        for unit in units()
    )
    Path("t.tmx").write_text(f'<tmx version="1.4"><header/><body>{body}</body></tmx>')
    return ["t.tmx"]


@pytest.mark.parametrize(
    "write",
    [
        files_of_one_pair,
        several_prefixes,
        table_with_empty_cells,
        tables_that_their_names_explain,
        translation_memory,
    ],
)
def test_each_direction_gets_its_own_text_under_one_dictionary(write):
    seqtrain("preprocess", "--lang-pairs", PAIRS, "--trainpref", *write())
    for pair in PAIRS.split(","):
        assert stored(pair) == expected(pair)
    (text,) = {Path(f"data-bin/dict.{language}.txt").read_text() for language in LANGUAGES}
    assert "__de__ 0\n__en__ 0\n__fr__ 0\n" in text and (4 + text.count("\n")) % 8 == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--trainpref a", "a holds no training text for en-fr"),
        ("--trainpref a b c", "c: this holds no text for any of --lang-pairs"),
        ("--trainpref a b unnamed.tsv", "A table must name its languages"),
        ("--trainpref a b -s en", "--source-lang does not go with --lang-pairs"),
        ("--trainpref a b --lang-pairs en-pt-BR", "a language's name cannot contain a dash"),
        ("--trainpref a b --lang-pairs en-de,en-de", "lists en-de twice"),
    ],
)
def test_text_that_fits_no_direction_is_refused(words, message):
    several_prefixes()
    Path("unnamed.tsv").write_text("en1\tde1\n")
    assert message in seqtrain("preprocess", "--lang-pairs", PAIRS, *words.split(), status=2).err


def test_a_malformed_row_is_reported_and_does_not_hide_its_table():
    table_with_empty_cells()
    Path("t.tsv").write_text(Path("t.tsv").read_text() + "13\tfr1\n")
    refusal = seqtrain("preprocess", "--lang-pairs", PAIRS, "--trainpref", "t.tsv", status=2).err
    assert "t.tsv, line 14" in refusal


def test_what_one_pair_holds_out_no_other_trains_on():
    distinct = [[a, b] for a in range(8) for b in range(8)]
    write_text(Path("t.en-de"), ("en", "de"), distinct)
    write_text(Path("t.de-fr"), ("de", "fr"), distinct[::-1])
    seqtrain("preprocess", "--lang-pairs", "en-de,de-fr", "--trainpref", "t", "--valid-size", 5)

    def sentences(subset):
        return {text for pair in ("en-de", "de-fr") for row in stored(pair, subset) for text in row}

    assert len(stored("de-fr", "valid")) == 5 and len(stored("de-fr")) > 50
    assert not sentences("valid") & sentences("train")


def test_a_small_language_is_sampled_up_for_the_tokenizer(prose):
    english, german = prose
    for name, lines in (
        ("t.en", english),
        ("t.de", german),
        ("t.en-fr.en", english[:25]),
        ("t.en-fr.fr", [line.upper() for line in english[:25]]),
    ):
        Path(name).write_text("\n".join(lines) + "\n")
    flags = "--lang-pairs", PAIRS, "--trainpref", "t", "--spm-vocab-size", 200
    done = seqtrain("preprocess", *flags)
    # 400 of each large language, and the root of 25 * 400 of the small one.
    assert "from 900 sentences" in done.out + done.err
    assert stored("de-en") == list(zip(german, english, strict=True))
