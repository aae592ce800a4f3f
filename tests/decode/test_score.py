import gzip
import hashlib
import json
import os
import random
import subprocess
import sys
from unittest import mock

import pytest
import sacrebleu
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.significance import PairedTest
from sacrebleu.tokenizers import tokenizer_spm

from seqtrain.config.search import BleuOptions
from seqtrain.decode import scoring
from seqtrain.decode.scoring import Scorer
from tests.support.commands import child_environment, seqtrain, seqtrain_process

SENTENCE = "Der Hund läuft über die Wiese, und ein Kind spielt (laut) im Garten"


def sentences(seed, noise=0.0):
    rng, mistakes = random.Random(0), random.Random(seed)
    lines = [rng.choices(SENTENCE.split(), k=rng.randint(5, 12)) for _ in range(40)]
    return [
        " ".join(w if mistakes.random() >= noise else "x" for w in line) + "." for line in lines
    ]


REFERENCES, GOOD, ALSO_GOOD, BAD = (
    sentences(0),
    sentences(1, 0.2),
    sentences(2, 0.2),
    sentences(3, 0.5),
)


@pytest.fixture
def write(tmp_path):
    def write(name, lines):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return tmp_path / name

    return write


def scores(*words, **keywords):
    return [json.loads(s) for s in seqtrain("score", "--json", *words, **keywords).out.splitlines()]


def test_prints_sacrebleus_scores_with_their_signatures(write):
    out = seqtrain("score", "--sys", write("sys", GOOD), "--ref", write("ref", REFERENCES)).out
    expected = []
    for metric in (sacrebleu.BLEU(), sacrebleu.CHRF()):
        result = metric.corpus_score(GOOD, [REFERENCES])
        expected.append(result.format(width=2, signature=str(metric.get_signature())))
    assert out.splitlines() == expected


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (["--ignore-case"], {"lowercase": True}),
        (["--tokenize", "none"], {"tokenize": "none"}),
        (["-o", "2", "--sacrebleu"], {"max_ngram_order": 2}),
    ],
)
def test_flags_reach_the_metric(write, flags, settings):
    system = [line.lower() for line in GOOD]
    bleu, _ = scores("-r", write("ref", REFERENCES), *flags, stdin="\n".join(system).encode())
    assert bleu["score"] == sacrebleu.BLEU(**settings).corpus_score(system, [REFERENCES]).score
    assert bleu["score"] != sacrebleu.corpus_bleu(system, [REFERENCES]).score


def test_several_references_and_single_sentences(write):
    files = ["-s", write("sys", GOOD), "-r", write("a", BAD), write("b", ALSO_GOOD)]
    assert scores(*files)[0]["score"] == sacrebleu.corpus_bleu(GOOD, [BAD, ALSO_GOOD]).score
    each = scores(*files, "--sentence-bleu")
    assert each[7]["score"] == sacrebleu.sentence_bleu(GOOD[7], [BAD[7], ALSO_GOOD[7]]).score


def test_the_language_picks_or_suggests_the_tokenizer(write):
    chinese = ["一只狗在草地上奔跑。", "孩子们在花园里玩耍。"]
    system = write("sys", ["一只狗在草地上玩耍。", "孩子们在花园里奔跑。"])
    assert "tok:zh" in seqtrain("score", "-s", system, "-r", write("ref.zh.txt", chinese)).out
    unnamed = ["score", "-s", system, "-r", write("ref", chinese)]
    assert "tok:zh" in seqtrain(*unnamed, "-t", "zh_CN").out
    assert "tok:char" in seqtrain(*unnamed, "-t", "th").out
    assert "--sacrebleu-tokenizer zh" in seqtrain(*unnamed).err


def test_significance(write):
    systems = [write(name, s) for name, s in zip("abcd", [GOOD, BAD, ALSO_GOOD, GOOD], strict=True)]
    flags = ["--ref", write("ref", REFERENCES), "--resamples", 200, "--sys", *systems]
    baseline, worse, alike, same = (s for s in scores(*flags) if s["metric"] == "BLEU")
    assert baseline["p_value"] is None and "bs:200" in baseline["signature"]
    assert worse["p_value"] < 0.01 and alike["p_value"] > 0.05 and same["p_value"] == 1
    assert worse["score"] == sacrebleu.corpus_bleu(BAD, [REFERENCES]).score
    assert ", significant" in seqtrain("score", *flags).out.splitlines()[1]


