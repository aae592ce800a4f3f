"""Names of corpora: web addresses, patterns in archives, folders, and LANGUAGE=FILE."""

import gzip
import json
import lzma
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from seqtrain.corpus.names import language_in_name
from seqtrain.corpus.sides import TextReader, read_sources
from seqtrain.errors import InputError
from seqtrain.io import text
from tests.support.commands import TINY, record, seqtrain
from tests.support.formats import (
    archive,
    hugging_face,
    lines,
    opus,
    parquet,
    read,
    sgml,
    tmx,
    wmt_pairs,
    workbook,
)

PAIRS = [("a b", "x y"), ("c", "z ö")]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
ROWS = [{"en": source, "de": target} for source, target in PAIRS]
TRAIN = ["train", *TINY, "-s", "en", "-t", "de", "--max-update", 1, "--max-tokens", 64]


def tsv(pairs):
    return lines(map("\t".join, pairs))


TABLES = {
    "c.tsv": lambda: tsv(PAIRS),
    "c.csv.gz": lambda: gzip.compress(lines(map(",".join, [("en", "de"), *PAIRS])).encode()),
    "c.json": lambda: json.dumps(ROWS),
    "c.parquet": lambda: hugging_face(PAIRS),
    "c.xlsx": lambda: workbook(S=[("en", "de"), *PAIRS]),
    "c.tmx": lambda: tmx(PAIRS),
    "c.xml": lambda: wmt_pairs(PAIRS),
    "c.zip": lambda: opus(PAIRS),
}


class Files(SimpleHTTPRequestHandler):
    """Serves the working directory, whatever the query. Every path under /any is the file `any`."""

    def translate_path(self, path):
        path = path.removeprefix("/get.php?file=")
        return super().translate_path("/any" if path.startswith("/any") else path)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(work, monkeypatch, tmp_path):
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def directions(*words):
    flags = ["--lang-pairs", "en-de", "--destdir", "several", "--trainpref", *words]
    said = seqtrain("preprocess", *flags)
    return said.out + said.err


@pytest.mark.parametrize("name", TABLES)
def test_s73_a_url_with_a_query_names_its_table(work, web, name):
    url = f"{web}/{work.write(name, TABLES[name]())}?download=true"
    assert read(url) == PAIRS
    assert list(read_sources(url, "en", "de")) == SOURCES
    assert TextReader("de").read(url, "target") == {url: TARGETS}


def test_s73_a_fragment_names_a_part_or_nothing(work, web):
    work.write("c.tsv", tsv(PAIRS))
    work.write("c.zip", archive({"a.tsv": tsv(PAIRS[:1]), "b.tsv": tsv(PAIRS[1:])}))
    for name in ("c.tsv#L1", "c.tsv?a=b#", "c.zip#*", "c.zip?a=b#*"):
        assert read(f"{web}/{name}") == PAIRS
    assert read(f"{web}/c.zip?a=b#b.tsv") == PAIRS[1:]
    assert list(read_sources(f"{web}/c.tsv?a=b#2", "en", "de")) == TARGETS


def test_s73_a_prefix_gets_the_language_before_its_query(work, web):
    work.write("p.en.gz", gzip.compress(lines(SOURCES).encode()))
    work.write("p.de", lines(TARGETS))
    work.write("t-src.en.sgm", sgml("src", ref=SOURCES))
    work.write("t-ref.de.sgm", sgml("ref", ref=TARGETS))
    assert read(f"{web}/p?a=b") == read(f"{web}/p#top") == read(f"{web}/t?a=b") == PAIRS
    assert read(f"{web}/get.php?file={work.paired(SOURCES, TARGETS, 'm.en-de')}") == PAIRS
    assert "2 pairs" in directions(f"{web}/m?a=b")
    assert language_in_name(f"{web}/test.zh?v=1.2") == "zh"


def test_s73_a_query_hides_no_later_name(work, web):
    url = f"{web}/{work.write('c.tsv', tsv(PAIRS))}?a=1,2"
    work.run(f"{url},{web}/c.tsv?a=1,c.tsv")
    assert work.pairs() == PAIRS * 3


