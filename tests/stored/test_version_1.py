"""Files that seqtrain 0.1 wrote must open, resume and translate the same in every later version.

Never make them again: a new format gets a folder of its own. The text is the task "copy" of
tests/support/corpora.py, run/config.toml holds the job's flags, and expected.json has the
translations and the next losses that this version gave.

from_text/ holds a --trainpref run under an automatic recipe, which SIGTERM stopped at update 12.
Its expected.json has the command, and the losses of the same job when nothing stopped it.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.metrics.curves import read_curve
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


def test_the_record_holds_the_values_that_were_written():
    read = read_curve(str(STORED / "run"))
    assert (read.end, read.status, read.precision) == (102, 0, "fp32")
    assert [point.last for point in read.points] == list(range(1, 103))
    first = {"loss": 4.950494, "gnorm": 1.505668, "lr": 0.0015, "ntokens": 347, "nsentences": 56}
    assert {name: read.points[0].values[name] for name in first} == pytest.approx(first)
    assert read.validations["valid"][-1].values["loss"] == pytest.approx(0.900454)
    assert read.settings["adam_betas"] == [0.9, 0.98]


def test_the_record_agrees_with_its_job_run_again_and_with_no_other(tmp_path):
    job = STORED / "data", "--config", STORED / "run/config.toml", "--max-update", 5
    for seed, status in ((1, 0), (2, 3)):
        run = tmp_path / str(seed)
        seqtrain("train", *job, "--seed", seed, "--save-dir", run)
        seqtrain("compare", STORED / "run", run, "--last-update", 5, status=status)


@pytest.fixture
def from_text(tmp_path, monkeypatch):
    """Works in a copy of the stopped run, on a machine that has not prepared its text."""
    monkeypatch.chdir(shutil.copytree(STORED / "from_text", tmp_path / "from_text"))
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    return json.loads(Path("expected.json").read_text())


def vocabulary_in(run):
    return load_checkpoint(Path(run, "checkpoint_last.pt")).vocabulary.to_state()


@pytest.mark.parametrize("way", ["command", "config"])
def test_a_stopped_run_from_text_resumes_with_its_recipe_and_tokenizer(from_text, way):
    words = from_text["command"].split() if way == "command" else ["--config", "run/config.toml"]
    log = seqtrain("train", *words, "--save-dir", "run").out
    assert "(epoch 2 @ 12 updates)" in log and "WARNING" not in log
    assert way == "config" or "settings changed" not in log
    assert curve("run") == pytest.approx(from_text["losses"], abs=1e-4)
    validations = [entry["loss"] for entry in record("run", "valid")]
    assert validations == pytest.approx(from_text["validation_losses"], abs=1e-4)
    assert vocabulary_in("run") == vocabulary_in(STORED / "from_text/run")


def test_it_keeps_its_tokenizer_through_further_stops_and_in_another_folder(from_text):
    command = ["train", *from_text["command"].split()]
    restored = ["--restore-file", "run/checkpoint_last.pt", "--save-dir", "moved"]
    for flags in (restored, [], []):
        updates = torch.load("run/checkpoint_last.pt", weights_only=True)["progress"]["num_updates"]
        assert "WARNING" not in seqtrain(*command, *flags, "--max-update", updates + 1).out
    seqtrain("train", "--config", "run/config.toml", "--max-update", 1, "--save-dir", "again")
    for run in ("moved", "run", "again"):
        assert vocabulary_in(run) == vocabulary_in(STORED / "from_text/run")


def test_its_command_gives_a_new_run_a_tokenizer_with_bytes_which_its_config_keeps(from_text):
    seqtrain("train", *from_text["command"].split(), "--max-update", 1, "--save-dir", "new")
    seqtrain("train", "--config", "new/config.toml", "--save-dir", "again")
    assert "<0xFF>" in vocabulary_in("new")["source"]
    assert vocabulary_in("again") == vocabulary_in("new")


def test_its_config_repeats_the_run_from_the_start(from_text):
    seqtrain("train", "--config", "run/config.toml", "--save-dir", "again")
    assert curve("again") == pytest.approx(from_text["losses"], abs=1e-4)
    assert vocabulary_in("again") == vocabulary_in("run")
