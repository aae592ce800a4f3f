"""A broken record stops the command, and --remove malformed gets past it, in every format."""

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
CASES = {
    **{f"{kind}-{name}": (kind, DAMAGE[name]) for kind in WRITERS for name in DAMAGE},
    **{f"tmx-{name}": ("tmx", damage) for name, damage in XML_DAMAGE.items()},
    **{f"{kind}-tag": (kind, b"<b>") for kind in ("xlf", "xliff", "xml")},
    "tsv-field": ("tsv", b"a\tb"),
    "csv-open": ("csv", b'"open'),
    "csv-after": ("csv", b'"said" he'),
    "jsonl-quote": ("jsonl", b'"'),
}


def check(work, name, line=None):
    assert name in work.run(name, status=2)
    said = work.run(name, "--remove", "malformed")
    assert work.pairs() == SOUND
    assert "malformed rows: 1, left out" in said
    (removed,) = (work.last / "removed.tsv").read_text("utf-8").split("\n")[1:-1]
    assert line is None or removed.split("\t")[2] == str(line)


@pytest.mark.parametrize("case", CASES)
def test_one_broken_record_spoils_no_other(work, case):
    kind, damage = CASES[case]
    content = WRITERS[kind](PAIRS).encode()
    line = None if kind == "xml" else content[: content.index(b"BAD")].count(b"\n") + 1
    check(work, work.write(f"c.{kind}", content.replace(b"BAD", damage)), line)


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


def test_the_first_and_the_last_record_may_be_the_broken_ones(work):
    check(work, work.write("c.tsv", "one\ttoo\tmany\n" + WRITERS["tsv"](SOUND)), 1)
    check(work, work.write("c.tmx", tmx([*SOUND, ("cut", "short")])[:-40]), 7)
    check(work, work.write("c.tmx", tmx(PAIRS).replace("q</seg></tuv></tu>", "q</seg></tuv>")), 4)


def test_lines_and_encoding_are_kept_after_a_broken_unit(work):
    content = tmx([("&", "q"), *SOUND, ("<", "q")], declared="ISO-8859-1").encode("latin-1")
    said = work.run(work.write("c.tmx", content), "--remove", "malformed")
    assert work.pairs() == SOUND and "(c.tmx, lines 3, 8)" in said
    assert work.open().subset("train", 9).locate(3) == "c.tmx, line 7"


@pytest.mark.parametrize("last", ['d",w', 'd,w"'])
def test_stray_quotes_that_join_rows_are_reported(work, last):
    opening = '"BAD,q' if last == 'd",w' else 'BAD,"q'
    name = work.write("c.csv", lines(["a b,x y", opening, "c,z ö", last, "e,v"]))
    said = work.run(name)
    assert "records that span lines: 1, kept (c.csv, line 2)" in said
    assert "c.csv, line 2: a quoted field joins 3 lines" in said
    assert "malformed rows: 1, left out (c.csv, line 2)" in work.run(name, "--remove", "malformed")
    assert work.pairs() == [*SOUND[:2], tuple(last.split(",")), SOUND[3]]


@pytest.mark.parametrize("rows", [('"BAD,q', 'd",w'), ('BAD,"q', 'd,w"')])
def test_so_are_those_that_join_just_two(work, rows):
    name = work.write("c.csv", lines(["a b,x y", *rows, "e,v"]))
    assert "c.csv, line 2: a quoted field joins 2 lines" in work.run(name)
    work.run(name, "--remove", "malformed")
    assert work.pairs() == [SOUND[0], tuple(rows[1].split(",")), SOUND[3]]


@pytest.mark.parametrize("row", ['"Hi, Tom\nthanks",y', 'b,"Hallo\nDanke, Tom"', 'b,"c\nd,"'])
def test_a_comma_of_prose_makes_no_row(work, row):
    said = work.run(work.write("c.csv", lines(["a,x", row])), "--remove", "malformed")
    assert "span lines: 1, kept" in said and "WARNING" not in said


def test_a_true_field_of_several_lines_is_counted_and_kept(work):
    name = work.write("c.csv", 'a,x\n"Dear Sir,\nthanks",y\n"one\ntwo\nthree",z\n')
    said = work.run(name, "--remove", "malformed")
    assert "span lines: 2, kept (c.csv, lines 2, 4)" in said and "WARNING" not in said
    assert work.pairs() == [("a", "x"), ("Dear Sir, thanks", "y"), ("one two three", "z")]


@pytest.mark.parametrize("kind", ["tsv", "tmx"])
def test_a_file_in_another_encoding_is_not_thinned_out(work, kind):
    name = work.write(f"c.{kind}", WRITERS[kind](SOUND * 10).encode("latin-1"))
    said = work.run(name, "--remove", "all", status=2)
    assert "10 records cannot be decoded" in said and "--encoding" in said
