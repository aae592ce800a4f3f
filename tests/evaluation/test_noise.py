"""`evaluate --trainpref`, checked against the model's own forward pass."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from seqtrain.checkpoint.restore import load_model
from seqtrain.data.batch import JoinedIds, collate
from seqtrain.data.shapes import Shape
from seqtrain.evaluation import noise
from tests.evaluation.conftest import evaluate, run, write_pairs
from tests.support.commands import ROOT
from tests.support.decoding import random_lines

pytestmark = pytest.mark.usefixtures("work")


def loss_in_bits(loaded, source, target, direction=None):
    """Run the whole target through the decoder at once, as training does."""
    words = loaded.vocabulary.in_direction(*direction or loaded.vocabulary.default_direction)
    source = words.source.indices(words.source_tokenizer.encode(source))
    source = [*words.source_prefix(), *source, *words.source_suffix]
    target = [*words.target.indices(words.target_tokenizer.encode(target)), words.target.eos]
    shape, row = Shape(1, len(source), len(target) + len(words.forced_ids)), np.zeros(1, int)
    sides, start = (
        (JoinedIds.of([ids]) for ids in (source, target)),
        np.array([words.decoder_start]),
    )
    batch = collate(*sides, row, row, shape, loaded.vocabulary, decoder_start=start)
    with torch.no_grad():
        logits = loaded.model.logits(loaded.model.eval()(batch, None))[0, -len(target) :]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(target)).item() / math.log(2)


def written_losses():
    return [json.loads(line) for line in Path("losses.jsonl").read_text().splitlines()]


def test_pairs_are_ranked_by_their_loss_with_file_and_line(models, work, monkeypatch):
    monkeypatch.setattr(noise, "DEFAULT_BUFFER_LINES", 7)
    sources = [*random_lines(20), "", "w1", "unknown w2"]
    targets = [*random_lines(20, lengths=(1, 30), seed=4), "w1", "", "w3 unknown"]
    loaded = load_model(str(models[0]))
    expected = [loss_in_bits(loaded, *pair) for pair in zip(sources, targets, strict=True)]
    flags = ["--trainpref", write_pairs(sources, targets), "--worst", 5, "--losses", "losses.jsonl"]
    (ranking,) = evaluate("--path", models[0], *flags)["rankings"]
    assert [pair["loss"] for pair in written_losses()] == pytest.approx(expected, abs=1e-3)
    assert (ranking["pairs"], ranking["mean_loss"]) == (
        23,
        pytest.approx(np.mean(expected), abs=1e-3),
    )
    assert [(p["file"], p["line"], p["source"], p["target"]) for p in ranking["worst"]] == [
        ("test.src", n + 1, sources[n], targets[n]) for n in np.argsort(expected)[::-1][:5]
    ]


def test_language_tokens_are_given_and_not_scored():
    model, direction = ROOT / "tests/stored/version_2/lora/base", ("eng_Latn", "deu_Latn")
    text = write_pairs(["a dog runs"], ["ein Hund"], languages=direction)
    run(
        "--path",
        model,
        "--trainpref",
        text,
        "-s",
        direction[0],
        "-t",
        direction[1],
        "--losses",
        "losses.jsonl",
    )
    expected = loss_in_bits(load_model(str(model)), "a dog runs", "ein Hund", direction)
    assert written_losses()[0]["loss"] == pytest.approx(expected, abs=1e-3)


def test_pairs_that_are_too_long_are_named_and_left_out(models, work):
    rows = [("src", "tgt"), ("w1", "w2 " * 64), ("w1", "w2 " * 63), ("w1 " * 64, "w2")]
    work.write("train.tsv", "".join(f"{source}\t{target}\n" for source, target in rows))
    result = run("--path", models[0], "--trainpref", "train.tsv", "--losses", "losses.jsonl")
    assert "too long for the model, and are not ranked (train.tsv, lines 2, 4)" in result.err
    assert [pair["line"] for pair in written_losses()] == [3]
    assert "train.tsv, line 3" in result.out
