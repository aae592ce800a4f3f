"""Zip archives, Parquet, workbooks, inline markup and test sets, as people have them."""

import datetime
import gzip
import io
import lzma
import sys
import zipfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats import markup
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError
from seqtrain.io import text
from tests.support.commands import seqtrain
from tests.support.formats import (
    archive,
    hugging_face,
    lines,
    opus,
    parquet,
    read,
    sgml,
    tmx,
    wmt,
    wmt_doc,
    wmt_pairs,
    workbook,
    xliff_1,
    xliff_2,
)

PAIRS = [("a b", "x y"), ("c", "z ö")]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
ROWS = [{"en": source, "de": target} for source, target in PAIRS]
HEADED = [("English", "German"), *PAIRS]
BINARY = {
    "c.zip": opus,
    "c.parquet": hugging_face,
    "c.xlsx": lambda pairs: workbook(Sheet=[("en", "de"), *pairs]),
}
TEXT = st.text('ab ,"\\<&ü\u2028\u200d大🐕', min_size=1).map(lambda text: f"w{text}.")


def edited(book, old, new):
    """A workbook with what only a spreadsheet program writes."""
    with zipfile.ZipFile(io.BytesIO(book)) as file:
        members = {name: file.read(name) for name in file.namelist()}
    assert any(old in content for content in members.values())
    return archive({name: content.replace(old, new) for name, content in members.items()})


def column(texts, kind):
    return pa.array(texts).cast(kind)


def hide_first(book):
    book.worksheets[0].sheet_state = "hidden"
    book.active = 1


@pytest.mark.parametrize("name", BINARY)
@settings(max_examples=10)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4))
def test_any_text_survives(work, name, pairs):
    assert read(work.write(name, BINARY[name](pairs))) == pairs


