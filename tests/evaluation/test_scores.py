"""`evaluate --testpref`, checked against `translate`, `score` and sacreBLEU."""

import json
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import sacrebleu
from sacrebleu.significance import PairedTest

from tests.evaluation.conftest import evaluate, run, translate, write_pairs
from tests.support import formats
from tests.support.commands import ROOT, seqtrain
from tests.support.decoding import as_input, random_lines

STORED = ROOT / "tests/stored/version_2"
SOURCES = random_lines(40)

pytestmark = pytest.mark.usefixtures("work")


@pytest.fixture(scope="module")
def outputs(models):
    return [translate(model, SOURCES) for model in models]


@pytest.fixture(scope="module")
def references(outputs):
    """Most are the second model's translations, with up to 12 more words."""
    rng = random.Random(1)
    chosen = (rng.choice([first, second, second]) for first, second in zip(*outputs, strict=True))
    return [
        " ".join([line, *rng.choices(["w1", "x", "y"], k=rng.randint(0, 12))]) for line in chosen
    ]


@pytest.fixture
def text(work, references):
    return ["--testpref", write_pairs(SOURCES, references)]


def score_of(test, metric, model=0):
    return test["models"][model]["scores"][metric]["score"]


def test_scores_intervals_and_p_values_are_sacrebleus(models, text, outputs, references):
    (test,) = evaluate("--path", *models, *text, "--resamples", 200, "--add-metrics", "chrf++")[
        "tests"
    ]
    metrics = {
        "bleu": sacrebleu.BLEU(),
        "chrf": sacrebleu.CHRF(),
        "chrf++": sacrebleu.CHRF(word_order=2),
    }
    systems = list(zip("ab", outputs, strict=True))
    signatures, results = PairedTest(systems, metrics, [references], "bs", 200)()
    for (name, metric), title in zip(metrics.items(), signatures, strict=True):
        assert test["copy_scores"][name] == pytest.approx(
            metric.corpus_score(SOURCES, [references]).score
        )
        for ours, theirs in zip(test["models"], results[title], strict=True):
            assert theirs.score > 5
            assert ours["scores"][name] == {
                "score": pytest.approx(theirs.score),
                "ci95": pytest.approx(theirs.ci, abs=1e-3),
                "p_value": theirs.p_value,
                "signature": str(signatures[title]),
            }


def test_a_significant_difference_is_worded_by_its_metrics_direction(models, work, outputs):
    text = [
        "--testpref",
        write_pairs(SOURCES, outputs[1]),
        "--add-metrics",
        "ter",
        "--resamples",
        100,
    ]
    for order, verdict in (
        (models, "better"),
        (models[::-1], "worse"),
        (models[:1] * 2, "not significant"),
    ):
        lines = run("--path", *order, *text).out.splitlines()
        assert [line.split(", ")[-1] for line in lines if "baseline" in line] == [verdict] * 3


def test_lengths_and_sentences_are_scored_as_by_sacrebleu(models, text, outputs, references):
    (test,) = evaluate("--path", *models, *text, "--worst", 3)["tests"]
    result = test["models"][1]
    assert sum(group["sentences"] for group in result["by_length"]) == len(SOURCES)
    pairs = [
        (h, r) for h, r in zip(outputs[1], references, strict=True) if 10 <= len(r.split()) < 20
    ]
    lines, wanted = zip(*pairs, strict=True)
    (group,) = (group for group in result["by_length"] if group["tokens"] == "10 to 19")
    assert group["sentences"] == len(pairs)
    assert group["scores"]["bleu"] == pytest.approx(sacrebleu.corpus_bleu(lines, [wanted]).score)

    first, second = (
        [sacrebleu.sentence_chrf(h, [r]).score for h, r in zip(each, references, strict=True)]
        for each in outputs
    )
    orders = {
        "worst": lambda n: second[n],
        "gains": lambda n: first[n] - second[n],
        "losses": lambda n: second[n] - first[n],
    }
    for name, key in orders.items():
        shown = [(s["line"], s["source"], s["outputs"][1]["text"]) for s in result[name]]
        assert shown == [(n + 1, SOURCES[n], outputs[1][n]) for n in sorted(range(40), key=key)[:3]]