def test_files_as_windows_saves_them_score_the_same(write, tmp_path):
    reference = write("ref", REFERENCES)
    (tmp_path / "sys.gz").write_bytes(gzip.compress("\r\n".join(GOOD).encode("utf-16")))
    clean, saved = (
        scores("-s", s, "-r", reference) for s in (write("s", GOOD), tmp_path / "sys.gz")
    )
    assert [s["score"] for s in saved] == [s["score"] for s in clean]


@pytest.mark.parametrize(
    ("system", "reference", "message"),
    [
        (["a"], ["a", "b"], "has 1 lines, but"),
        (["a"], ["a", " "], "ref ends in blank lines, from line 2"),
        (["a", ""], ["a"], "sys ends in blank lines, from line 2"),
        ([], [], "no references"),
        (
            ["S-0\ta", "H-0\t-0.1\ta"],
            ["a", "b"],
            "line 1: this looks like the output of `generate`",
        ),
    ],
)
def test_bad_input_is_refused(write, system, reference, message):
    files = ["-s", write("sys", system), "-r", write("ref", reference)]
    assert message in seqtrain("score", *files, status=2).err


def test_accents_as_separate_characters_get_a_warning(write):
    files = ["-s", write("sys", ["für", "für"]), "-r", write("ref", ["für", "fu\u0308r"])]
    said = seqtrain("score", *files).err
    assert "ref has accents as separate characters in 1 lines, from line 2" in said
    assert "sys has accents" not in said


@pytest.mark.slow
def test_scoring_imports_no_torch(write):
    script = (
        "import sys; from seqtrain.cli.main import main;"
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    files = ["-s", write("sys", GOOD), "-r", write("ref", REFERENCES)]
    subprocess.run(
        [sys.executable, "-c", script, "score", *files], env=child_environment(), check=True
    )


@pytest.mark.slow
def test_an_ascii_locale_changes_nothing(write):
    words = [
        "score",
        "-s",
        write("früher", BAD),
        write("sys", GOOD),
        "-r",
        write("ref", REFERENCES),
    ]
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert seqtrain_process(*words, env=ascii_only).out == seqtrain(*words).out


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [
        ("<&-", 2, "standard input: it is closed"),
        ('<"$1" >/dev/full', 4, "No space left"),
        ('<"$1" >&-', 0, ""),
    ],
)
def test_a_closed_input_and_a_full_output_are_named(write, redirection, status, message):
    script = f'"$0" -m seqtrain score --ref "$1" {redirection}'
    command = ["sh", "-c", script, sys.executable, write("ref", REFERENCES)]
    environment = child_environment(PYTHONUNBUFFERED="")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == status and message in done.stderr


def test_a_named_encoding_applies_to_translations_and_references(write):
    hypotheses, references = write("hyp", GOOD), write("ref", REFERENCES)
    words = ["score", "--sys", hypotheses, "--ref", references]
    expected = seqtrain(*words).out
    for path in (hypotheses, references):
        path.write_bytes(path.read_text("utf-8").encode("cp1252"))
    assert seqtrain(*words, "--encoding", "cp1252").out == expected


@pytest.mark.parametrize("language", ["de", "zh"])
def test_added_metrics_are_sacrebleus(write, language):
    files = ["-s", write("sys", GOOD), "-r", write("a", REFERENCES), write("b", BAD)]
    out = seqtrain("score", *files, "-t", language, "--add-metrics", "ter", "chrf++").out
    asian = {"normalized": True, "asian_support": True} if language == "zh" else {}
    expected = []
    for metric in (sacrebleu.CHRF(word_order=2), sacrebleu.TER(**asian)):
        result = metric.corpus_score(GOOD, [REFERENCES, BAD])
        expected.append(result.format(width=2, signature=str(metric.get_signature())))
    assert out.splitlines()[2:] == expected