def test_s73_a_server_that_answers_any_name_trains_no_copier(work, web):
    work.write("any", tsv(PAIRS))
    assert read(f"{web}/any.tsv?a=b") == PAIRS
    assert "learn only to copy" in work.run(f"{web}/any?a=b", status=2)
    assert read(f"{web}/any?a=b", corpus_format="tsv") == PAIRS


def test_s73_train_refuses_two_sides_with_the_same_text(work):
    words = [*TRAIN, "--data-cache", "cache", "--disable-validation", "--trainpref"]
    words.append(work.paired(SOURCES, SOURCES))
    assert "c.en: it has the same text as c.de" in seqtrain(*words, status=2).err
    seqtrain(*words, "--corpus-format", "paired")
    assert "c.en: it has the same text as c.de" in work.run("c")
    assert "learn only to copy" in work.run("en=c.en,de=c.en", status=2)


def test_s74_a_pattern_reads_every_member_that_it_matches(work):
    writers = {
        "news.tsv": tsv,
        "licenses.tsv": tsv,
        "law.tsv.gz": lambda pairs: gzip.compress(tsv(pairs).encode()),
        "./README.tsv": tsv,
        ".old/a.TSV": tsv,
        "license_terms.txt": tsv,
        "web.txt": tsv,
        "art.txt": tsv,
        "bare": tsv,
        "test.xml": wmt_pairs,
        "memory.tmx.xz": lambda pairs: lzma.compress(tmx(pairs).encode()),
        "book.xlsx": lambda pairs: workbook(S=pairs),
        "copying.en.gz": lambda pairs: gzip.compress(pairs[0][0].encode()),
        "t-src.en.sgm": lambda pairs: sgml("src", ref=[pairs[0][0]]),
        "dev/eng_Latn.dev": lambda pairs: pairs[0][0],
    }
    members = {name: write([(f"in {name}", "x y")]) for name, write in writers.items()}
    members |= {"copying.de": "x y", "dev/deu_Latn.dev": "x y"}
    members["t-ref.de.sgm"] = sgml("ref", ref=["x y"])
    name = work.write("mixed.zip", archive(members))
    assert sorted(read(f"{name}#*")) == sorted((f"in {member}", "x y") for member in writers)
    assert read(f"{name}#l*.tsv*") == [("in law.tsv.gz", "x y"), ("in licenses.tsv", "x y")]


def test_s74_what_a_pattern_does_not_read_is_named(work):
    members = {"c.en": "a", "c.de": "x", "c.ids": "1", "README": "Hi", "f.en": "b", "f.fr": "y"}
    said = work.run(work.write("c.zip", archive(members)) + "#*")
    assert "(4) are left out: 'README', 'c.ids', 'f.en', 'f.fr'" in said
    for member in ("law.en", "notes.txt", "app.po"):
        said = work.run(work.write("c.zip", archive({**members, member: "Hi"})) + "#*", status=2)
        assert f"c.zip#{member}: " in said and "#* matches this member" in said
    said = work.run(work.write("c.zip", archive({"a.tsv": tsv(PAIRS), "b.txt": tsv(PAIRS)})))
    assert "are left out: 'b.txt'" in said


def test_s74_a_pattern_under_lang_pairs(work):
    members = {"a.en-de.en": "a", "a.en-de.de": "x", "b.tmx": tmx(PAIRS), "c.tsv": tsv(PAIRS)}
    said = directions(work.write("c.zip", archive(members)) + "#*")
    assert "3 pairs" in said and "are left out: c.zip#c.tsv" in said


def test_s74_a_name_after_a_pattern_is_read_too(work):
    work.write("c.zip", archive({"a.tsv": tsv(PAIRS)}))
    work.run("c.zip#*," + work.paired(SOURCES, TARGETS))
    assert work.pairs() == PAIRS * 2


def flores(work, suffix=".dev", write=lines):
    Path("dev").mkdir()
    for language, texts in (("eng", SOURCES), ("deu", TARGETS), ("fra", ["q", "r"])):
        work.write(f"dev/{language}_Latn{suffix}", write(texts))


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".dev", lines),
        (".jsonl", lambda texts: lines(json.dumps({"id": 1, "text": s}) for s in texts)),
        (".parquet", lambda texts: parquet([{"id": 1, "text": s} for s in texts])),
    ],
)
def test_s75_a_folder_of_flores(work, suffix, write):
    flores(work, suffix, write)
    assert read("dev") == read("dev/", "eng_Latn", "deu_Latn") == PAIRS
    assert read(f"en=dev/eng_Latn{suffix},de=dev/deu_Latn{suffix}") == PAIRS
    assert list(read_sources(f"dev/eng_Latn{suffix}", "en", "de")) == SOURCES


