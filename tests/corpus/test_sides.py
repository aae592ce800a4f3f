"""`translate`, `interactive`, `score` and `train` read only the sentences of any file."""

import json
import re

import fsspec
import pytest
import sacrebleu
from sacrebleu.dataset.wmt_xml import WMTXMLDataset

from seqtrain.corpus.sides import TextReader, read_sources
from seqtrain.errors import InputError
from tests.stored.test_version_1 import CHECKPOINT
from tests.support.commands import TINY, record, seqtrain
from tests.support.formats import (
    hugging_face,
    lines,
    opus,
    sgml,
    tmx,
    wmt,
    wmt_doc,
    wmt_pairs,
    workbook,
    xliff_2,
)

SOURCES = ["the dog runs to the big house", "a cat sleeps on the old bed"]
FIRST = ["der Hund rennt zum großen Haus", "eine Katze schläft auf dem alten Bett"]
SECOND = ["der Hund läuft zu dem großen Haus", "eine Katze ruht auf dem alten Bett"]
SYSTEM = ["der Hund läuft zum großen Haus", "eine Katze schläft auf dem Bett"]
PAIRS = list(zip(SOURCES, FIRST, strict=True))
TEST_SET = wmt(
    wmt_doc(["a suite"], systems={"S": ["q"], "T": ["r"]}, attributes='testsuite="t"'),
    wmt_doc(SOURCES, {"A": FIRST, "B": SECOND}, {"S": SYSTEM, "T": SOURCES}),
)
WRITERS = {
    "c.zip": opus,
    "c.parquet": hugging_face,
    "c.xlsx": lambda pairs: workbook(S=[("en", "de"), *pairs]),
    "c.tsv": lambda pairs: lines(map("\t".join, pairs)),
    "c.csv": lambda pairs: lines(map(";".join, [("Source", "Target"), *pairs])),
    "c.jsonl": lambda pairs: lines(json.dumps({"en": s, "de": t}) for s, t in pairs),
    "c.tmx": tmx,
    "c.xlf": xliff_2,
    "c.xml": wmt_pairs,
}


def bleu(*words, **options):
    rows = map(json.loads, seqtrain("score", "--json", *words, **options).out.splitlines())
    return {row["system"]: row["score"] for row in rows if row["metric"] == "BLEU"}


def read_texts(path, role, language):
    return TextReader(language).read(path, role)


def expected(system, *references):
    return pytest.approx(sacrebleu.corpus_bleu(system, references).score)


@pytest.mark.parametrize("name", WRITERS)
def test_either_side_of_any_format(work, name):
    work.write(name, WRITERS[name](PAIRS))
    assert list(read_sources(name, "en", "de")) == SOURCES
    assert read_texts(name, "target", "de") == {name: FIRST}
    assert read_texts(work.write("other", "a\n"), "system", "de") == {"other": ["a"]}


@pytest.mark.parametrize(
    ("name", "part"), [("c.xlsx", "en"), ("c.parquet", "en"), ("c.tsv", "1"), ("c.tmx", "en-US")]
)
def test_a_column_may_be_named_after_the_file(work, name, part):
    work.write(name, WRITERS[name](PAIRS))
    assert list(read_texts(f"{name}#{part}", "target", None).values()) == [SOURCES]


def test_a_side_that_a_unit_lacks_is_a_blank_line(work):
    name = work.write("c.tmx", tmx([PAIRS[0], ("alone",), PAIRS[1]]))
    assert list(read_sources(name, "en", "de")) == [SOURCES[0], "alone", SOURCES[1]]
    assert read_texts(name, "target", "de")[name] == [FIRST[0], "", FIRST[1]]
    with pytest.raises(InputError, match="the languages here are 'DE', 'en-US'"):
        read_texts(name, "target", None)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.txt", "a\tb"),
        ("a.csv", "Hello, world"),
        ("a.tsv", "no tab"),
        ("a#1", '{"en": "a"}'),
        ("a.xml", "<b>bold</b> text"),
        ("a", "<doc> is a tag"),
    ],
)
def test_plain_text_stays_whole(work, name, line):
    assert list(read_sources(work.write(name, f"{line}\n\n"), "en", "de")) == [line, ""]


def test_markup_earns_no_bleu(work):
    reference = work.write("t-ref.de.sgm", sgml("ref", ref=FIRST))
    assert bleu("-r", reference, "-s", work.write("s", sgml("tst", S=SOURCES))) == {"s": 0}
    piped = sgml("tst", S=SYSTEM).encode()
    assert bleu("-r", reference, stdin=piped) == {"-": expected(SYSTEM, FIRST)}
    both = work.write("both.sgm", sgml("ref", A=FIRST, B=SECOND))
    assert bleu("-r", both, stdin=piped) == {"-": expected(SYSTEM, FIRST, SECOND)}


def documents(kind, texts, order):
    """A test set with a document for each text."""
    if kind == "xml":
        docs = (wmt_doc(["-"], {"A": [texts[n]]}, {"S": [texts[n]]}) for n in order)
        return wmt(*(doc.replace('"d"', f'"d{n}"') for n, doc in zip(order, docs, strict=True)))
    docs = (f'<doc docid="d{n}"><seg id="1">{texts[n]}</seg></doc>' for n in order)
    return f"<tstset>\n{lines(docs)}</tstset>\n"


@pytest.mark.parametrize(("ref", "sys"), [("sgm", "sgm"), ("xml", "xml"), ("xml", "sgm")])
def test_test_sets_are_scored_by_id_whatever_the_order_of_their_documents(work, ref, sys):
    first = work.write("first", documents(ref, FIRST, [0, 1]))
    second = work.write("second", documents(ref, SECOND, [1, 0]))
    system = work.write("s", documents(sys, SYSTEM, [1, 0]))
    assert bleu("-r", first, second, "-s", system) == {"s": expected(SYSTEM, FIRST, SECOND)}