def test_search_flags_and_ensembles_are_those_of_translate(models, work):
    ensemble, flags = f"{models[0]}:{models[1]}", ["--beam", 2, "--min-len", 5]
    text = write_pairs(SOURCES, translate(ensemble, SOURCES, *flags))
    (test,) = evaluate("--path", models[0], ensemble, "--testpref", text, *flags)["tests"]
    assert score_of(test, "bleu", 0) < 90 and score_of(test, "bleu", 1) == pytest.approx(100)


def test_faults_are_counted_and_gated(models, work):
    sources = ["w1 77", "w2 78", "w3 %s", "<b> w4", "w5 79"]
    references = ["77 x", "seventy-eight", "%s x", "<b> x", "x 79"]
    words = ["--path", models[0], "--testpref", write_pairs(sources, references), "--max-len-b", 1]
    gates = ["--target-at-most", "lost_numbers=1", "lost_tags=1"]
    report = evaluate(*words, *gates, status=3)
    (result,) = report["tests"][0]["models"]
    assert {name: count for name, count in result["faults"].items() if count} == {
        "lost_numbers": 2,
        "lost_placeholders": 1,
        "lost_tags": 1,
    }
    assert [sentence["line"] for sentence in result["faulty"]["lost_numbers"]] == [1, 5]
    assert [case["outcome"] for case in report["cases"]] == ["passed", "failed", "passed"]


def test_gates_judge_all_but_the_baseline_and_write_the_reports(models, work, outputs):
    text = ["--testpref", write_pairs(SOURCES, outputs[1]), "--resamples", 100]
    gates = ["--target-bleu", 99, "--target-at-most", "ter=1"]
    assert evaluate("--path", *models, *text, *gates)["passed"]
    reports = ["--junit-xml", "junit.xml", "--markdown", "report.md", "--html", "test.html"]
    for order in (models[::-1], models[:1]):
        assert "2 of 2 gates failed" in run("--path", *order, *text, *gates, *reports, status=3).err
        failures = ElementTree.parse("junit.xml").findall(".//failure")
        assert len(failures) == 2 and "not at least the target 99" in failures[0].text
        assert "failed (exit status 3)" in Path("report.md").read_text()
        assert "2 of 2 gates failed" in Path("test.html").read_text()


def test_each_name_is_a_test_set_in_any_format(models, work, text, references):
    pairs = list(zip(SOURCES, references, strict=True))
    work.write("t.tsv", "id\tgerman\tenglish\n" + "".join(f"7\t{r}\t{s}\n" for s, r in pairs))
    work.write("t.tmx", formats.tmx(pairs, languages=("src", "tgt")))
    plain, tmx = evaluate("--path", models[0], *text, "t.tmx")["tests"]
    (table,) = evaluate(
        "--path", models[0], "--testpref", "t.tsv", "--columns", "english", "german"
    )["tests"]
    assert (
        plain["models"][0]["scores"] == tmx["models"][0]["scores"] == table["models"][0]["scores"]
    )
    worst = table["models"][0]["worst"][0]
    assert (worst["file"], worst["line"]) == ("t.tsv", plain["models"][0]["worst"][0]["line"] + 1)


