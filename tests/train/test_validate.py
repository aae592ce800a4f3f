"""The `validate` command."""

import pytest

from tests.support.commands import record, seqtrain
from tests.train.jobs import train


def test_an_override_that_is_said_to_have_no_effect_has_none(data, tmp_path):
    smoothed = "--criterion label_smoothed_cross_entropy --label-smoothing 0.3"
    train(data, tmp_path, f"{smoothed} --max-update 9")
    model, log = tmp_path / "checkpoint_last.pt", tmp_path / "metrics.jsonl"
    overrides = ("--model-overrides", '{"label_smoothing": 0}')
    seqtrain("validate", data, "--path", model, "--metrics-file", log, *overrides)
    *_, in_training, overridden = record(tmp_path, "valid")
    assert overridden["loss"] == pytest.approx(in_training["loss"], abs=1e-4)
