"""Files that seqtrain 0.1 wrote must open, resume and translate the same in every later version.

Never make them again: a new format gets a folder of its own. The text is the task "copy" of
tests/support/corpora.py, run/config.toml holds the job's flags, and expected.json has the
translations and the next losses that this version gave.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.commands import curve, record, seqtrain

STORED = Path(__file__).with_name("version_1")
CHECKPOINT = STORED / "run/checkpoint_last.pt"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_the_checkpoint_translates_raw_text_the_same():
    assert torch.load(CHECKPOINT, weights_only=True)["version"] == 1
    text = "".join(f"{line}\n" for line in EXPECTED["translations"]).encode()
    output = seqtrain("translate", "--path", CHECKPOINT, "--cpu", stdin=text).out
    assert output.splitlines() == list(EXPECTED["translations"].values())


def test_the_data_directory_gives_the_loss_in_the_record(tmp_path):
    flags = "--cpu", "--batch-size", 5, "--metrics-file", tmp_path / "metrics.jsonl"
    seqtrain("validate", STORED / "data", "--path", CHECKPOINT, *flags)
    found, stored = (record(folder, "valid")[-1] for folder in (tmp_path, STORED / "run"))
    assert found["ntokens"] == stored["ntokens"]
    assert found["loss"] == pytest.approx(stored["loss"], abs=1e-4)


def test_the_run_resumes_mid_epoch_and_adds_to_its_record(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    before, after = curve(run), EXPECTED["next_losses"]
    flags = "--save-dir", run, "--max-update", len(before) + len(after)
    log = seqtrain("train", STORED / "data", "--config", run / "config.toml", *flags).out
    assert "WARNING" not in log
    assert curve(run) == pytest.approx(before + after, abs=1e-4)


def test_the_record_can_be_compared():
    seqtrain("compare", STORED / "run", STORED / "run/metrics.jsonl")
