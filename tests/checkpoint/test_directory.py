import os
import threading

import pytest
import torch

from seqtrain.checkpoint.directory import SaveDirectory, SaveReason
from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.config.checkpoint import CheckpointOptions
from seqtrain.errors import InputError, RunError
from tests.checkpoint.tiny import tiny_checkpoint

# Three epochs of four updates, validated every second update.
SCORES = {2: 5.0, 4: 3.0, 6: 4.0, 8: 2.0, 10: 6.0, 12: 2.5}


def files_after_a_run(folder, **flags):
    """{name: the update that it holds}"""
    sign = -1 if flags.get("maximize_best_checkpoint_metric") else 1
    with SaveDirectory(CheckpointOptions(save_dir=str(folder), **flags)) as directory:
        for update, score in SCORES.items():
            is_best = all(sign * score <= sign * s for u, s in SCORES.items() if u < update)
            reason = SaveReason((update + 3) // 4, update, update % 4 == 0, score, is_best)
            directory.save(tiny_checkpoint(update, encoder_layers=0), reason)
    return {p.name[10:-3]: load_checkpoint(p).progress.num_updates for p in folder.glob("*")}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {"1": 4, "2": 8, "3": 12}),
        ({"save_interval": 2}, {"2": 8}),
        ({"keep_last_epochs": 2}, {"2": 8, "3": 12}),
        (
            {"no_epoch_checkpoints": True, "save_interval_updates": 6},
            {"_2_6": 6, "_3_12": 12},
        ),
        (
            {"keep_last_epochs": 1, "save_interval_updates": 2, "keep_interval_updates": 2}
            | {"keep_interval_updates_pattern": 6},
            {"3": 12, "_2_6": 6, "_2_8": 8, "_3_10": 10, "_3_12": 12},
        ),
    ],
)
def test_names_and_keep_rules(tmp_path, flags, expected):
    assert files_after_a_run(tmp_path, **flags) == {**expected, "_best": 8, "_last": 12}


@pytest.mark.parametrize(
    ("maximize", "expected"),
    [(False, {"2.000": 8, "2.500": 12, "3.000": 4}), (True, {"6.000": 10, "5.000": 2, "4.000": 6})],
)
def test_the_best_few_are_kept(tmp_path, maximize, expected):
    found = files_after_a_run(
        tmp_path,
        keep_best_checkpoints=3,
        maximize_best_checkpoint_metric=maximize,
        no_epoch_checkpoints=True,
        no_last_checkpoints=True,
    )
    assert found.pop("_best") == next(iter(expected.values()))
    assert {name.removeprefix(".best_loss_")[:5]: u for name, u in found.items()} == expected


def test_equal_scores_do_not_overwrite_each_other(tmp_path):
    options = CheckpointOptions(save_dir=str(tmp_path), keep_best_checkpoints=2)
    with SaveDirectory(options) as directory:
        for update, score in ((14, 3.602), (21, 3.596), (28, 3.596)):
            directory.save(tiny_checkpoint(update), SaveReason(1, update, False, score))
    kept = tmp_path.glob("checkpoint.best_*")
    assert {load_checkpoint(path).progress.num_updates for path in kept} == {21, 28}


def test_leftovers_of_a_longer_run_do_not_push_out_new_checkpoints(tmp_path):
    files_after_a_run(tmp_path)
    with SaveDirectory(CheckpointOptions(save_dir=str(tmp_path), keep_last_epochs=1)) as directory:
        directory.save(tiny_checkpoint(1), SaveReason(1, 1, True))
    assert load_checkpoint(tmp_path / "checkpoint1.pt").progress.num_updates == 1


def test_no_save_touches_nothing_and_the_optimiser_can_be_left_out(tmp_path):
    assert files_after_a_run(tmp_path / "none", no_save=True) == {}
    assert not (tmp_path / "none").exists()
    files_after_a_run(tmp_path / "slim", no_save_optimizer_state=True)
    assert load_checkpoint(tmp_path / "slim/checkpoint_last.pt").optimizer is None


def test_training_goes_on_during_a_save_and_a_failed_one_prunes_nothing(tmp_path, monkeypatch):
    may_fail = threading.Event()

    def fail_later(payload, file):
        may_fail.wait()
        raise OSError(5, "Input/output error")

    with SaveDirectory(CheckpointOptions(save_dir=str(tmp_path), keep_last_epochs=1)) as directory:
        directory.save(tiny_checkpoint(1), SaveReason(1, 1, True))
        directory.wait()
        monkeypatch.setattr(torch, "save", fail_later)
        directory.save(tiny_checkpoint(2), SaveReason(2, 2, True))
        directory.raise_failure()
        may_fail.set()
        with pytest.raises(RunError, match=r"checkpoint2\.pt: cannot be written: Input/output"):
            directory.wait()
    assert sorted(os.listdir(tmp_path)) == ["checkpoint1.pt", "checkpoint_last.pt"]


def test_a_save_directory_that_cannot_be_made_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    for name in ("file", "file/below"):
        options = CheckpointOptions(save_dir=str(tmp_path / name))
        with pytest.raises(InputError, match="another --save-dir"), SaveDirectory(options):
            pass