def test_segments_with_other_ids_go_by_position_with_a_warning(work):
    reference = work.write("t-src.en.sgm", documents("sgm", FIRST, [0, 1]))
    system = work.write("t-ref.de.sgm", documents("sgm", ["", "", *SYSTEM], [2, 3]))
    assert bleu("-r", reference, "-s", system) == {system: expected(SYSTEM, FIRST)}
    for said in (seqtrain("score", "-r", reference, "-s", system).err, work.run("t")):
        assert f"{system}: its segments have other ids" in said


def test_segments_that_position_would_pair_against_their_ids_are_refused(work):
    reference = work.write("t-src.en.sgm", documents("sgm", FIRST, [0, 1]))
    system = work.write("t-ref.de.sgm", documents("sgm", ["", *SYSTEM], [1, 2]))
    scored = seqtrain("score", "-r", reference, "-s", system, status=2).err
    for said in (scored, work.run("t", status=2)):
        assert "segment 1 of 'd1' is in another place" in said


@pytest.mark.parametrize("content", ["id,words\n1,a dog\n", "a;x\nb;y\n", 'Hi\n"Well, no"\n'])
def test_a_table_is_never_translated_as_whole_lines(work, content):
    name = work.write("c.csv", content)
    with pytest.raises(InputError, match="FILE#1"):
        list(read_sources(name, "en", "de"))
    assert not {'"', ";"} & set("".join(read_sources(f"{name}#1", "en", "de")))


@pytest.mark.parametrize(("name", "mark"), [("c.csv", ";"), ("c.tsv", "\t")])
def test_a_header_is_found_below_titles(work, name, mark):
    work.write(name, lines(["# Exported", "", *map(mark.join, [("en", "de"), *PAIRS])]))
    assert list(read_sources(name, "en", "de")) == SOURCES


def test_a_test_set_gives_all_its_references_and_systems(work):
    name = work.write("t.xml", TEST_SET)
    theirs = WMTXMLDataset._unwrap_wmt21_or_later(name)
    assert list(read_sources(name, "en", "de")) == theirs["src"]
    assert bleu("-r", name, "-s", name, "--resamples", 100) == {
        f"t.xml#{system}": expected(theirs[system], theirs["ref:A"], theirs["ref:B"])
        for system in "ST"
    }
    assert bleu("-r", "t.xml#B", "-s", "t.xml#S") == {"t.xml#S": expected(SYSTEM, SECOND)}
    said = seqtrain("score", "-r", name, "-s", name, "--sentence-bleu", status=2).err
    assert "'t.xml#S'" in said
    assert "the reference 'A' in de" in seqtrain("score", "-r", "t.xml#C", status=2).err


def test_a_reference_that_lacks_segments_is_left_out(work):
    name = work.write("t.xml", wmt(wmt_doc(SOURCES, {"A": [SECOND[0], ""], "B": FIRST})))
    assert bleu("-r", name, stdin=lines(SYSTEM).encode()) == {"-": expected(SYSTEM, FIRST)}
    assert "lack segments: 'A'" in work.run(name)


def test_the_output_column_is_scored_and_not_the_reference_beside_it(work):
    rows = [("source", "reference", "prediction"), *zip(SOURCES, FIRST, SYSTEM, strict=True)]
    name = work.write("r.csv", lines(map(",".join, rows)))
    assert bleu("-r", name, "-s", name) == {name: expected(SYSTEM, FIRST)}
    name = work.write("o.jsonl", lines(json.dumps({"line": 1, "text": text}) for text in SYSTEM))
    assert bleu("-r", "r.csv", "-s", name) == {name: expected(SYSTEM, FIRST)}


def test_only_segments_are_translated(work, monkeypatch, tmp_path):
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    url = f"memory://{tmp_path.name}/t.xml"
    fsspec.filesystem("memory").pipe(url, TEST_SET.encode())
    model = ["--path", CHECKPOINT, "--beam", 1]
    plain = seqtrain("translate", *model, stdin=lines(SOURCES).encode()).out
    assert seqtrain("translate", *model, "-i", url).out == plain
    piped = sgml("src", ref=SOURCES).encode()
    assert seqtrain("translate", *model, stdin=piped).out == plain
    assert re.findall(r"^S-(\d+)", seqtrain("interactive", *model, stdin=piped).out, re.M) == [
        "0",
        "1",
    ]
    assert bleu("-r", url, stdin=lines(SYSTEM).encode()) == {"-": expected(SYSTEM, FIRST, SECOND)}


def test_train_takes_a_url_and_a_test_set(work, monkeypatch, tmp_path):
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    url = f"memory://{tmp_path.name}/c.zip"
    fsspec.filesystem("memory").pipe(url, opus(PAIRS))
    work.write("t.xml", TEST_SET)
    work.paired(SOURCES, FIRST)

    def loss(train, valid, folder):
        flags = [
            "-s",
            "en",
            "-t",
            "de",
            "--max-update",
            1,
            "--max-tokens",
            64,
            "--save-dir",
            folder,
        ]
        flags += ["--keep", "overlap"]  # It validates on the training text.
        seqtrain("train", *TINY, *flags, "--trainpref", train, "--validpref", valid)
        return record(folder, "valid")[-1]["loss"]

    assert loss(url, "t.xml#A", "a") == loss("c", "c", "plain") != loss(url, "t.xml#B", "b")
