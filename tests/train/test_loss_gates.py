"""--target_train_loss and --target_valid_loss, through `train`."""

import json
import math
import shutil

import pytest
import torch

from tests.support.commands import curve, record, seqtrain
from tests.support.corpora import make_data
from tests.train.jobs import checkpoint, contents, train


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(data, folder, "--max-epoch 2 --valid-subset valid,test")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_the_gates_judge_the_last_epochs_loss_per_token_and_the_first_subset(data, tmp_path):
    gates = "--target_train_loss 100 --target_valid_loss 0.5"
    err = train(data, tmp_path, f"--max-epoch 2 --valid-subset valid,test {gates}", status=3).err
    last = [update for update in record(tmp_path, "train") if update["epoch"] == 2]
    loss = sum(u["loss"] * u["ntokens"] for u in last) / sum(u["ntokens"] for u in last)
    valid = [entry["loss"] for entry in record(tmp_path, "valid") if entry["subset"] == "valid"][-1]

    (result,) = record(tmp_path, "result")
    assert result["status"] == 3
    assert [(gate["target"], gate["value"], gate["passed"]) for gate in result["gates"]] == [
        (100, pytest.approx(loss), True),
        (0.5, valid, False),
    ]
    assert f"is {valid:g}, which is not below the target 0.5" in err
    assert checkpoint(tmp_path)["progress"]["num_updates"] == 10


@pytest.mark.parametrize(
    ("gate", "kind", "index"), [("train", "epoch", -1), ("valid", "valid", -2)]
)
def test_a_rerun_trains_nothing_and_holds_only_strictly_below(data, run, gate, kind, index):
    loss, before, report = record(run, kind)[index]["loss"], contents(run), run.parent / "r.json"
    for target, status in ((loss, 3), (loss, 3), (math.nextafter(loss, math.inf), 0)):
        flags = f"--max-epoch 2 --valid-subset valid,test --target_{gate}_loss {target!r}"
        assert "nothing was trained" in train(data, run, f"{flags} --json {report}", status).out
        assert json.loads(report.read_text())["status"] == status
    assert curve(run, "num_updates") == list(range(1, 11))
    assert contents(run) == before


@pytest.mark.parametrize("flags", ["--disable-validation", "--validate-after-updates 99"])
@pytest.mark.parametrize("resumes", [False, True])
def test_no_validation_of_the_final_weights_never_passes(data, run, tmp_path, flags, resumes):
    flags += " --max-update 11" if resumes else " --max-update 1"
    outcome = train(data, run if resumes else tmp_path, f"{flags} --target_valid_loss inf", 3)
    assert "no validation ran" in outcome.err


def test_another_subsets_loss_is_measured_for_the_gate(data, run, tmp_path):
    flags = "--valid-subset", "test", "--metrics-file", tmp_path / "metrics.jsonl"
    seqtrain("validate", data, "--path", run, *flags)
    loss = record(tmp_path, "valid")[0]["loss"]
    for margin, status in ((1e-3, 0), (-1e-3, 3)):
        train(
            data,
            run,
            f"--max-epoch 2 --valid-subset test --target_valid_loss {loss + margin}",
            status,
        )


def test_no_update_never_passes(data, tmp_path):
    flags = "--stop-min-lr 1 --target_train_loss inf"
    assert "no update was made" in train(data, tmp_path, flags, status=3).err


@pytest.mark.parametrize("precision", ["", "--bf16", "--fp16 --min-loss-scale 16", "--amp --bf16"])
def test_a_nan_in_training_never_passes_nor_on_a_rerun(data, run, tmp_path, precision):
    poisoned = checkpoint(run)
    poisoned["model"]["decoder.layers.0.fc2.bias"][0] = math.nan
    torch.save(poisoned, tmp_path / "nan.pt")
    flags = f"{precision} --finetune-from-model {tmp_path / 'nan.pt'} --max-update 2"
    for _ in range(2):
        outcome = train(data, tmp_path / "new", f"{flags} --target_train_loss inf", status=4)
        assert "the loss is nan" in outcome.err
        assert record(tmp_path / "new", "result")[-1]["status"] == 4


@pytest.mark.parametrize("precision", ["", "--bf16", "--fp16"])
def test_a_nan_in_validation_alone_never_passes_nor_on_a_rerun(tmp_path, precision):
    data = make_data(tmp_path, train=40, lengths=(1, 3))
    flags = "--max-update 1"
    train(data, tmp_path / "base", flags)
    poisoned = checkpoint(tmp_path / "base")
    # Finite, so it can be saved; but it overflows, and only validation has an unknown word.
    poisoned["model"]["encoder.embed_tokens.weight"][3] = 6e4 if precision == "--fp16" else 3e38
    torch.save(poisoned, tmp_path / "huge.pt")
    for side in ("src", "tgt"):
        (tmp_path / f"odd.{side}").write_text("unheard w1\n")
    text = f"--trainpref {tmp_path}/train --validpref {tmp_path}/odd --data-cache {tmp_path}/cache"
    flags += f" {text} {precision} --finetune-from-model {tmp_path}/huge.pt --target_valid_loss inf"
    for _ in range(2):
        assert "validation loss is nan" in train(None, tmp_path / "run", flags, status=4).err
