"""Which columns are taken, and what the report says of them."""

import csv
import io
import itertools
import json

import pytest

from seqtrain.errors import InputError
from tests.support.formats import lines, parquet, read, tmx, workbook

PAIRS = [("A dog.", "Anjing."), ("A cat runs.", "Kucing lari."), ("Good day!", "Selamat siang!")]
PROSE = ["Seen on a sign.", "Heard at a market.", "From a letter."]


def as_csv(rows):
    out = io.StringIO()
    csv.writer(out).writerows(rows)
    return out.getvalue()


def as_records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


TABLES = {
    "c.csv": as_csv,
    "c.tsv": lambda rows: lines("\t".join(map(str, row)) for row in rows),
    "c.jsonl": lambda rows: lines(map(json.dumps, as_records(rows))),
    "c.parquet": lambda rows: parquet(as_records(rows)),
    "c.xlsx": lambda rows: workbook(Sheet=rows),
}


@pytest.fixture(params=TABLES)
def table(request, work):
    """Writes the header, and PAIRS with one more column on their right."""

    def write(header, extra):
        rows = [header, *([*pair, value] for pair, value in zip(PAIRS, extra, strict=True))]
        return work.write(request.param, TABLES[request.param](rows))

    return write


@pytest.mark.parametrize("ids", [[1, 2, 3], ["s-1", "s-2", "s-3"], ["one", "two", "three"]])
def test_row_numbers_are_not_indonesian(table, ids):
    assert read(table(["english", "indonesian", "id"], ids), "en", "id") == PAIRS


def test_a_column_named_id_may_be_indonesian(table):
    assert read(table(["en", "id", "no"], [1, 2, 3]), "en", "id") == PAIRS


@pytest.mark.parametrize("origins", [["wiki"] * 3, PROSE])
def test_any_language_is_known_by_name_and_goes_before_a_role(table, origins):
    name = table(["english", "swahili", "source"], origins)
    assert read(name, "sw", "en") == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize(
    ("column", "source", "values", "message"),
    [
        ("id", "id", [1, 2, 3], "numbers or codes, such as '1'"),
        ("no", "no", ["2020-01-01 10:00"] * 3, "numbers or codes"),
        ("source", "sw", [f"https://example.org/{c}" for c in "abc"], "numbers or codes"),
        ("source", "sw", ["BBC News"] * 3, "a few labels, such as 'BBC News'"),
        ("source", "sw", PROSE, "may hold the text or tell where it is from"),
        ("sw", "sw", [" "] * 3, "only empty cells"),
    ],
)
def test_a_name_alone_does_not_choose_a_column(table, column, source, values, message):
    name = table(["english", "lugha", column], values)
    with pytest.raises(InputError, match=message) as caught:
        read(name, source, "en")
    assert "--columns" in caught.value.remedy and name in caught.value.path
    assert read(name, source, "en", columns=["english", "lugha"]) == PAIRS
    assert read(name, source, "en", columns=["1", "2"]) == PAIRS


def test_source_beside_text_may_be_where_it_is_from(table):
    with pytest.raises(InputError, match="there is also text in 'text'"):
        read(table(["text", "translation", "source"], PROSE))
    assert read(table(["source", "target", "comment"], PROSE)) == PAIRS


def test_columns_that_the_user_chooses_may_hold_anything(table):
    name = table(["en", "de", "n"], ["1", "2", "3"])
    assert read(name, columns=["en", "n"]) == [(s, str(n)) for n, (s, _) in enumerate(PAIRS, 1)]


def test_language_codes_on_every_line_are_no_header(work):
    name = work.write("c.tsv", lines(f"deu\teng\t{t}\t{s}" for s, t in PAIRS))
    assert "--columns" in work.run(name, status=2)
    work.run(name, "--columns", 4, 3)
    assert work.pairs() == PAIRS


def test_sequences_of_digits_are_sentences(work):
    name = work.write("c.tsv", "src\ttgt\n1 2 3\t3 2 1\n4 5\t5 4\n")
    assert read(name) == [("1 2 3", "3 2 1"), ("4 5", "5 4")]


