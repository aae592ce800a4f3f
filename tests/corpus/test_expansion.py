"""The size limit counts the text that comes out, however a format repeats it."""

import gzip
import io
import zipfile

import pyarrow as pa
import pytest

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats import parquet as parquet_reader
from seqtrain.corpus.formats import xlsx
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError
from seqtrain.io import text
from tests.support.formats import archive, parquet, read, tmx, wmt_pairs, workbook, xliff_1, xliff_2

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
STRINGS = (
    b'<Override PartName="/xl/sharedStrings.xml" ContentType="application/vnd.openxmlformats-'
    b'officedocument.spreadsheetml.sharedStrings+xml"/></Types>'
)
LONG = "a" * 30_000
PAIR = '<c t="s"><v>0</v></c><c t="s"><v>1</v></c>'


def shared_strings(rows, strings, prolog="", sheets=1):
    """A workbook as Excel writes it, whose cells refer to a table of strings."""
    book = workbook(**{f"S{number}": [] for number in range(sheets)})
    with zipfile.ZipFile(io.BytesIO(book)) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members["[Content_Types].xml"] = members["[Content_Types].xml"].replace(b"</Types>", STRINGS)
    items = "".join(f"<si><t>{string}</t></si>" for string in strings)
    members["xl/sharedStrings.xml"] = f"{prolog}<sst {MAIN}>{items}</sst>"
    for number in range(1, sheets + 1):
        sheet = f"<worksheet {MAIN}><sheetData>{rows}</sheetData></worksheet>"
        members[f"xl/worksheets/sheet{number}.xml"] = sheet
    return archive(members)


def repeated(count, value=LONG):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), pa.array([value]))


def table(schema=True, **columns):
    return parquet(pa.table(columns), compression="zstd", store_schema=schema)


def long_list(count, value=LONG):
    lists = [pa.ListArray.from_arrays([0, count], repeated(count, s)) for s in ("en", value)]
    return pa.StructArray.from_arrays(lists, ["language", "translation"])


def nested(opening, closing):
    return "".join(opening.format(number) for number in range(100)) + LONG + closing * 100


def packed(content):
    return gzip.compress(content.encode() if isinstance(content, str) else content)


MEMBER = packed("a\tx\n" * 15_000)
BOMBS = {
    "shared.xlsx": lambda: shared_strings(f"<row>{PAIR}</row>" * 200, [LONG, "x"]),
    "spaces.xlsx": lambda: shared_strings(f"<row>{PAIR}</row>" * 200, [" " * 30_000, " "]),
    "wide.xlsx": lambda: shared_strings(f"<row>{PAIR * 200}</row>", [LONG, "x"]),
    "sheets.xlsx": lambda: shared_strings(f"<row>{PAIR}</row>" * 30, [LONG, "x"], sheets=8),
    "dictionary.parquet": lambda: table(en=repeated(200), de=repeated(200, "x")),
    "struct.parquet": lambda: table(
        translation=pa.StructArray.from_arrays([repeated(200)] * 2, ["en", "de"])
    ),
    "list.parquet": lambda: table(False, translation=long_list(50_000)),
    "nulls.parquet": lambda: table(
        en=pa.nulls(10**6, pa.string()), de=pa.nulls(10**6, pa.string())
    ),
    "nested.tmx.gz": lambda: packed(tmx([(nested("<seg>", "</seg>"), "x")])),
    "nested.xml.gz": lambda: packed(wmt_pairs([(nested('<seg id="n{}">', "</seg>"), "x")])),
    "nested.xlf.gz": lambda: packed(
        xliff_1(["<seg-source>" + nested('<mrk mtype="seg" mid="{}">', "</mrk>") + "</seg-source>"])
    ),
    "members.zip.gz": lambda: packed(archive({f"{n}.tsv.gz": MEMBER for n in range(20)})),
    "layers.zip.gz": lambda: packed(archive({f"{n}.tsv": "a\tx\n" * 15_000 for n in range(20)})),
}


@pytest.mark.parametrize("name", BOMBS)
def test_s82_the_limit_counts_the_text_that_comes_out(work, monkeypatch, name):
    monkeypatch.setattr(text, "_ALWAYS_ALLOWED_BYTES", 1 << 16)
    part = "#*" if name.endswith((".zip.gz", ".xlsx")) else ""
    with pytest.raises(InputError, match=f"^{name}.*limit of 500 times their size"):
        read(work.write(name, BOMBS[name]()) + part)


def test_s82_no_batch_of_parquet_is_far_over_the_limit(work, monkeypatch):
    sizes, measure = [], parquet_reader._unpacked_bytes
    monkeypatch.setattr(text, "_ALWAYS_ALLOWED_BYTES", 1 << 16)
    monkeypatch.setattr(parquet_reader, "_BATCH_BYTES", 1 << 16)
    monkeypatch.setattr(
        parquet_reader, "_unpacked_bytes", lambda a: sizes.append(a.nbytes) or measure(a)
    )
    content = table(False, en=repeated(500), de=repeated(500, "x"))
    with pytest.raises(InputError, match="limit of 500"):
        read(work.write("c.parquet", content))
    assert max(sizes) < 1000 * len(content)


def test_s82_a_workbook_may_declare_no_entity(work):
    prolog = f'<!--{" " * 9000}--><!DOCTYPE sst [<!ENTITY a "b">]>'
    with pytest.raises(InputError, match="DOCTYPE"):
        read(work.write("c.xlsx", shared_strings(f"<row>{PAIR}</row>", ["&a;", "x"], prolog)))


def test_s82_a_code_that_many_places_refer_to_gives_no_text(work):
    data = f'<originalData><data id="d">&amp;{LONG};</data></originalData>'
    content = xliff_2([("a " + '<ph dataRef="d"/>' * 100 + "b", "x")], data)
    assert read(work.write("c.xlf", content)) == [("a b", "x")]


def test_s82_a_sheet_gives_only_the_cells_that_it_has(work):
    rows = (
        f'<row r="1">{PAIR}<c r="XFD1" s="0"/></row>'
        f'<row r="2">{PAIR}<c r="XFD2" t="s"><v>2</v></c></row>'
        '<row r="1048576"><c r="XFD1048576"/></row>'
    )
    name = work.write("c.xlsx", shared_strings(rows, ["a", "x", " "]))
    found = xlsx.read_sheet(Document(name, part="S0"), ReadContext(CorpusOptions(), "en", "de"))
    assert list(found) == [(1, ["a", "x"]), (2, ["a", "x"]), (1048576, [])]
    assert read(name) == [("a", "x")] * 2
