import csv
import gzip
import io
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.errors import InputError
from tests.support.formats import escaped, read, tmx, wmt_pairs, xliff_1, xliff_2

PAIRS = [("a b", "x y"), ("c", "z ö")]
TEXT = st.text('ab ,;"\\<&ü\u2028大', min_size=1).map(lambda text: f"w{text}.")


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


WRITERS = [
    ("c.tsv", lambda pairs: "".join(f"{s}\t{t}\n" for s, t in pairs)),
    ("c.tsv", lambda pairs: table([("en", "de"), *pairs], delimiter="\t")),
    ("c.csv", table),
    ("c.csv", lambda pairs: table([("Source", "Target"), *pairs], delimiter=";")),
    ("c.csv", lambda pairs: table([("id", "de", "en")] + [(1, t, s) for s, t in pairs])),
    ("c.jsonl", lambda pairs: "".join(json.dumps({"de": t, "en": s}) + "\n" for s, t in pairs)),
    ("c.tmx", lambda pairs: tmx(escaped(pairs))),
    ("c.xlf", lambda pairs: xliff_1(escaped(pairs))),
    ("c.xliff", lambda pairs: xliff_2(escaped(pairs))),
    ("c.xml", lambda pairs: wmt_pairs(escaped(pairs))),
]


@pytest.mark.parametrize(("name", "writer"), WRITERS)
@given(
    st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from(["utf-8", "utf-16"])
)
def test_any_text_survives_every_format(work, name, writer, pairs, encoding):
    assert read(work.write(name, writer(pairs).encode(encoding))) == pairs


@pytest.mark.parametrize(("name", "writer"), WRITERS)
@given(st.integers(0, 300), st.integers(0, 9), st.text('"\t,\n<>{}[]:\\\0&a', max_size=4))
def test_a_damaged_file_gives_pairs_or_a_message(work, name, writer, place, cut, inserted):
    text = writer(PAIRS)
    place %= len(text)
    try:
        pairs = read(work.write(name, text[:place] + inserted + text[place + cut :]))
        assert not any("\n" in side for pair in pairs for side in pair)
    except InputError as error:
        assert error.path == name


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("c.tsv", "English\tGerman\t\t\n\na b\tx y\t\t\n\t\nEnglish\tGerman\t\t\nc\tz ö", []),
        ("c.tsv", "My corpus\ntext_de\ttext_en\nx y\ta b\nz ö\tc\n", []),
        ("c.tsv", '"a b"\t"x y"\n"c"\t"z ö"\n', []),
        ("c.tsv", '"a\nb"\tx y\nc\tz ö\n', []),
        ("c.tsv", '"a b"\tx y\nc\tz ö\n', ["--quoting"]),
        ("c.tsv", "2\tx y\ta b\n3\tz ö\tc\n", ["--columns", 3, 2]),
        ("c.tsv", "Satz\tZiel\na b\tx y\nc\tz ö\n", ["--header"]),
        ("c.csv", "sep=;\nq;r\na b;x y\nc;z ö\n", ["--columns", "q", "r"]),
        ("c.csv", "sep=,\na b,x y\nc,z ö\n", []),
        ("c.csv", 'en;de;note\na b;x y;"1, 2\n3, 4\n5, 6\n7, 8"\nc;z ö;\n', []),
        ("c.txt", "a b\tx y\nc\tz ö\n", []),
        ("c.dat", "a b,x y\nc,z ö\n", ["--corpus-format", "csv"]),
        ("c.json", '{"translation": {"en": "a\\nb", "de": "x y"}}\n\n["c", "z \\u00f6"]', []),
        ("c.tmx", tmx([("a <ph>{1}</ph>b", "<hi>x</hi> y"), ("alone",), PAIRS[1]]), []),
        ("c.tmx", tmx(PAIRS, declared="ISO-8859-1").encode("latin-1"), []),
        ("c.tmx", tmx(PAIRS, declared="UTF-16").encode("ascii", "xmlcharrefreplace"), []),
    ],
)
def test_files_as_people_save_them(work, name, content, flags):
    work.run(work.write(name, content), *flags)
    assert work.pairs() == PAIRS


