"""Whatever the model, `translate` loses and doubles nothing, and leaves sound lines alone."""

import json
import random
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain import load
from seqtrain.data.directory import DataDirectory, DataOptions
from seqtrain.text.items import find_items
from seqtrain.text.mending import StandIns, with_items
from tests.stored.test_version_1 import CHECKPOINT as RELEASED
from tests.support.commands import TINY, seqtrain
from tests.support.decoding import as_input, lively_checkpoint

WORDS = {"dog": "Hund", "cat": "Katze", "runs": "rennt", "sings": "singt", "here": "hier"}
WORDS |= {"today": "heute", "loudly": "laut", "bird": "Vogel"}
NAMED = ["%(name)s", "{0}", "{count}", "{{ user }}", "${HOME}", "%{n}", '<x id="7"/>', "<br/>"]
POSITIONAL = ["%s", "%d", "%.2f"]
ADDRESSES = ["https://example.org/a?b=1", "ann@example.org"]
UNSEEN = ["🦊", "☎", "ไทย", "שלום"]
ITEMS = [*NAMED, *POSITIONAL, *ADDRESSES, *UNSEEN]


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [rng.sample(list(WORDS), rng.randint(2, 5)) for _ in range(count)]


def prepare(folder, pairs, pieces=70):
    for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        (folder / f"text.{language}").write_bytes(as_input(lines))
    texts = ["--trainpref", folder / "text"]
    flags = ["-s", "en", "-t", "de", "--spm-vocab-size", pieces, "--destdir", folder / "bin"]
    seqtrain("preprocess", *texts, *flags)
    return folder / "bin"