@given(
    st.lists(st.tuples(*[st.text("ab .Я", max_size=12)] * 3), min_size=1, max_size=9),
    st.integers(1, 9),
)
def test_the_sums_of_any_parts_give_sacrebleus_scores(rows, size):
    scorer = Scorer(BleuOptions(add_metrics=["chrf++", "ter"]), "en")
    parts = [list(zip(*rows[n : n + size], strict=True)) for n in range(0, len(rows), size)]
    with mock.patch.object(scoring, "_SENTENCES_AT_ONCE", 2):
        found = scorer.scores([scorer.sums(part[0], part[1:]) for part in parts])
    system, *references = zip(*rows, strict=True)
    metrics = sacrebleu.BLEU(), sacrebleu.CHRF(), sacrebleu.CHRF(word_order=2), sacrebleu.TER()
    expected = [metric.corpus_score(system, references).score for metric in metrics]
    assert [score.value for score in found.values()] == pytest.approx(expected)


def test_the_significance_test_is_sacrebleus(write):
    systems = {str(write(name, lines)): lines for name, lines in (("a", GOOD), ("b", ALSO_GOOD))}
    flags = ["-r", write("ref", REFERENCES), "--resamples", 200, "--add-metrics", "ter"]
    found = scores(*flags, "-s", *systems)
    metrics = {"b": sacrebleu.BLEU(), "c": sacrebleu.CHRF(), "t": sacrebleu.TER()}
    signatures, results = PairedTest(list(systems.items()), metrics, [REFERENCES], "bs", 200)()
    assert [(s["metric"], s["signature"], s["p_value"], s["ci95"]) for s in found] == [
        (name, str(signature), result.p_value, pytest.approx(result.ci, abs=1e-3))
        for name, signature in signatures.items()
        for result in results[name]
    ]


def test_spbleu_with_a_named_model_and_with_sacrebleus_own(write, tmp_path, monkeypatch):
    def offline(url, path):
        raise OSError("no network")

    monkeypatch.setattr(tokenizer_spm, "download_file", offline)
    monkeypatch.setattr(tokenizer_spm, "SACREBLEU_DIR", str(tmp_path))
    files = ["-s", write("sys", GOOD), "-r", write("ref", REFERENCES)]
    error = seqtrain("score", *files, "--tokenize", "flores200", status=2).err
    assert "no network" in error and "--spbleu-model" in error

    model = tmp_path / "models" / os.path.basename(tokenizer_spm.SPM_MODELS["flores200"]["url"])
    model.parent.mkdir()
    with model.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(REFERENCES), model_writer=file, vocab_size=36, minloglevel=2
        )
    expected = sacrebleu.corpus_bleu(GOOD, [REFERENCES], tokenize="flores200").score
    fetched, _ = scores(*files, "--tokenize", "flores200")
    named, _ = scores(*files, "--spbleu-model", model)
    assert fetched["score"] == named["score"] == expected != scores(*files)[0]["score"]
    assert "tok:flores200" in fetched["signature"]
    assert f"tok:spm-{hashlib.sha256(model.read_bytes()).hexdigest()[:8]}" in named["signature"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--spbleu-model", "absent.model"], "absent.model"),
        (["--spbleu-model", "m", "--tokenize", "zh"], "exclude each other"),
        (["--add-metrics", "comet"], "chrf++, ter"),
        (["--resamples", 10**9], "at most"),
    ],
)
def test_bad_flags_are_refused(write, flags, message):
    files = ["-s", write("sys", GOOD), "-r", write("ref", REFERENCES)]
    assert message in seqtrain("score", *files, *flags, status=2).err


def test_blank_lines_score_as_in_sacrebleu_with_a_warning(write):
    full = ["a b c d e f g h i j k l", "", "m n o p", "q"]
    system, gappy = ["a b c d", "", "m n o p", " "], ["", "", *full[2:]]
    files = ["-s", write("sys", system), "-r", write("full", full), write("gappy", gappy)]
    done = seqtrain("score", "--json", *files)
    bleu = json.loads(done.out.splitlines()[0])["score"]
    assert bleu == sacrebleu.corpus_bleu(system, [full, gappy]).score
    assert bleu > 2 * sacrebleu.corpus_bleu(system, [full]).score
    assert "gappy has 1 blank line(s) where another file has text, from line 1" in done.err
    assert "brevity penalty" in done.err and "full has" not in done.err
    assert "sys has 1 blank line(s) where another file has text, from line 4" in done.err