def test_quotation_marks_in_plain_tsv_stay_text(work):
    work.run(work.write("c.tsv", '"Hi."\t"Hallo\n5" nail\tNagel\nrain\t"viel Regen"\n'))
    assert work.pairs() == [('"Hi."', '"Hallo'), ('5" nail', "Nagel"), ("rain", '"viel Regen"')]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.tsv", "a\tx\nb\ty\tz\n", "line 2: expected 2 fields, found 3"),
        ("c.tsv", '5" a\tx\nb\t"y \tz"\n', "line 2: expected 2 fields, found 3"),
        ("c.tsv", "a\tx\nb\n", "line 2: expected 2 fields, found 1"),
        ("c.tsv", "1\ta\tx\n", "line 1: there are 3 columns"),
        ("c.tsv", "en\tfr\na\tx\n", "line 1: this looks like a header"),
        ("c.tsv", 'a\tx\n"b, c"\ty\n', "line 2: a field is in quotation marks"),
        ("c.tsv", "a;x\n", "--corpus-format csv"),
        ("c.tsv", "", "there is no text"),
        ("c.csv", 'a,x\n"b,y\nc,z\n', "line 2: a quoted field does not end"),
        ("c.csv", b"PK\x03\x04....[Content_Types].xml", "looks like a spreadsheet"),
        ("c.jsonl", '["a", "x"]\n{"en": "b", "de": null}\n', "line 2: de is null"),
        ("c.jsonl", '{"en": "a", "fr": "x"}\n', "line 1: the keys ('en', 'fr')"),
        ("c.jsonl", '{"en": "\\ud800", "de": "x"}\n', "surrogate"),
        ("c.json", '{\n"data": [{"en": "a", "de": "x"}]\n}\n', "a JSON document other than"),
        ("c.tmx", tmx(PAIRS, ("en", "fr")), "the languages here are 'en', 'fr'"),
        ("c.tmx", tmx([("a", "b", "x")], ("en-US", "en-GB", "de")), "line 3: several variants"),
        ("c.tmx", tmx(PAIRS)[:-20], "not well-formed"),
        ("c.tmx", '<!DOCTYPE tmx [<!ENTITY a "b">]><tmx/>', "entity"),
        ("c.tmx", "<xliff/>", "root <xliff>"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(work, name, content, message):
    said = work.run(work.write(name, content), status=2)
    assert name in said
    assert message in said


def test_several_inputs_are_joined_and_keep_their_origins(work):
    work.write("p.en.gz", gzip.compress(b"a\n"))
    work.write("p.de.xz", lzma.compress(b"x\n"))
    work.write("t.tsv.gz", gzip.compress(b"en\tde\nb\ty\nbroken\nc\tz\n"))
    said = work.run("p,t.tsv.gz", "--remove", "malformed")
    assert "malformed rows: 1, left out (t.tsv.gz, line 3)" in said
    assert "malformed\tt.tsv.gz\t3\tbroken" in (work.last / "removed.tsv").read_text()
    assert work.pairs() == [("a", "x"), ("b", "y"), ("c", "z")]
    places = list(map(work.open().subset("train").locate, range(3)))
    assert places == ["p.en.gz, line 1", "t.tsv.gz, line 2", "t.tsv.gz, line 4"]


@pytest.mark.parametrize(("name", "writer"), [*WRITERS, ("c.txt", WRITERS[0][1])])
@pytest.mark.parametrize("encoding", ["shift_jis", "gb18030"])
def test_every_format_takes_a_named_encoding(work, name, writer, encoding):
    pairs = [("a b", "世界"), ("c", "日本 語")]
    work.run(work.write(name, writer(pairs).encode(encoding)), "--encoding", encoding)
    assert work.pairs() == pairs


@pytest.mark.parametrize("name", ["c.tmx", "c.xml"])
@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        ("windows-1252", "cp1252"),
        ("UTF-16", "utf-8"),
        ("ISO-8859-1", "utf-8-sig"),
        ("UTF-8", "utf-32"),
    ],
)
def test_xml_is_read_as_declared_unless_it_is_unicode(work, name, declared, actual):
    assert read(work.write(name, tmx(PAIRS, declared=declared).encode(actual))) == PAIRS


def test_xml_may_declare_an_encoding_of_several_bytes(work):
    content = tmx([("a", "世界")], declared="Shift_JIS").encode("shift_jis")
    assert read(work.write("c.tmx", content)) == [("a", "世界")]


@pytest.mark.parametrize(("declared", "line"), [("UTF-8", 3), ("typo", 1)])
def test_xml_that_its_parser_cannot_decode_names_the_flag(work, declared, line):
    content = tmx([("a", "世界")], declared=declared).encode("shift_jis")
    said = work.run(work.write("c.tmx", content), status=2)
    assert f"c.tmx, line {line}:" in said and "--encoding" in said
