"""Batching as `seqtrain train` shows it."""

import pytest

import seqtrain as package
from tests.support.commands import TINY, curve, record, seqtrain
from tests.support.corpora import write_corpus

MODES = ["--max-tokens 64", "--input_shapes 8x8 4*16", "--pack --max-tokens 64"]


@pytest.mark.parametrize("mode", MODES)
def test_training_counts_the_skipped_pair_and_gives_its_line(tmp_path, mode):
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


def test_sampling_is_new_each_epoch_survives_a_resume_and_spares_evaluation(tmp_path):
    text = write_corpus(tmp_path / "text", train=60, words=30)

    def train(name, *flags):
        seqtrain(
            *("train", "-s", "src", "-t", "tgt", "--trainpref", text / "train"),
            *("--validpref", text / "valid", "--spm-vocab-size", 60, "--data-cache", tmp_path),
            *("--cpu", *TINY, "--pack", "--max-tokens", 256, "--save-dir", tmp_path / name, *flags),
        )
        return tmp_path / name

    def tokens(run, kind):
        return [entry["ntokens"] for entry in record(run, kind)]

    sampling = ["--sentencepiece-enable-sampling", "--sentencepiece-alpha", 0.3]
    plain, whole = train("plain", "--max-epoch", 1), train("whole", *sampling, "--max-epoch", 3)
    assert len({*tokens(plain, "epoch"), *tokens(whole, "epoch")}) == 4
    assert set(tokens(whole, "valid")) == set(tokens(plain, "valid"))

    train("resumed", *sampling, "--max-update", record(whole, "epoch")[0]["num_updates"] + 1)
    assert curve(train("resumed", *sampling, "--max-epoch", 3)) == curve(whole)

    translator = package.load(whole / "checkpoint_last.pt", cpu=True, max_len_b=3, batch_size=1)
    assert len({best[0].score for best in translator.nbest(["w12 w23 w17 w28"] * 8)}) == 1
