"""--report-accuracy and --ignore-prefix-size. tests/oracle compares them with fairseq's."""

import math

import pytest
import torch

from seqtrain.checkpoint.restore import load_model
from seqtrain.data.batch import source_side
from tests.support.commands import record
from tests.train.jobs import train


def test_loss_and_accuracy_leave_out_the_prefix(data, tmp_path):
    ranked = "--best-checkpoint-metric accuracy --maximize-best-checkpoint-metric"
    train(data, tmp_path, f"--max-update 8 --report-accuracy --ignore-prefix-size 2 {ranked}")
    loaded = load_model(tmp_path / "checkpoint_last.pt")
    model, words = loaded.model.requires_grad_(False), loaded.vocabulary
    right, nats, tokens = [], 0.0, 0
    sides = [(data.parent / f"valid.{side}").read_text().splitlines() for side in ("src", "tgt")]
    for source_line, target_line in zip(*sides, strict=True):
        labels = words.target.encode(target_line.split())
        source = source_side([words.source.encode(source_line.split())], pad=1)
        target = source_side([[words.target.eos, *labels[:-1]]], pad=1)
        logits = model.logits(model.decoder(target, model.encoder(source), source))[0, 2:]
        counted = torch.tensor(labels)[2:]
        right += (logits.argmax(1) == counted).tolist()
        nats += torch.nn.functional.cross_entropy(logits, counted, reduction="sum").item()
        tokens += len(labels)
    entry = record(tmp_path, "valid")[-1]
    assert any(right) and entry["extra"] == {
        "accuracy": pytest.approx(100 * sum(right) / len(right))
    }
    assert entry["loss"] == pytest.approx(nats / tokens / math.log(2), rel=1e-4)
    assert (
        list(entry["best"]) == ["accuracy"] and "accuracy" in record(tmp_path, "train")[0]["extra"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [("", "needs --report-accuracy"), ("--report-accuracy", "with the worst accuracy")],
)
def test_ranking_by_accuracy_needs_its_flags(tmp_path, flags, message):
    assert (
        message
        in train("data", tmp_path, f"--best-checkpoint-metric accuracy {flags}", status=2).err
    )
