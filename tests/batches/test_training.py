"""Batching as `seqtrain train` shows it."""

import pytest

from tests.support.commands import TINY, record, seqtrain

MODES = ["--max-tokens 64", "--input_shapes 8x8 4*16", "--pack --max-tokens 64"]


@pytest.mark.parametrize("mode", MODES)
def test_s12_training_counts_the_skipped_pair_and_gives_its_line(tmp_path, mode):
    lines = ["a b", "a " * 15, "a " * 16, "b"]
    for side in ("src", "tgt"):
        (tmp_path / f"text.{side}").write_text("\n".join(lines) + "\n")
    corpus = ["-s", "src", "-t", "tgt", "--trainpref", tmp_path / "text"]
    seqtrain("preprocess", *corpus, "--destdir", tmp_path / "bin")
    outcome = seqtrain(
        *("train", tmp_path / "bin", "--cpu", *TINY, *mode.split(), "--save-dir", tmp_path / "run"),
        *("--max-source-positions", 16, "--max-target-positions", 16),
        *("--max-epoch", 1, "--disable-validation"),
    )
    log = outcome.out + outcome.err
    assert "skipping 1 of 4 pairs" in log and "the end marker counts" in log
    assert "line 3: the source has 17 tokens" in log
    (epoch,) = record(tmp_path / "run", "epoch")
    assert (epoch["nsentences"], epoch["ntokens"]) == (3, 3 + 16 + 2)
