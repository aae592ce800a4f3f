"""Published fairseq command lines run as they are written, with a small model and an end.

tests/xla runs Google's on XLA.
"""

import pytest
import sacrebleu

from tests.stored.test_version_1 import CHECKPOINT, STORED
from tests.support import recipes
from tests.support.commands import curve, record, seqtrain


def test_iwslt(tmp_path, monkeypatch):
    data = recipes.preprocess_english_german(tmp_path)
    monkeypatch.chdir(tmp_path)
    seqtrain("train", data, *recipes.IWSLT_TRAIN, *recipes.SMALL_MODEL, "--max-epoch", 2)
    assert [entry["bleu"] >= 0 for entry in record("checkpoints", "valid")] == [True, True]
    best = "checkpoints/checkpoint_best.pt"
    output = seqtrain("generate", data, "--path", best, *recipes.IWSLT_GENERATE).out
    assert output.count("\nH-") == 4 and "Generate test with beam=5: BLEU4 = " in output


@pytest.mark.parametrize("flags", [[], ["--update-freq", "16"]])
def test_wmt(tmp_path, monkeypatch, flags):
    data = recipes.preprocess_english_german(tmp_path, *recipes.WMT_PREPROCESS)
    monkeypatch.chdir(tmp_path)
    seqtrain("train", data, *recipes.WMT_TRAIN, *flags, *recipes.SMALL_MODEL, "--max-epoch", 10)
    assert len(curve("checkpoints")) >= 5  # The first few may overflow.
    seqtrain(
        "average", "--inputs", "checkpoints", "--num-epoch-checkpoints", 10, "--output", "a.pt"
    )
    output = seqtrain("generate", data, "--path", "a.pt", *recipes.WMT_GENERATE).out
    assert output.count("\nH-") == 4 and "Generate test with beam=4: BLEU4 = " in output


def test_googles_job_runs_under_use_gpu_and_its_speed_check_reads_the_log(tmp_path):
    data = recipes.preprocess_english_german(tmp_path, "--joined-dictionary")
    flags = [*recipes.GOOGLE_TRAIN, *recipes.GOOGLE_CHECKPOINT, *recipes.SMALL_MODEL, "--use_gpu"]
    log = seqtrain("train", data, *flags, "--max-epoch=2", f"--save-dir={tmp_path}").out
    assert recipes.googles_wps(log) == pytest.approx(record(tmp_path, "epoch")[-1]["wps"], abs=1)


@pytest.mark.parametrize("scoring", ["bleu", "sacrebleu"])
def test_googles_bleu_check_reads_the_score(scoring):
    flags = [*recipes.GOOGLE_GENERATE, "--scoring", scoring, "--remove-bpe", "sentencepiece"]
    flags.remove("--quiet")
    output = seqtrain("generate", STORED / "data", "--path", CHECKPOINT, *flags).out
    lines = [line.split("\t") for line in output.splitlines()]
    found, wanted = ([w[-1] for w in lines if w[0].startswith(tag)] for tag in ("D-", "T-"))
    assert recipes.googles_bleu(output) == int(sacrebleu.corpus_bleu(found, [wanted]).score) > 0