def test_a_header_that_names_one_language_decides_the_order(work):
    assert read(work.write("c.tsv", "de\tZiel\nx\ta\n"), header=True) == [("a", "x")]


def test_row_numbers_without_a_header_are_refused(work):
    name = work.write("c.tsv", "1\tA dog.\n2\tA cat.\n")
    assert "c.tsv, line 1: column 1 holds no sentences" in work.run(name, status=2)
    assert read(name, columns=["1", "2"]) == [("1", "A dog."), ("2", "A cat.")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.de-en.tsv", "Hund\tdog\n"),
        ("deu_eng.csv", "source,target\nHund,dog\n"),
        ("wmt-deen.jsonl", '["Hund", "dog"]\n'),
        ("de-en.jsonl", '{"src": "Hund", "tgt": "dog"}\n'),
        ("German to English.tsv", "Hund\tdog\n"),
        ("x.en-de.tsv", "dog\tHund\n"),
        ("x.de-en.tsv", "en\tde\ndog\tHund\n"),
        ("x.de-en.tsv", "en\ttranslation\ndog\tHund\n"),
        ("made-entire.tsv", "dog\tHund\n"),
    ],
)
def test_s71_the_name_of_a_file_orders_columns_that_name_no_language(work, name, content):
    assert read(work.write(name, content)) == [("dog", "Hund")]


@pytest.mark.parametrize(
    "header",
    [
        ["English words/sentences", "Indonesian words/sentences"],
        ["Sentence in English", "Indonesian translation"],
        ["source_en", "target_id"],
        ["englishText", "indonesianText"],
    ],
)
def test_s71_a_header_may_say_more_than_the_language(table, header):
    name = table([*header, "n"], [1, 2, 3])
    assert read(name, "en", "id") == read(name, "en", "id", columns=["1", "2"]) == PAIRS
    assert read(name, "id", "en") == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("header", [["Sentence 1", "Sentence 2"], ["col_1", "col_2"], ["0", "1"]])
def test_s71_a_header_that_names_no_language_is_no_pair(work, header):
    assert read(work.write("c.csv", as_csv([header, *PAIRS])), "en", "id") == PAIRS


@pytest.mark.parametrize("first", [("In English.", "Auf Englisch."), ("Text", "Text")])
def test_s71_a_pair_about_languages_or_text_is_no_header(work, first):
    assert read(work.write("c.csv", as_csv([first, *PAIRS]))) == [first, *PAIRS]


def test_the_report_names_the_columns_and_shows_pairs(work, table):
    name = table(["English", "German", "note"], PROSE)
    work.run(name)
    report = (work.last / "report.txt").read_text("utf-8")
    (choice,) = (line for line in report.splitlines() if "en from" in line)
    assert choice.index(name) < choice.index("'English'") < choice.index("'German'")
    assert all(f"    en: '{s}'\n    de: '{t}'\n" in report for s, t in PAIRS)


def test_a_sample_is_short_and_cannot_act_on_a_terminal(work):
    said = work.run(work.paired(["\x1b[2J" + "long " * 99], ["x"]))
    assert "en from the lines of c.en, de from the lines of c.de" in said
    assert "\x1b" not in said and "en: '\\x1b[2Jlong" in said and "long " * 30 not in said


def test_any_pair_of_languages_comes_from_one_file(work, table):
    languages = ["en", "id", "sw"]
    rows = [(*pair, third) for pair, third in zip(PAIRS, PROSE, strict=True)]
    for name in (table(languages, PROSE), work.write("c.tmx", tmx(rows, languages))):
        for a, b in itertools.permutations(range(3), 2):
            assert read(name, languages[a], languages[b]) == [(row[a], row[b]) for row in rows]


def test_one_row_of_codes_and_sentences_on_every_line_asks_for_the_columns(work):
    name = work.write("c.tsv", "deu\teng\tEin Hund.\tA dog.\n" * 3)
    with pytest.raises(InputError, match="--columns"):
        read(name)
    assert read(name, columns=["4", "3"], header=False) == [("A dog.", "Ein Hund.")] * 3
