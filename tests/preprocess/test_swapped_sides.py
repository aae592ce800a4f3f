"""Sides that are the wrong way round are put right, or stop the command."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from seqtrain.cli.demo_corpus import write_corpus
from seqtrain.corpus.sides import read_sources
from seqtrain.text.identify import direction_in_text
from tests.support.commands import seqtrain
from tests.support.formats import lines, tmx
from tests.support.from_text import JOB, prepare

RUSSIAN = [
    ("The children are playing in the garden.", "Дети играют в саду."),
    ("I would like to buy some fresh bread.", "Я хотел бы купить свежего хлеба."),
    ("Tomorrow it will rain all day.", "Завтра весь день будет идти дождь."),
    ("She has lived in this city for years.", "Она много лет живёт в этом городе."),
] * 3


@pytest.fixture
def pairs(work):
    write_corpus(Path(), {"demo": 40}, seed=1)
    sides = (Path(f"demo.{name}").read_text("utf-8").splitlines() for name in ("en", "de"))
    return list(zip(*sides, strict=True))


def table(rows):
    return lines(map("\t".join, rows))


def backwards(pairs):
    return [pair[::-1] for pair in pairs]


UNNAMED = {
    "c.tsv": table,
    "c.de-en.tsv": table,
    "wrongly.en-de.tsv": table,
    "roles.tsv": lambda rows: table([("source", "target"), *rows]),
    "roles.jsonl": lambda rows: lines(json.dumps({"src": a, "tgt": b}) for a, b in rows),
}


@pytest.mark.parametrize("name", UNNAMED)
def test_s71_columns_that_name_no_language_are_put_right(work, pairs, name):
    for rows in (pairs, backwards(pairs)):
        prepare(work, "--trainpref", work.write(name, UNNAMED[name](rows)), "--disable-validation")
        assert work.pairs() == pairs
        assert list(read_sources(name, "en", "de")) == [source for source, _ in pairs]


def test_s71_english_and_russian_are_read_in_either_direction(work):
    name = work.write("c.tsv", table(RUSSIAN))
    assert "ru from column 2, en from column 1" in work.run(name, "-s", "ru", "-t", "en")
    assert "en from column 1, rus_Cyrl from column 2" in work.run(name, "-t", "rus_Cyrl")


MISNAMED = {
    "files": lambda work, rows: work.paired(*map(list, zip(*rows, strict=True))),
    "header": lambda work, rows: work.write("c.tsv", table([("en", "de"), *rows])),
    "tmx": lambda work, rows: work.write("c.tmx", tmx(rows, ["en", "de"])),
    "lists": lambda work, rows: work.write("c.jsonl", lines(map(json.dumps, rows))),
}


@pytest.mark.parametrize("kind", MISNAMED)
def test_s71_sides_under_the_wrong_names_stop_every_time(work, pairs, kind):
    name = MISNAMED[kind](work, backwards(pairs))
    assert "the sides are swapped" in work.run(name, status=2)
    prepare(work, "--trainpref", name, "--disable-validation", "--no-language-check")
    assert work.pairs() == backwards(pairs)
    for text in ([name, "--disable-validation"], ["demo", name, "--valid-size", 2]):
        refusal = seqtrain("train", *JOB, "--trainpref", *text, status=2).err
        assert refusal.startswith(f"error: {name}") and "the sides are swapped" in refusal
    assert "the sides are swapped" in work.run("demo", "--validpref", name, status=2)


def test_s71_the_cache_tells_equal_files_apart_by_the_direction_in_their_names(work):
    for name, pair in (("c.en-de.tsv", ("a", "b")), ("c.de-en.tsv", ("b", "a"))):
        prepare(work, "--trainpref", work.write(name, "a\tb\n"), "--disable-validation")
        assert work.pairs() == [pair]


def test_s71_unclear_text_raises_no_alarm(pairs, prose):
    assert direction_in_text(pairs, "de", "en") == "reverse"
    assert direction_in_text(pairs, "gsw", "en") == "reverse"  # One known language is enough.
    # Swiss German, Scots and Pidgin are taken for their large relatives.
    assert direction_in_text(pairs, "en", "gsw") == "forward"
    relatives = [(a, b) for (a, _), (b, _) in pairwise(pairs)]
    for languages in (("en", "pcm"), ("sco", "en"), ("en_US", "en_GB"), ("src", "tgt")):
        assert direction_in_text(relatives, *languages) is None
    assert direction_in_text(pairs[:20] + backwards(pairs[20:]), "en", "de") is None
    assert direction_in_text(zip(*prose, strict=True), "en", "de") is None


def test_control_characters_do_not_disturb_the_identifier(pairs):
    odd = [(f"{s}\x00\x1b\x85\ufdd0\uffff", t) for s, t in pairs]
    assert direction_in_text(odd, "en", "de") == "forward"
