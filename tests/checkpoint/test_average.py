from dataclasses import replace

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint, write_checkpoint
from tests.checkpoint.tiny import tiny_checkpoint
from tests.support.commands import seqtrain


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for n, score in ((2, "10.500"), (9, "9.250"), (10, "9.750")):
        checkpoint = tiny_checkpoint(n, share_all_embeddings=True)
        for name in (f"{n}", f"_1_{n}0", f".best_loss_{score}1"):
            write_checkpoint(checkpoint, folder / f"checkpoint{name}.pt")
    write_checkpoint(tiny_checkpoint(decoder_ffn_embed_dim=8), folder / "wide.pt")
    write_checkpoint(tiny_checkpoint(words="a c b", share_all_embeddings=True), folder / "words.pt")
    tied = {"share_all_embeddings": True}
    write_checkpoint(tiny_checkpoint(**tied, decoder_attention_heads=1), folder / "heads.pt")
    write_checkpoint(tiny_checkpoint(**tied, activation_fn="gelu"), folder / "gelu.pt")
    write_checkpoint(tiny_checkpoint(**tied, dropout=0.5), folder / "checkpoint2-dropout.pt")
    reverse = tiny_checkpoint(**tied)
    reverse.vocabulary = replace(reverse.vocabulary, default_direction=("tgt", "src"))
    write_checkpoint(reverse, folder / "reverse.pt")
    return folder


@pytest.mark.parametrize(
    ("words", "taken"),
    [
        ("checkpoint2.pt checkpoint10.pt checkpoint9.pt", [2, 10, 9]),
        ("checkpoint2.pt checkpoint2-dropout.pt", [2, 1]),
        (". --num-epoch-checkpoints 2", [10, 9]),
        (". --num-epoch-checkpoints 2 --checkpoint-upper-bound 9", [9, 2]),
        (". --num-update-checkpoints 1 --checkpoint-upper-bound 99", [9]),
        (". --num-best-checkpoints 2", [9, 10]),
    ],
)
def test_the_mean_of_the_chosen_and_the_rest_of_the_first(run, tmp_path, monkeypatch, words, taken):
    monkeypatch.chdir(run)
    seqtrain("average", "--output", tmp_path / "mean.pt", "--inputs", *words.split())
    mean = load_checkpoint(tmp_path / "mean.pt")
    models = [tiny_checkpoint(n, share_all_embeddings=True).model for n in taken]
    expected = {name: torch.stack([m[name] for m in models]).mean(0) for name in models[0]}
    torch.testing.assert_close(mean.model, expected)
    assert mean.progress.num_updates == taken[0] and "gates" not in mean.parts


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (". --num-epoch-checkpoints 4", "holds 3 files named checkpointE.pt, not the 4"),
        ("typo --num-epoch-checkpoints 4", "typo: there is no such directory"),
        (".", "add --num-epoch-checkpoints"),
        ("checkpoint2.pt typo.pt", "typo.pt: cannot be read"),
        (
            "checkpoint2.pt wide.pt",
            "wide.pt: this checkpoint differs from checkpoint2.pt in decoder.layers.0.fc1",
        ),
        ("checkpoint2.pt words.pt", "words.pt: this checkpoint has other dictionaries"),
        ("checkpoint2.pt heads.pt", "in --decoder-attention-heads 2 -> 1"),
        ("checkpoint2.pt gelu.pt", "in --activation-fn relu -> gelu"),
        ("checkpoint2.pt reverse.pt", "another direction"),
        ("checkpoint2.pt .", "is a directory"),
        ("checkpoint2.pt --output ./checkpoint2.pt", "--output would replace --inputs"),
        ("checkpoint2.pt --checkpoint-upper-bound 3", "needs --num-epoch-checkpoints"),
    ],
)
def test_mistakes_are_named_and_write_nothing(run, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(run)
    output = tmp_path / "mean.pt"
    outcome = seqtrain("average", "--output", output, "--inputs", *words.split(), status=2)
    assert message in outcome.err and not output.exists()