def trained(folder, pairs, updates, pieces=70):
    job = ["--cpu", "--dropout", 0, "--lr", 0.01, "--max-tokens", 512, "--max-update", updates]
    rarely = ["--disable-validation", "--save-interval", 1000, "--lexical-init"]
    seqtrain("train", prepare(folder, pairs, pieces), *TINY, *job, *rarely, "--save-dir", folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It translates word for word, and has never seen a number or a code."""
    pairs = [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sentences(400)]
    return trained(tmp_path_factory.mktemp("words"), pairs, 250, pieces=120)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """Random weights, over a vocabulary that can make up codes and parts of them."""
    folder = tmp_path_factory.mktemp("random")
    lines = [" ".join([*words, "%s {0} <b> %( { } < > $x www. @"]) for words in sentences(50)]
    data = prepare(folder, zip(lines, map(str.title, lines), strict=True))
    vocabulary = DataDirectory(DataOptions(data=str(data))).vocabulary
    paths = (lively_checkpoint(folder / f"{seed}.pt", vocabulary, seed) for seed in (1, 2))
    return [load(path, cpu=True, beam=2, nbest=2, max_len_b=12) for path in paths]


def translate(model, lines, *flags):
    done = seqtrain(
        "translate",
        "--path",
        model,
        "--cpu",
        "--output-format",
        "jsonl",
        *flags,
        stdin=as_input(lines),
    )
    return [json.loads(line) for line in done.out.splitlines()], done.err


def assert_keeps_items(line, translation):
    for item in ITEMS:
        assert item not in line or translation.count(item) == line.count(item), translation
    if order := re.findall(r"%(?:s|d|\.2f)", line):
        assert re.findall(r"%(?:s|d|\.2f)", translation) == order, translation
    if "<i>" in line:
        assert re.findall("</?i>", translation) == re.findall("</?i>", line), translation


PARTS = st.sampled_from([*WORDS, *ITEMS, "<i>dog</i>", "<i>%s</i>", "4721", "(%d)", "Here. Cat"])
LINES = st.lists(st.lists(PARTS, min_size=1, max_size=7).map(" ".join), min_size=8, max_size=8)


@settings(max_examples=12)
@given(LINES)
def test_random_weights_lose_and_double_nothing(untrained, lines):
    for translator in untrained:
        for line, best in zip(lines, translator.nbest(lines), strict=True):
            for translation in best:
                assert_keeps_items(line, translation.text)
                assert "4721" not in line or "4721" in translation.text or translation.faults


def test_the_model_alone_loses_what_the_guard_keeps(model):
    lines = [f"dog {item} runs here" for item in [*ITEMS, "4721"]]
    alone, _ = translate(model, lines, "--no-guard")
    guarded, log = translate(model, lines)
    for item, before, after in zip([*ITEMS, "4721"], alone, guarded, strict=True):
        assert item not in before["text"] and not before["faults"]
        assert after["text"].replace(f" {item}", "", 1) == "Hund rennt hier"
        assert after["faults"] == ["placement"]
    assert f"in {len(lines)} translation(s), the model lost a placeholder" in log


def test_a_released_model_is_guarded_too():
    line = "w1 %(name)s w2 🦊"
    assert_keeps_items(line, load(RELEASED, cpu=True).translate([line])[0])


def test_sound_lines_stay_as_they_are(model):
    lines = [" ".join(words) for words in sentences(40, seed=1)]
    guarded, log = translate(model, lines, "--nbest", 1)
    assert guarded == translate(model, lines, "--no-guard")[0]
    assert "WARNING" not in log


def test_a_line_with_no_words_comes_back(model):
    lines = ["---", "12", "3.14 %", "%s: %d", "<br/>", "🦊", "ไทย", "https://example.org"]
    assert load(model, cpu=True).translate(lines) == lines


def test_capitals_and_title_case_are_translated_as_ordinary_text(model):
    lines = ["DOG RUNS HERE", "Cat Sings Loudly Today", "BIRD SINGS {name}"]
    expected = ["HUND RENNT HIER", "Katze singt laut heute", "VOGEL SINGT {name}"]
    assert load(model, cpu=True).translate(lines) == expected
    assert load(model, cpu=True, guard=False).translate(lines[:1]) != expected[:1]


def test_a_loop_is_cut_and_marked_where_no_hypothesis_is_free_of_one(tmp_path):
    model = trained(tmp_path, [("dog sings", "Hund singt " + "la " * 9)] * 4, 60)
    (found,), log = translate(model, ["dog sings"], "--beam", 1)
    assert (found["text"], found["faults"]) == ("Hund singt la", ["loop"])
    assert "1 translation(s) looped" in log


def test_numbers_are_not_forced_on_a_corpus_that_spells_them_out(tmp_path):
    spelled = {"40": "vierzig", "55": "fünfundfünfzig", "100": "hundert", "1000": "tausend"}
    pairs = [(f"{n} {w}", f"{text} {WORDS[w]}") for n, text in spelled.items() for w in WORDS]
    pairs += spelled.items()
    found, log = translate(trained(tmp_path, pairs, 120, pieces=120), ["100 dog", "40"])
    assert [(line["text"], line["faults"]) for line in found] == [
        ("hundert Hund", []),
        ("vierzig", []),
    ]
    assert "WARNING" not in log


@pytest.mark.parametrize(
    ("term", "line", "expected"),
    [
        ("Vog", "bird sings", r"\bVog\b"),  # The model would go on to Vogel.
        ("Katze", "<i>bird</i> sings", r"<i>Katze</i>"),
        ("Žluťoučký kůň", "bird sings here", r"\bŽluťoučký kůň\b"),
    ],
)
def test_a_term_is_a_whole_word_in_a_translation_of_ordinary_length(
    model, tmp_path, term, line, expected
):
    (glossary := tmp_path / "terms.tsv").write_text(f"bird\t{term}\n", encoding="utf-8")
    (found,), _ = translate(model, [line], "--glossary", glossary)
    assert re.search(expected, found["text"]) and "singt" in found["text"], found
    assert len(found["text"]) < 50


@pytest.mark.parametrize(
    ("source", "translation", "is_intact"),
    [
        ("%s of %d", "%2$d von %1$s", True),
        ("%s of %d", "%d von %s", False),
        ("%m/%d/%Y", "%d.%m.%Y", True),
        ("<b>a</b>", "</b>a<b>", False),
        ("50% off, 100%", "50%iger Rabatt, 100 %", True),
        ("1,000.5 at 09:30", "1.000,5 um 9.30", True),
        ("١٢٣", "123", True),
        ("See www.example.org.", "Siehe www.example.org!", True),
    ],
)
def test_items_are_compared_as_their_readers_would(source, translation, is_intact):
    before, after = (
        Counter(k for i in find_items(t) for k in i.keys) for t in (source, translation)
    )
    assert (before == after) == is_intact


def test_stand_ins_give_back_the_spacing_of_the_source():
    source = "Open <b>%s</b> in (%d) 23 ways"
    stand_ins = StandIns(source, [item for item in find_items(source) if item.kind != "numbers"])
    assert stand_ins.text == "Open 24 in ( 25 ) 23 ways"
    assert stand_ins.restored("In ( 25 ) 24 23 Arten") == "In (%d) <b>%s</b> 23 Arten"
    assert stand_ins.restored("In 24 24 25") is None


def test_items_go_back_beside_the_words_that_they_touched():
    source = "Two <b>children</b> play with %s."
    patched = with_items("Zwei Kinder spielen mit.", find_items(source), source)
    assert patched == "Zwei <b>Kinder</b> spielen mit %s."