def test_s75_flores_by_url_and_what_its_names_leave_open(work, web):
    flores(work)
    assert read(f"{web}/dev?a=b", "eng_Latn", "deu_Latn") == PAIRS
    assert language_in_name("dev/zho_Hans.dev") == "zho_Hans"
    with pytest.raises(InputError, match="has no file named for sv"):
        read("dev", "en", "sv")
    work.write("dev/eng_Latn.devtest", "other\n")
    assert "several files here are named for en" in work.run("dev", status=2)


def test_s75_two_files_of_any_names(work):
    source, target = work.write("a, b.txt", lines(SOURCES)), work.write("u", lines(TARGETS))
    work.write("c.zip", archive({"one": lines(SOURCES), "two": lines(TARGETS)}))
    two = [f"de={target}", f"en={source}"]
    more = ["c", "en=c.zip#one,de=c.zip#two"]
    work.paired(SOURCES, TARGETS)
    work.run(None, "--trainpref", *two, *two, *more, "--validpref", *two)
    assert (work.pairs(), work.pairs("valid")) == (PAIRS * 4, PAIRS)
    assert "2 pairs" in directions(*two, "fr=u")
    Path("en=x").mkdir()
    assert read(work.paired(SOURCES, TARGETS, "en=x/c")) == PAIRS


@pytest.mark.parametrize(
    "words",
    [
        ["a.txt", "b.txt"],
        ["a.txt,b.txt"],
        ["a.txt:b.txt"],
        ["en=a.txt"],
        ["en=a.txt", "fr=b.txt"],
        ["src=a.txt", "tgt=b.txt"],
        ["c.en", "c.de"],
        ["dev/eng_Latn.dev", "dev/deu_Latn.dev"],
    ],
)
def test_s75_a_near_miss_is_told_how_to_name_two_files(work, words):
    flores(work)
    work.paired(SOURCES, TARGETS)
    for name in ("a.txt", "b.txt"):
        work.write(name, lines(SOURCES))
    assert "en=FILE de=FILE" in work.run(None, "--trainpref", *words, status=2)


@pytest.mark.parametrize("name", ["c.json", "download"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("items", [ROWS, PAIRS, [{"translation": row} for row in ROWS]])
def test_s75_one_json_array(work, monkeypatch, name, indent, items):
    monkeypatch.setattr(text, "_CHUNK_BYTES", 37)
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100)
    content = json.dumps(items * 20, indent=indent, ensure_ascii=False)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(work.write(name, content.encode(encoding))) == PAIRS * 20
    if indent or name == "c.json":
        assert list(read_sources(name, "en", "de")) == SOURCES * 20


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ('{"en": "b"}\n]', "line 3: the keys ('en')"),
        ('{"en": "b",\n"de" "y"}]', "line 4: this is not JSON"),
        ('["b", "y"]\n', "line 4: this is not JSON: expected , or ], found the end"),
        ('["b", "y"]] more', "line 3: this is not JSON"),
        ("[" * 200_000, "line 3: this is not JSON"),
    ],
    ids=["keys", "syntax", "cut", "more", "deep"],
)
def test_s75_a_broken_array_is_named_with_its_line(work, rest, message):
    assert message in work.run(work.write("c.json", f'[\n["a", "x"],\n{rest}'), status=2)


def test_s75_train_reads_them_as_it_reads_a_prefix(work):
    flores(work)
    work.write("c.json", json.dumps(ROWS))
    work.paired(SOURCES, TARGETS)

    def loss(train, valid, folder):
        words = ["--trainpref", train, "--validpref", valid, "--save-dir", folder]
        seqtrain(*TRAIN, "--data-cache", "cache", *words)
        return record(folder, "valid")[-1]["loss"]

    work.write("v.tsv", tsv([("b a", "y x")]))
    names = ["c", "dev", "c.json", "de=c.de,en=c.en"]
    assert len({loss(name, "v.tsv", f"run{number}") for number, name in enumerate(names)}) == 1
