"""--remove malformed gets past a broken record. Broken XML or quoting always stops the command."""

import json

import pyarrow as pa
import pytest

from seqtrain.io.text import MAX_LINE_CHARACTERS
from tests.support.formats import (
    archive,
    lines,
    parquet,
    sgml,
    tmx,
    wmt_pairs,
    workbook,
    xliff_1,
    xliff_2,
)

SOUND = [("a b", "x y"), ("c", "z ö"), ("d", "w"), ("e", "v")]
PAIRS = [SOUND[0], ("BAD", "q"), *SOUND[1:]]
SOURCES, TARGETS = zip(*PAIRS, strict=True)
WRITERS = {
    "tsv": lambda pairs: lines(map("\t".join, pairs)),
    "csv": lambda pairs: lines(map(",".join, pairs)),
    "jsonl": lambda pairs: lines(json.dumps({"en": s, "de": t}) for s, t in pairs),
    "tmx": tmx,
    "xlf": xliff_1,
    "xliff": xliff_2,
    "xml": wmt_pairs,
}
DAMAGE = {"bytes": b"caf\xe9", "endless": b"n" * (MAX_LINE_CHARACTERS + 300_000)}
XML_DAMAGE = {
    "ampersand": b"AT&T",
    "entity": b"&nbsp;",
    "control": b"\x0b",
    "tag": b"<b>",
    "comment": b"<!-- ",
    "cdata": b"<![CDATA[",
}
RECORD_CASES = {
    **{f"{kind}-endless": (kind, DAMAGE["endless"]) for kind in WRITERS if kind != "csv"},
    **{f"{kind}-bytes": (kind, DAMAGE["bytes"]) for kind in ("tsv", "csv", "jsonl")},
    "tsv-field": ("tsv", b"a\tb"),
    "csv-field": ("csv", b"a,b"),
    "jsonl-quote": ("jsonl", b'"'),
}
SYNTAX_CASES = {
    **{f"tmx-{name}": ("tmx", damage) for name, damage in XML_DAMAGE.items()},
    **{f"{kind}-bytes": (kind, DAMAGE["bytes"]) for kind in ("tmx", "xlf", "xliff", "xml")},
    **{f"{kind}-tag": (kind, b"<b>") for kind in ("xlf", "xliff", "xml")},
    "xliff-entity": ("xliff", b"&nbsp;"),
    "csv-open": ("csv", b'"open'),
    "csv-after": ("csv", b'"said" he'),
    "csv-long": ("csv", b"n" * 200_000),
}


def check(work, name, line=None):
    assert name in work.run(name, status=2)
    said = work.run(name, "--remove", "malformed")
    assert work.pairs() == SOUND
    assert "malformed rows: 1, left out" in said
    (removed,) = (work.last / "removed.tsv").read_text("utf-8").split("\n")[1:-1]
    assert line is None or removed.split("\t")[2] == str(line)


def write_damaged(work, kind, damage):
    """Return the file's name, and the line of the damage."""
    content = WRITERS[kind](PAIRS).encode()
    line = content[: content.index(b"BAD")].count(b"\n") + 1
    return work.write(f"c.{kind}", content.replace(b"BAD", damage)), line


@pytest.mark.parametrize("case", RECORD_CASES)
def test_one_broken_record_spoils_no_other(work, case):
    check(work, *write_damaged(work, *RECORD_CASES[case]))


@pytest.mark.parametrize("flags", [[], ["--remove", "malformed"]])
@pytest.mark.parametrize("case", SYNTAX_CASES)
def test_broken_syntax_is_an_error_with_its_line(work, case, flags):
    name, line = write_damaged(work, *SYNTAX_CASES[case])
    if case in ("tmx-comment", "tmx-cdata"):  # They run on to the end of the file.
        line = tmx(PAIRS).count("\n") + 1
    said = work.run(name, *flags, status=2)
    assert f"{name}, line {line}: " in said and "--remove malformed" not in said


def test_an_undefined_entity_is_found_far_from_the_end_of_the_file(work):
    name = work.write("c.xlf", xliff_2([("a&nbsp;b", "x"), *SOUND * 3000]))
    assert "line 3: this is not well-formed XML: Entity 'nbsp'" in work.run(name, status=2)


@pytest.mark.parametrize("damage", DAMAGE)
def test_paired_files_stay_aligned(work, damage):
    sources = lines(SOURCES).encode().replace(b"BAD", DAMAGE[damage])
    check(work, work.paired(sources, lines(TARGETS)), 2)
    check(work, work.write("c.zip", archive({"c.en": sources, "c.de": lines(TARGETS)})), 2)


def test_a_segment_that_is_not_closed_takes_its_translation_along(work):
    work.write("t-src.en.sgm", sgml("src", ref=SOURCES).replace("BAD</seg>", "BAD"))
    work.write("t-ref.de.sgm", sgml("ref", ref=TARGETS))
    check(work, "t", 5)


def test_broken_cells(work):
    check(work, work.write("c.xlsx", workbook(S=[SOUND[0], ("#REF!", "q"), *SOUND[1:]])), 2)
    sources = pa.array([s.encode().replace(b"BAD", b"\xff") for s in SOURCES]).view(pa.string())
    check(work, work.write("c.parquet", parquet(pa.table({"en": sources, "de": TARGETS}))), 2)


def test_the_first_row_may_be_the_broken_one(work):
    check(work, work.write("c.tsv", "one\ttoo\tmany\n" + WRITERS["tsv"](SOUND)), 1)


def test_xml_that_is_cut_short_is_an_error(work):
    name = work.write("c.tmx", tmx([*SOUND, ("cut", "short")])[:-40])
    said = work.run(name, "--remove", "malformed", status=2)
    assert "c.tmx, line 7: this is not well-formed XML" in said


@pytest.mark.parametrize("rows", [('"BAD,q', "c,z ö", 'd",w'), ('BAD,"q', 'd,w"')])
def test_stray_quotes_that_join_rows_are_reported(work, rows):
    said = work.run(work.write("c.csv", lines(["a b,x y", *rows, "e,v"])))
    assert "records that span lines: 1, kept (c.csv, line 2)" in said


@pytest.mark.parametrize("row", ['"Hi, Tom\nthanks",y', 'b,"Hallo\nDanke, Tom"', 'b,"c\nd,"'])
def test_a_comma_of_prose_makes_no_row(work, row):
    said = work.run(work.write("c.csv", lines(["a,x", row])), "--remove", "malformed")
    assert "span lines: 1, kept" in said and "WARNING" not in said


def test_a_true_field_of_several_lines_is_counted_and_kept(work):
    name = work.write("c.csv", 'a,x\n"Dear Sir,\nthanks",y\n"one\ntwo\nthree",z\n')
    said = work.run(name, "--remove", "malformed")
    assert "span lines: 2, kept (c.csv, lines 2, 4)" in said and "WARNING" not in said
    assert work.pairs() == [("a", "x"), ("Dear Sir, thanks", "y"), ("one two three", "z")]


@pytest.mark.parametrize(
    ("kind", "message"), [("tsv", "10 records cannot be decoded"), ("tmx", "this is not UTF-8")]
)
def test_a_file_in_another_encoding_is_not_thinned_out(work, kind, message):
    name = work.write(f"c.{kind}", WRITERS[kind](SOUND * 10).encode("latin-1"))
    said = work.run(name, "--remove", "all", status=2)
    assert message in said and "--encoding" in said