def test_a_multilingual_run_is_scored_in_each_direction_that_the_text_has(work):
    model = STORED / "multilingual/run"
    lines = {
        n: (STORED / f"multilingual/train.en-de.{n}").read_text().splitlines()[:5]
        for n in ("en", "de")
    }
    text = [
        "--path",
        model,
        "--testpref",
        write_pairs(lines["en"], lines["de"], "test.en-de", lines)[:4],
    ]
    tests = evaluate(*text)["tests"]
    assert [test["direction"] for test in tests] == ["en-de", "de-en"]
    for test in tests:
        source, target = test["direction"].split("-")
        found = translate(model, lines[source], "-s", source, "-t", target)
        assert score_of(test, "chrf") == pytest.approx(
            sacrebleu.corpus_chrf(found, [lines[target]]).score
        )
    for flags in (["-s", "de"], ["-t", "en"], ["-s", "de", "-t", "en"], ["--lang-pairs", "de-en"]):
        assert evaluate(*text, *flags)["tests"] == tests[1:]
    write_pairs([*lines["en"], "Hi."], [*lines["de"], ""], "blank", lines)
    assert evaluate("--path", model, "--testpref", "blank")["tests"][0]["sentences"] == 6
    assert (
        "no text for any of en-de, de-en, en-fr"
        in run("--path", model, "--testpref", "no", status=2).err
    )


def test_a_published_model_is_compared_with_its_fine_tuned_run(work):
    shutil.copytree(STORED / "lora", ".", dirs_exist_ok=True)
    languages = ["-s", "en", "-t", "deu_Latn"]
    sources, references = (
        Path(f"train.{n}").read_text().splitlines()[:5] for n in ("en", "ces_Latn")
    )
    text = write_pairs(sources, references, languages=("en", "deu_Latn"))
    (test,) = evaluate("--path", "base", "run", "--testpref", text, *languages)["tests"]
    for index, model in enumerate(("base", "run")):
        work.write("out", as_input(translate(model, sources, *languages)))
        lines = seqtrain("score", "-s", "out", "-r", "test.deu_Latn", "--json").out.splitlines()
        assert score_of(test, "chrf", index) == json.loads(lines[1])["score"]
    assert "Set -s" in run("--path", "base", "--testpref", text, status=2).err


def test_a_blank_reference_is_scored_but_not_listed(models, work):
    text = ["--testpref", write_pairs(["w1", "w2", ""], ["x", "", ""])]
    assert (
        "1 source(s) have a blank reference (test.src, line 2)"
        in run("--path", models[0], *text).err
    )
    (test,) = evaluate("--path", models[0], *text)["tests"]
    assert test["sentences"] == 3 and [s["line"] for s in test["models"][0]["worst"]] == [1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs text"),
        ("--testpref missing", "missing.src: there is no such file"),
        ("--testpref blank", "blank.tgt: there is no text in tgt"),
        ("--testpref uneven", "uneven.tgt"),
        ("--testpref long.tsv --columns src tgt", "long.tsv, line 3: 70 tokens"),
        ("--testpref test --columns 1 2", "--columns is for a file that holds both"),
        ("--testpref test --nbest 2", "no --nbest"),
        ("--testpref test --target-at-least blue=3", "does not measure 'blue'"),
        ("--testpref test --target-at-least loops=3", "Use --target-at-most"),
        ("--testpref test --target-at-most chrf=3", "Use --target-at-least"),
        ("--testpref test --html test.tgt", "--html would replace --testpref"),
        ("--testpref test --losses out", "--losses needs --trainpref"),
        ("--trainpref test --target-bleu 3", "--target-bleu needs --testpref"),
        ("OTHER --trainpref test", "one model"),
        ("OTHER --testpref test", "Compare models of one direction"),
    ],
)
def test_bad_input_is_refused(models, work, flags, message):
    write_pairs(["w1"], ["w2"])
    write_pairs(["w1"], [" "], "blank")
    write_pairs(["w1", "w2"], ["w1"], "uneven")
    work.write("long.tsv", f"src\ttgt\nw1\tw2\n{'w1 ' * 70}\tw2\n")
    words = [STORED / "auto/run" if word == "OTHER" else word for word in flags.split()]
    assert message in run("--path", models[0], *words, status=2).err
