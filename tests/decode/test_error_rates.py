"""WER, CER and exact match, wherever a metric goes."""

import re

import jiwer
import numpy as np
import pytest

from seqtrain.metrics.curves import read_curve
from seqtrain.parity.plot import make_panel
from tests.decode.test_score import BAD, GOOD, REFERENCES, scores
from tests.metrics.test_trackers import scalars
from tests.support.commands import TINY, record, seqtrain
from tests.support.decoding import texts
from tests.train.jobs import checkpoint

ADDED = ["--add-metrics", "wer", "cer", "exact"]


@pytest.fixture
def write(work):
    return lambda name, lines: work.write(name, "".join(f"{line}\n" for line in lines))


def by_jiwer(hypotheses, references):
    same = [h.strip() == r.strip() for h, r in zip(hypotheses, references, strict=True)]
    shares = jiwer.wer(references, hypotheses), jiwer.cer(references, hypotheses), np.mean(same)
    return pytest.approx([100 * share for share in shares])


def added(rows):
    return [row["score"] for row in rows if row["metric"] in ("WER", "CER", "Exact")]


def test_the_scores_are_jiwers(write):
    hypotheses = [*GOOD, "", "a b", " same ", "two  spaces", "no\u00a0break", "Case", "日本語"]
    references = [*REFERENCES, "lost", "", "same", "two spaces", "no break", "case", "日本"]
    files = "--sys", write("sys", hypotheses), "--ref", write("ref", references)
    assert added(scores(*files, *ADDED)) == by_jiwer(hypotheses, references)
    assert "WER|nrefs:1|case:mixed|version:jiwer-" in seqtrain("score", *files, *ADDED).out

    each = scores(*files, *ADDED, "--sentence-bleu")
    assert [row["metric"] for row in each[:5]] == ["BLEU", "WER", "CER", "Exact", "BLEU"]
    for number, pair in enumerate(zip(hypotheses, references, strict=True)):
        assert added(row for row in each if row["id"] == number) == by_jiwer(*map(list, zip(pair)))


@pytest.mark.parametrize("order", [1, -1])
def test_each_sentence_is_scored_against_its_closest_reference(write, order):
    hypotheses = ["a b c", "d e", "f g"]
    first, second = ["a b c", "x y z", "f"], ["a x", "d e x", "f g h"]
    references = [write("one", first), write("two", second)][::order]
    rows = scores("--sys", write("sys", hypotheses), "--ref", *references, *ADDED)
    assert added(rows) == by_jiwer(hypotheses, ["a b c", "d e x", "f g h"])
    assert all(row["signature"].startswith("nrefs:2|") for row in rows)


def test_intervals_and_p_values(write):
    systems = write("good", GOOD), write("bad", BAD), write("twin", GOOD)
    flags = "--ref", write("ref", REFERENCES), "--add-metrics", "wer", "--resamples", 100
    good, bad, twin = (r for r in scores("--sys", *systems, *flags) if r["metric"] == "WER")
    assert good["score"] < bad["score"] and bad["p_value"] < 0.05 and twin["p_value"] == 1
    draws = np.random.default_rng(12345).integers(len(GOOD), size=(100, len(GOOD)))
    resampled = sorted(
        100 * jiwer.wer([REFERENCES[n] for n in draw], [GOOD[n] for n in draw]) for draw in draws
    )
    assert good["ci95"] == pytest.approx((resampled[-3] - resampled[2]) / 2)


def test_they_validate_rank_gate_and_plot_as_generate_scores_them(data, tmp_path):
    job = ["train", data, *TINY, "--cpu", "--batch-size", 16, "--max-epoch", 3, "--eval-bleu"]
    job += ["--eval-bleu-args", '{"beam": 1, "max_len_b": 9}', "--save-dir", tmp_path]
    # A metric that ranks or gates needs no --add-metrics.
    job += ["--best-checkpoint-metric", "cer", "--log-format", "json"]
    job += ["--tensorboard-logdir", tmp_path / "events"]
    job += ["--target-at-most", "wer=500", "--target-at-least", "exact=99"]
    outcome, valid = seqtrain(*job, status=3), record(tmp_path, "valid")
    log = outcome.out
    assert "--target-at-most wer passed" in log and "--target-at-least exact" in outcome.err
    rates = [entry["cer"] for entry in valid]
    assert checkpoint(tmp_path)["progress"]["best"] == round(min(rates), 2) < round(max(rates), 2)
    assert [rate for _, rate in scalars(tmp_path / "events/valid", "cer")] == pytest.approx(
        rates, abs=0.005
    )

    (tmp_path / "log").write_text(log)
    for source in (tmp_path, tmp_path / "log"):
        (dots,) = make_panel("cer", [read_curve(str(source))]).dots
        assert [rate for _, rate in dots] == pytest.approx(rates, abs=0.005)

    search = "--cpu", "--gen-subset", "valid", "--beam", 1, "--max-len-b", 9, "--scoring", "wer"
    out = seqtrain("generate", data, "--path", tmp_path / "checkpoint_last.pt", *search, *ADDED).out
    measured = [valid[-1][name] for name in ("wer", "cer", "exact")]
    assert measured == by_jiwer(texts(out), texts(out, "T"))
    printed = re.findall(r"^(?:WER|CER|Exact)\|\S+ = (\S+)$", out, re.MULTILINE)
    assert printed == [f"{value:.2f}" for value in measured]
    assert out.endswith(f"Generate valid with beam=1: WER: {measured[0]:.2f}\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train D --eval-bleu --target-at-least wer=5", "would let a worse WER pass"),
        ("train D --eval-bleu --target-at-most exact=5", "would let a worse exact match pass"),
        ("generate D --path run --wer-lowercase", "needs --scoring wer"),
    ],
)
def test_refusals(words, message):
    assert message in seqtrain(*words.split(), status=2).err
