"""Users' text stays text in every output, and no output reveals more than its input."""

import os
from pathlib import Path
from xml.etree import ElementTree

import lxml.html
import pytest
from markdown_it import MarkdownIt

from tests.evaluation.conftest import run, write_pairs
from tests.support.commands import seqtrain_process
from tests.support.decoding import lively_checkpoint, word_vocabulary

HOSTILE = [
    "</dd></style><script>alert(1)</script>",
    "\"'><img src=x onerror=alert(1)> &amp; &#60;",
    "{{ 7 * 7 }} {% raw %} {0} %s",
    "a | b \\| [link](javascript:alert(1)) ![image](x) `code` **bold** ~~gone~~",
    "<!-- ]]> <![CDATA[ </testcase>",
    "שלום <b>עולם</b>",
]
NAME = "<img src=x>|*{0}*"
OUTPUTS = {
    "--html": "out.html",
    "--markdown": "out.md",
    "--junit-xml": "out.xml",
    "--json": "out.json",
    "--losses": "out.jsonl",
}
FLAGS = [word for item in OUTPUTS.items() for word in item]

pytestmark = pytest.mark.usefixtures("work")


def test_hostile_text_and_names_stay_text():
    model = lively_checkpoint(
        Path(f"{NAME}.pt"), word_vocabulary(target_words=["<script>", "<i><script>"])
    )
    lines = [*HOSTILE, "escape \x1b[2J bell \x07"]
    text = write_pairs(lines, lines[::-1], NAME)
    words = ["--path", model, "--testpref", text, "--trainpref", text, "--min-len", 5, *FLAGS]
    result = run(*words, "--target-bleu", 100, status=3)
    assert "\x1b" not in result.out

    page = lxml.html.fromstring(Path("out.html").read_bytes())
    assert not page.xpath("//script | //img | //a | //b | //i | //comment() | //@src | //@href")
    shown = {element.text_content() for element in page.xpath("//dd[@dir='auto']")}
    assert shown >= set(HOSTILE)
    assert any(
        "<script>" in element.text_content() for element in page.xpath("//dd[@class='output']")
    )
    assert {"<b>", "</b>", "%s"} <= set(page.xpath("//dd/bdi[@dir='ltr']/text()"))
    assert page.xpath("//h2")[0].text_content() == f"{NAME} (src-tgt)"

    rendered = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .render(Path("out.md").read_text())
    )
    summary = lxml.html.fromstring(rendered)
    assert not summary.xpath("//script | //img | //a | //b | //em | //strong | //code | //s")
    cells = {cell.text for cell in summary.xpath("//td | //th")}
    assert cells >= {f"{NAME}.pt", *(f"source: {line}" for line in HOSTILE)}

    junit = ElementTree.parse("out.xml")
    assert NAME in junit.findall(".//testcase")[1].get("name")
    assert all(line in junit.find("testsuite/system-out").text for line in HOSTILE)


def test_outputs_hold_no_credentials_and_are_as_private_as_the_text(models):
    text = write_pairs(
        ["w1 https://user:hunter2@example.org/a"], ["w2 https://example.org/?token=hunter2"]
    )
    os.chmod("test.tgt", 0o600)
    result = run("--path", models[0], "--testpref", text, "--trainpref", text, *FLAGS)
    for content in (result.out, *(Path(name).read_text() for name in OUTPUTS.values())):
        assert "example.org" in content and "hunter2" not in content
    assert [os.stat(name).st_mode & 0o077 for name in OUTPUTS.values()] == [0] * len(OUTPUTS)


@pytest.mark.extended
def test_a_terminal_without_unicode_gets_escapes(models):
    words = ["--path", models[0], "--cpu", "--trainpref", write_pairs(["w1"], ["é"])]
    assert (
        "target: \\xe9"
        in seqtrain_process("evaluate", *words, env={"PYTHONIOENCODING": "ascii"}).out
    )
