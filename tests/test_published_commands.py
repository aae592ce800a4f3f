"""fairseq's published recipes run as they are written, with a small model and an end."""

import pytest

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