@pytest.mark.parametrize("name", BINARY)
def test_a_damaged_file_gives_pairs_or_a_message(work, name):
    content = BINARY[name](PAIRS)
    for place in range(5, len(content), len(content) // 25):
        with pytest.raises(InputError, match=name):
            read(work.write(name, content[:place]))
        try:
            assert (
                len(read(work.write(name, content[:place] + b"\xff" + content[place + 1 :]))) <= 2
            )
        except InputError as error:
            assert name in error.path


VARIANTS = {
    "de-en.txt.zip": lambda: opus(PAIRS),
    "regional.zip": lambda: opus(PAIRS, "KDE4.de_AT-en", "de_AT"),
    "download": lambda: opus(PAIRS),
    "mac.zip": lambda: archive(
        {
            "d/": "",
            "d/c.en.txt": "\ufeffa b\r\nc\r\n",
            "d/c.de.txt": lines(TARGETS).encode("utf-16"),
            "__MACOSX/d/._c.en": b"\0\5",
            "__MACOSX/d/._c.de": b"\0\5",
        }
    ),
    "memory.zip": lambda: archive({"README.md": "Hi", "de-en.tmx": tmx(PAIRS)}),
    "table.zip": lambda: archive({"_about.txt": "Hi", "deu.txt": "a b\tx y\nc\tz ö\n"}),
    "parquet.zip": lambda: archive({"c.parquet": hugging_face(PAIRS)}),
    "book.zip": lambda: archive({"c.xlsx": workbook(S=HEADED)}),
    "flat.parquet": lambda: parquet(ROWS, row_group_size=1, compression="zstd"),
    "packed.parquet.gz": lambda: gzip.compress(hugging_face(PAIRS)),
    "parquet.bin": lambda: hugging_face(PAIRS),
    "extra.parquet": lambda: parquet(
        [{**row, "audio": {"bytes": b"\xff"}, "at": datetime.date.max, "p": 0.5} for row in ROWS]
    ),
    "types.parquet": lambda: parquet(
        pa.table({"en": pa.array(SOURCES).dictionary_encode(), "de": column(TARGETS, pa.binary())})
    ),
    "map.parquet": lambda: parquet(
        pa.table({"translation": pa.array(ROWS, pa.map_(pa.string(), pa.string()))})
    ),
    "nulls.parquet": lambda: parquet([ROWS[0], {"en": "alone", "de": None}, ROWS[1]]),
    "varying.parquet": lambda: parquet(
        [
            {"translations": {"language": list(row), "translation": list(row.values())}}
            for row in ({"en": "alone", "fr": "seul"}, *ROWS)
        ]
    ),
    "bare.xlsx": lambda: workbook(S=PAIRS),
    "titled.xlsx": lambda: workbook(S=[["Our corpus"], [], HEADED[0], [], *PAIRS, [None, " "]]),
    "indented.xlsx": lambda: workbook(S=[[], *([None, *pair] for pair in PAIRS)]),
    "noted.xlsx": lambda: workbook(S=[*HEADED[:2], [*PAIRS[1], None, "checked"]]),
    "sheets.xlsx": lambda: workbook(About=[["Made in", 2020]], Empty=[], Text=HEADED),
    "hidden.xlsx": lambda: workbook(hide_first, Old=[("en", "de"), ("q", "r")], New=HEADED),
    "breaks.xlsx": lambda: workbook(S=[("a_x000D_\nb", "x\ny"), PAIRS[1]]),
    "dimension.xlsx": lambda: edited(workbook(S=HEADED), b'ref="A1:B3"', b'ref="A1:A1"'),
    "formula.xlsx": lambda: edited(
        workbook(S=[*HEADED[:2], ("=LOWER(D1)", "z ö")]),
        b"><f>LOWER(D1)</f><v></v>",
        b' t="str"><f>LOWER(D1)</f><v>c</v>',
    ),
    "reversed.xlf": lambda: xliff_1(
        [pair[::-1] for pair in PAIRS], 'source-language="de" target-language="en"'
    ),
    "undeclared.xlf.gz": lambda: gzip.compress(xliff_1(PAIRS, 'source-language="en"').encode()),
    "states.xliff": lambda: xliff_1(
        [
            "<source>a b</source><target>x y</target><note>n</note>"
            "<alt-trans><source>q</source><target>r</target></alt-trans>",
            "<source>none</source>",
            "<source>empty</source><target/>",
            '<source>copy</source><target state="needs-translation">copy</target>',
            PAIRS[1],
            ("fixed", "fixed"),
        ]
    ).replace('"u"><source>fixed', '"u" translate="no"><source>fixed'),
    "sentences.sdlxliff": lambda: xliff_1(
        [
            '<source>a b c</source><seg-source><g id="1"><mrk mtype="seg" mid="1">a b</mrk></g> '
            '<mrk mtype="seg" mid="2">c</mrk></seg-source><target><mrk mtype="seg" mid="2">z '
            '<mrk mtype="x-sdl-deleted">o</mrk>ö</mrk> <mrk mtype="seg" mid="1">x y</mrk></target>'
        ]
    ),
    "matches.xml": lambda: xliff_2(
        PAIRS,
        '<m:matches xmlns:m="urn:oasis:names:tc:xliff:matches:2.0">'
        "<m:match><source>q</source><target>r</target></m:match></m:matches>"
        "<ignorable><source> </source></ignorable>",
    ),
    "all.xml": lambda: wmt(
        wmt_doc(["suite"], {"A": ["Suite"]}, attributes='testsuite="t"'),
        wmt_doc([*SOURCES, "extra"], {"B": ["q", "r"], "A": TARGETS}, {"S": ["u", "v", "w"]}),
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_ordinary_variant_gives_the_clean_pairs(work, name):
    assert read(work.write(name, VARIANTS[name]())) == PAIRS


REFUSED = {
    "fr.zip": (lambda: opus(PAIRS, target="fr"), "no corpus in en and de; it holds 'Books"),
    "uneven.zip": (lambda: archive({"c.en": "a\nb\n", "c.de": "x\n"}), "zip#c.en has 2 lines"),
    "latin.zip": (lambda: archive({"c.en": "a\nb", "c.de": b"x\n\xe9"}), "c.de, line 2: this is"),
    "nested.zip": (lambda: archive({"inner.zip": opus(PAIRS)}), "an archive in an archive"),
    "c.ods": (lambda: archive({"mimetype": "ods", "content.xml": ""}), "Save it as xlsx"),
    "fr.parquet": (lambda: parquet([{"en": "a", "fr": "x"}]), "('en', 'fr') do not name en and"),
    "lfs.parquet": (lambda: "version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
    "page.xlsx": (lambda: "<html>Not found", "not xlsx, but text that starts with '<html>"),
    "empty.xlsx": (lambda: workbook(S=[]), "there is no text"),
    "wide.xlsx": (lambda: workbook(S=[(1, "a", "x")]), "there are 3 columns"),
    "error.xlsx": (lambda: workbook(S=[*HEADED, ("d", "#NAME?")]), "#S, line 4: a cell holds"),
    "fr.xlf": (lambda: xliff_2(PAIRS).replace('"de"', '"fr"'), "translates 'en to fr'"),
    "new.xlf": (lambda: xliff_2(["<source>a</source>"]), "units without a translation"),
    "src.xml": (lambda: wmt(wmt_doc(SOURCES)), "It holds the source in en"),
    "c-src.en.sgm": (lambda: sgml("src", ref=SOURCES), "Give the prefix P"),
    "strings.xml": (lambda: '<?xml version="1.0"?>\n<resources/>', "root <resources>"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_named_with_its_cause(work, name):
    write, message = REFUSED[name]
    said = work.run(work.write(name, write()), status=2)
    assert name in said and message in said


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("c.xlsx", lambda: workbook(one=HEADED[:2], two=HEADED[::2])),
        (
            "c.zip",
            lambda: archive({"one.en": "a b", "one.de": "x y", "two.en": "c", "two.de": "z ö"}),
        ),
    ],
)
def test_the_user_chooses_among_several_parts(work, name, write):
    said = work.run(work.write(name, write()), status=2)
    assert f"'{name}#one', or all with '{name}#*'" in said
    work.run(f"{name}#*", "--validpref", f"{name}#*", "--testpref", f"{name}#two")
    assert work.pairs() == work.pairs("valid") == PAIRS and work.pairs("test") == PAIRS[1:]
    assert name in work.run(f"{name}#three", status=2)


def test_the_report_tells_what_a_workbook_lost_or_changed(work):
    def percent(book):
        book["Text"]["A5"].number_format = "0%"

    odd = [(1990.0, datetime.datetime(2020, 1, 2)), (0.07, True)]
    said = work.run(work.write("c.xlsx", workbook(percent, Notes=[["Hi"]], Text=[*HEADED, *odd])))
    assert work.pairs() == [*PAIRS, ("1990", "2020-01-02 00:00:00"), ("0.07", "True")]
    assert "read without its format: 2, kept (c.xlsx#Text, lines 4, 5)" in said
    assert "sheets that are hidden or lack a fitting header are left out: 'Notes'" in said


def test_a_formula_without_a_stored_result_is_reported_as_blank(work):
    name = work.write("c.xlsx", workbook(S=[*HEADED, ("d", "=A1")]))
    work.run(name, "--remove", "blank")
    assert work.pairs() == PAIRS
    assert "blank\tc.xlsx#S\t4\td" in (work.last / "removed.tsv").read_text()


def test_shards_are_one_subset_and_must_all_be_there(work, tmp_path):
    for split, pairs in (("train", PAIRS), ("validation", PAIRS[::-1])):
        for number, pair in enumerate(pairs):
            work.write(f"{split}-0000{number}-of-00002.parquet", hugging_face([pair]))
    work.run("train", "--validpref", "validation")
    assert (work.pairs(), work.pairs("valid")) == (PAIRS, PAIRS[::-1])
    (tmp_path / "train-00001-of-00002.parquet").unlink()
    assert "not the 2 of a set" in work.run("train", status=2)


def test_parquet_comes_through_a_pipe_and_names_its_package(work, monkeypatch):
    words = [
        "preprocess",
        "-s",
        "en",
        "-t",
        "de",
        "--trainpref",
        "-",
        "--corpus-format",
        "parquet",
        "--destdir",
    ]
    content = hugging_face(PAIRS)
    seqtrain(*words, "piped", stdin=content)
    assert "de: 'z ö'" in Path("piped/report.txt").read_text("utf-8")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in seqtrain(*words, "b", stdin=content, status=2).err


@pytest.mark.parametrize(
    ("write", "inline", "expected"),
    [
        (tmx, 'First line<ph type="lb"/>second line', "First line second line"),
        (tmx, "One.<ph>&lt;BR /&gt;</ph><ph>\\line </ph>Two", "One. Two"),
        (tmx, "One<ept>&lt;/li&gt;</ept><bpt>&lt;li&gt;</bpt>Two", "One Two"),
        (tmx, 'One <ph type="lb"/>two<ph type="lb"/>', "One two"),
        (tmx, 'one<ph x="1"/>two<ph x="2"/>, 你<ph x="3"/>好', "one two, 你好"),
        (tmx, "<bpt>&lt;b&gt;</bpt>W<ept>&lt;/b&gt;</ept>ord<ph>{1}<sub>n</sub></ph>s", "Words"),
        (tmx, "R<ph>&amp;amp;</ph>D <![CDATA[<tu>]]>", "R&D <tu>"),
        (xliff_1, '<g id="1">W</g>ord<x id="2" ctype="lb"/>two<bx id="3"/>s', "Word twos"),
        (xliff_1, 'one<x id="1" equiv-text="&#10;"/><mrk mtype="term">two</mrk>', "one two"),
        (xliff_2, '<pc id="1">W</pc>ord<ph id="2" type="fmt" subType="xlf:lb"/>b', "Word b"),
        (xliff_2, 'a<sc id="1"/>b<ec startRef="1"/><cp hex="000B"/>c', "ab\vc"),
        (
            lambda u: xliff_2(u, '<originalData><data id="d">&lt;br/></data></originalData>'),
            'a<ph id="1" type="fmt" dataRef="d"/>b',
            "a b",
        ),
    ],
)
def test_inline_codes_neither_join_nor_split_words(work, write, inline, expected):
    assert read(work.write("c.xml", write([(inline, "x")]))) == [(expected, "x")]


@pytest.mark.parametrize(
    "names",
    [("t-src.en.sgm", "t-ref.de.sgm"), ("t-ref.en.sgm", "t-src.de.sgm"), ("t.en", "t.de")],
)
def test_sgml_gives_only_its_segments(work, names):
    work.write(names[0], sgml("src", ref=["AT&T &amp; 1 < 2 <unk> &copy=", " c\nd "]))
    loud = sgml("ref", ref=TARGETS).replace("seg", "SEG").replace('"1"', "1").replace("\n", "\r\n")
    work.write(names[1], loud)
    assert read("t") == [("AT&T & 1 < 2 <unk> &copy=", "x y"), ("c d", "z ö")]


def test_the_flag_tells_markup_from_text(work):
    markup_first = ['<seg id="1">a</seg>', "b"]
    assert read(work.paired(markup_first, TARGETS), corpus_format="paired")[0][0] == markup_first[0]
    work.paired(*(["<p>", f"<seg>{word}</seg>"] for word in "ax"))
    assert read("c", corpus_format="sgml") == [("a", "x")]


@pytest.mark.parametrize("name", ["de-en.txt.zip", "flat.parquet", "matches.xml", "all.xml"])
def test_a_source_needs_no_target_language(work, name):
    words = ["--only-source", "-s", "en", "--trainpref", work.write(name, VARIANTS[name]())]
    said = seqtrain("preprocess", *words, "--destdir", "out")
    assert "train: 2 sentences" in said.out + said.err and "en: 'a b'" in said.out + said.err


def test_sgml_is_aligned_by_its_ids(work):
    work.write("t.en.xml", f'<?xml version="1.0"?>\n<mteval>\n{sgml("src", ref=SOURCES)}</mteval>')
    swapped = sgml("ref", ref=TARGETS).splitlines()
    swapped[3:5] = swapped[4], swapped[3]
    work.write("t.de.xml", lines(swapped))
    assert read("t") == PAIRS
    work.write("t.de.xml", lines(swapped[:4]))
    assert "t.de.xml, line 4: the set of documents is not closed" in work.run("t", status=2)
    work.write("t.de.xml", lines([*swapped[:4], *swapped[5:]]))
    assert "t.en.xml has 2 segments, but t.de.xml has 1" in work.run("t", status=2)


def test_a_test_set_names_its_reference_and_serves_both_directions(work):
    name = work.write("t.xml", VARIANTS["all.xml"]())
    said = work.run(name)
    assert "de from the reference 'A' (FILE#NAME would choose 'B')" in said
    assert "test suites, or without a reference: 2, left out" in said
    assert read(f"{name}#B") == [("a b", "q"), ("c", "r")]
    assert read(name, "de", "en") == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("write", [tmx, xliff_1, xliff_2, wmt_pairs])
def test_xml_is_read_alike_wherever_its_chunks_end(work, monkeypatch, write):
    name = work.write("c.xml", write(PAIRS * 60))
    monkeypatch.setattr(text, "_CHUNK_BYTES", 37)
    assert read(name) == PAIRS * 60


REPEATED = "a" * 100_000
BOMBS = {
    "c.tsv.xz": lambda: lzma.compress(b"a\tx\n" * 1_000_000, preset=1),
    "c.zip": lambda: opus([(REPEATED, REPEATED)] * 30),
    "c.xlsx": lambda: edited(workbook(S=PAIRS), b"<sheetData>", b"<sheetData>" + b" " * 9_000_000),
    "c.parquet": lambda: parquet([{"en": REPEATED, "de": "x"}] * 200),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_that_expands_without_bound_is_refused(work, monkeypatch, name):
    monkeypatch.setattr(text, "_ALWAYS_ALLOWED_BYTES", 1 << 16)
    said = work.run(work.write(name, BOMBS[name]()), "--remove", "malformed", status=2)
    assert "limit of 500 times their size" in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '<!DOCTYPE xliff [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]>' + xliff_2([("&b;", "x")]),
            "&a;",
        ),
        (xliff_2([("<pc>" * 300 + "</pc>" * 300, "x")]), "over a limit of the XML parser"),
        (xliff_2([("<ph/>" * 200_000, "x")]), "no <trans-unit> ends within the limit"),
        (f'<xliff a="{"b" * 900_000}"/>', "no <trans-unit> ends within the limit"),
    ],
    ids=["entities", "depth", "record", "tag"],
)
def test_xml_has_limits(work, monkeypatch, content, message):
    monkeypatch.setattr(markup, "MAX_RECORD_BYTES", 300_000)
    assert message in work.run(work.write("c.xlf", content), status=2)


@pytest.mark.parametrize(
    ("doctype", "message"),
    [
        ('<!DOCTYPE tmx SYSTEM "words.dtd">', "line 3: this is not well-formed XML: Entity 'word'"),
        ('<!DOCTYPE tmx [<!ENTITY word SYSTEM "word.txt">]>', "declares the entity &word;"),
    ],
)
def test_xml_opens_no_other_file(work, doctype, message):
    """Both files are broken, so opening either would give another message."""
    work.write("words.dtd", '<!ENTITY word "private"> <broken')
    work.write("word.txt", "private <broken")
    content = tmx([("&word;", "x")]).replace('<!DOCTYPE tmx SYSTEM "tmx14.dtd">', doctype)
    assert message in work.run(work.write("c.tmx", content), status=2)


def test_xml_that_was_read_is_freed(work, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_BYTES", 1000)
    content = "<xliff>" + "<group><unit/></group>" * 5000 + "</xliff>"
    document, context = Document(work.write("c.xlf", content)), ReadContext(CorpusOptions(), "", "")
    units = markup.read_elements(document, context, "xliff", ["unit"])
    sizes = [len(unit.getroottree().getroot()) for unit in units]
    assert len(sizes) == 5000 and max(sizes) < 500


def test_xliff_between_two_regions_is_read_in_the_direction_asked_for(work):
    name = work.write("c.xlf", xliff_1(PAIRS, 'source-language="pt-PT" target-language="pt-BR"'))
    assert read(name, "pt-BR", "pt-PT") == [pair[::-1] for pair in PAIRS]
    assert read(work.write("c.xlf", xliff_2(PAIRS)), "en-GB", "de-AT") == PAIRS


def test_a_unit_without_a_source_is_a_blank_on_its_line(work):
    content = xliff_2([*PAIRS, "<target>q</target>"]).replace("<unit", "\n" * 30_000 + "<unit")
    work.run(work.write("c.xlf", content), "--remove", "blank")
    assert work.pairs() == PAIRS
    assert "blank\tc.xlf\t90005\t\tq" in (work.last / "removed.tsv").read_text()


def test_a_sheet_cannot_claim_rows_without_end(work, monkeypatch):
    monkeypatch.setattr("seqtrain.corpus.formats.xlsx._MAX_ROWS", 1000)
    endless = edited(workbook(S=PAIRS), b'<row r="2"', b'<row r="999999999999"')
    assert "more than 1,000 rows" in work.run(work.write("c.xlsx", endless), status=2)


def test_every_kind_of_input_may_be_a_url(work, monkeypatch, tmp_path):
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    base, store = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    contents = {
        "p.en.gz": gzip.compress(lines(SOURCES).encode()),
        "p.de": lines(TARGETS).encode(),
        "t.tsv": lines(map("\t".join, PAIRS)).encode(),
        "s-00000-of-00001.parquet": hugging_face(PAIRS),
        **{name: write(PAIRS) for name, write in BINARY.items()},
    }
    store.pipe({f"{base}/{name}": content for name, content in contents.items()})
    names = ["p", "t.tsv", "s", "c.zip", "c.parquet", "c.xlsx#Sheet"]
    said = work.run(",".join(f"{base}/{name}" for name in names))
    assert work.pairs() == PAIRS * len(names)
    assert f"from {base}/p.en.gz, {base}/t.tsv" in said
    assert f"{base}/typo.en: there is no such file" in work.run(f"{base}/typo", status=2)
    assert read(f"file://{tmp_path}/{work.paired(SOURCES, TARGETS)}") == PAIRS
