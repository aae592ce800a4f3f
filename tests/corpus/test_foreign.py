"""Subtitles, catalogues and documents are refused, as inputs and as the names of outputs."""

import gzip
from pathlib import Path

import pytest

from seqtrain.corpus.foreign import refuse_foreign_output
from seqtrain.corpus.sides import TextReader, read_sources
from seqtrain.errors import InputError
from tests.stored.test_version_1 import CHECKPOINT
from tests.support.commands import seqtrain
from tests.support.formats import archive, read

DISTINCTIVE = {
    "film.srt": ("SubRip", "1\r\n00:00:01,000 --> 00:00:02,000\r\nHello.\r\n"),
    "film.vtt": ("WebVTT", "\ufeffWEBVTT\n\n00:01.000 --> 00:02.000\nHello.\n"),
    "film.ass": ("SubStation", "[Script Info]\nTitle: a\n"),
    "app.po": ("gettext", '# A note\n\nmsgid ""\nmsgstr ""\n\nmsgid "Open"\nmsgstr "Auf"\n'),
    "page.html": ("HTML", "<!DOCTYPE html>\n<p>Hello.</p>\n"),
    "app.json": ("JSON document", '{\n  "open": "Open"\n}\n'),
}
FILES = {
    **DISTINCTIVE,
    "FILM.SRT.gz": ("SubRip", gzip.compress(b"Hello.\n")),
    "part.htm": ("HTML", "<p>Hello.</p>\n"),
    "letter.docx": ("Word", archive({"[Content_Types].xml": "", "word/document.xml": ""})),
    "list.json": ("JSON document", '["Open", "Close"]'),
    "en.yml": ("YAML", "en:\n\topen: Open\n"),
    "app.properties": ("Java properties", "open=Open\n"),
    "app.strings": ("Apple strings", '"open" = "Open";\n'.encode("utf-16")),
    "strings.xml": ("XML other than", '<resources>\n<string name="a">Open</string>\n'),
}


@pytest.mark.parametrize("name", FILES)
def test_s76_every_reader_names_the_format(work, name):
    kind, content = FILES[name]
    work.write(name, content)
    work.write("plain", "a\n")
    for reader in (
        lambda: list(read_sources(name, "en", "de")),
        lambda: TextReader("de").read(name, "target"),
        lambda: read(name),
        lambda: read(f"en=plain,de={name}"),
    ):
        with pytest.raises(InputError, match=kind) as caught:
            reader()
        assert caught.value.path == name and caught.value.remedy


@pytest.mark.parametrize("name", DISTINCTIVE)
def test_s76_the_content_tells_what_the_name_does_not(work, name):
    kind, content = DISTINCTIVE[name]
    said = work.run(work.paired(content, content + " "), status=2)
    assert kind in said and "--corpus-format paired" in said
    assert kind in seqtrain("score", "-r", "-", "-s", "c.en", stdin=content.encode(), status=2).err


def test_s76_json_of_one_line_is_told_how_to_become_lines(work):
    with pytest.raises(InputError, match="jq -r"):
        list(read_sources(work.write("app.json", '{"open": "Open"}'), "en", "de"))


@pytest.mark.parametrize("language", ["pl", "ts", "md", "cs", "sv", "ms", "mo", "arb", "sh", "ps"])
def test_s76_a_language_is_no_format(work, language):
    name = work.write(f"test.{language}", "1\n{\n[a]\n")
    assert list(read_sources(name, "en", "de")) == ["1", "{", "[a]"]
    refuse_foreign_output(name, "de", as_json=False)


@pytest.mark.parametrize("language", ["srt", "pot", "yml", "tmx"])
def test_s76_the_language_of_the_command_is_no_format(work, language):
    work.write("c.en", "a\n")
    name = work.write(f"c.{language}", "x\n")
    assert read("c", "en", language) == [("a", "x")]
    assert TextReader(language).read(name, "target") == {name: ["x"]}
    refuse_foreign_output(name, language, as_json=False)


@pytest.mark.parametrize("suffix", ["xlf", "tmx.gz", "xlsx", "SRT", "po", "csv", "json", "xml"])
def test_s76_plain_lines_get_no_name_of_a_format(suffix):
    with pytest.raises(InputError, match=r"would hold plain lines\.\nGive it the suffix \.txt"):
        refuse_foreign_output(f"out.{suffix}", "de", as_json=False)


def test_s76_translate_writes_nothing(work):
    words = ["translate", "--path", CHECKPOINT, "--beam", 1, "-i"]
    film, plain = work.write("film.srt", FILES["film.srt"][1]), work.write("a", "a dog\n")
    assert "SubRip" in seqtrain(*words, film, "-o", "out.txt", status=2).err
    assert "XLIFF" in seqtrain(*words, plain, "-o", "out.xlf", status=2).err
    assert "--output-format jsonl" in seqtrain(*words, plain, "-o", "out.jsonl", status=2).err
    assert not list(Path().glob("out*"))
    seqtrain(*words, plain, "-o", "out.jsonl", "--output-format", "jsonl")
