"""--eval-bleu, and its agreement with the other ways to a BLEU."""

import json
import re

import pytest
import sacrebleu

from tests.support.commands import TINY, record, seqtrain, seqtrain_process
from tests.support.corpora import make_data

SEARCH = ["--beam", 3, "--max-len-b", 14, "--lenpen", 0.6]
EVAL_BLEU = ["--eval-bleu", "--eval-bleu-args", '{"beam": 3, "max_len_b": 14, "lenpen": 0.6}']
BY_BLEU = ["--best-checkpoint-metric", "bleu", "--maximize-best-checkpoint-metric"]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    return make_data(folder, "--spm-vocab-size", "26", task="copy", lengths=(3, 6), valid=21)


def training(data, save_dir, *flags):
    return ["train", data, *TINY, "--cpu", "--dropout", 0, "--save-dir", save_dir, *flags]


@pytest.fixture(scope="module")
def trained(pieces, tmp_path_factory):
    """The save directory and the log of a run that is far from perfect and far from nothing."""
    run = tmp_path_factory.mktemp("run")
    schedule = [
        "--batch-size",
        16,
        "--max-epoch",
        12,
        "--validate-interval",
        4,
        "--save-interval",
        4,
    ]
    flags = [*schedule, *EVAL_BLEU, *BY_BLEU, "--eval-bleu-print-samples"]
    return run, seqtrain(*training(pieces, run, *flags)).out


def signed_bleu(output):
    return re.findall(r"(BLEU\|\S+) = (\d+\.\d\d)", output)[-1]


def test_validation_generation_and_sacrebleu_agree(pieces, trained):
    run, log = trained
    model, text = ["--path", run / "checkpoint_last.pt", "--cpu", *SEARCH], pieces.parent
    generated = seqtrain("generate", pieces, *model, "--gen-subset", "valid", "--quiet").out
    translated = seqtrain("translate", *model, "--input", text / "valid.src").out
    scored = seqtrain("score", "--ref", text / "valid.tgt", stdin=translated.encode()).out

    metric, references = sacrebleu.BLEU(), (text / "valid.tgt").read_text().splitlines()
    expected = metric.corpus_score(translated.splitlines(), [references]).score
    assert 5 < expected < 99
    assert record(run, "valid")[-1]["bleu"] == pytest.approx(expected, abs=0.005)
    signed = (f"BLEU|{metric.get_signature()}", f"{expected:.2f}")
    assert signed_bleu(log) == signed_bleu(generated) == signed_bleu(scored) == signed
    for output in (log, generated):
        assert "subwords joined, text detokenized" in output and "chrF2|" in output
    assert "example hypothesis: w" in log


def test_the_best_checkpoint_has_the_best_bleu(pieces, trained):
    run, _ = trained
    flags = ["--path", run / "checkpoint_best.pt", "--cpu", *SEARCH, "--gen-subset", "valid"]
    best = max(entry["bleu"] for entry in record(run, "valid"))
    assert float(signed_bleu(seqtrain("generate", pieces, *flags).out)[1]) == pytest.approx(
        best, abs=0.005
    )


def revalidation(pieces, trained, save_dir, *flags):
    start = ["--finetune-from-model", trained[0] / "checkpoint_last.pt"]
    return training(pieces, save_dir, *start, "--lr", 1e-12, "--max-update", 1, *EVAL_BLEU, *flags)


@pytest.mark.parametrize("batches", ["--pack --max-tokens 64", "--input-shapes 8x8 2x32"])
def test_the_batching_mode_changes_no_bleu(pieces, trained, tmp_path, batches):
    seqtrain(*revalidation(pieces, trained, tmp_path, *batches.split()))
    assert record(tmp_path, "valid")[-1]["bleu"] == record(trained[0], "valid")[-1]["bleu"]


@pytest.mark.slow
def test_two_workers_share_the_translating(pieces, trained, tmp_path):
    flags = ["--batch-size", 8, "--distributed-world-size", 2]
    seqtrain_process(*revalidation(pieces, trained, tmp_path, *flags))
    assert record(tmp_path, "valid")[-1]["bleu"] == record(trained[0], "valid")[-1]["bleu"]


def test_fairseqs_flags_join_subwords_and_detokenize(tmp_path):
    for language in ("en", "de"):
        (tmp_path / f"text.{language}").write_text("Hal@@ lo , sag@@ te er &quot; laut &quot; .\n")
    prefixes = ["--trainpref", tmp_path / "text", "--validpref", tmp_path / "text"]
    seqtrain("preprocess", "-s", "en", "-t", "de", *prefixes, "--destdir", tmp_path / "bin")
    flags = ["--batch-size", 1, "--max-update", 1, "--no-save", *EVAL_BLEU, "--eval-tokenized-bleu"]
    flags += ["--eval-bleu-print-samples", "--eval-bleu-remove-bpe", "--eval-bleu-detok", "moses"]
    log = seqtrain(*training(tmp_path / "bin", tmp_path / "run", *flags)).out
    assert 'example reference: Hallo, sagte er "laut".' in log and "tok:none" in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--eval-bleu", "--eval-bleu-args", json.dumps({"baem": 2})], "baem"),
        (["--eval-bleu", "--eval-bleu-args", json.dumps({"beam": "wide"})], "whole number"),
        (["--eval-bleu", "--eval-bleu-detok-args", json.dumps({"lang": "de"})], "'lang'"),
        (["--eval-bleu-remove-bpe"], "without --eval-bleu"),
    ],
)
def test_bad_flags_stop_the_run_before_it_trains(data, tmp_path, flags, message):
    words = training(data, tmp_path, "--batch-size", 8, "--max-update", 1, *flags)
    assert message in seqtrain(*words, status=2).err
    assert not list(tmp_path.glob("*.pt"))
