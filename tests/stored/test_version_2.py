"""Files of format version 2 must open, resume and translate the same in every later release.

Commit 31f16e2 wrote them, so never make them again. Each folder holds a job that SIGTERM stopped.
Its expected.json has the command, the stopped model's translations, and the losses of the same
job when nothing stopped it.

    auto           the default recipe, from text
    multilingual   three directions, from text
    lora           LoRA on a small NLLB, which gains a language and new pieces
    directory      a data directory with a SentencePiece model for each language
"""

import json
import shutil
from pathlib import Path

import pytest

from seqtrain.checkpoint.files import load_checkpoint
from tests.support.commands import curve, record, seqtrain

STORED = Path(__file__).with_name("version_2")
JOBS = ["auto", "multilingual", "lora", "directory"]


@pytest.fixture
def job(request, tmp_path, monkeypatch):
    """Works in a copy of the stopped job, on a machine that has not prepared its text."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / request.param))
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    return json.loads(Path("expected.json").read_text())


def assert_ends_as_the_unbroken_run(job, run):
    assert curve(run) == pytest.approx(job["losses"], abs=2e-4)
    validations = [entry["loss"] for entry in record(run, "valid")]
    assert validations == pytest.approx(job["validation_losses"], abs=2e-4)
    stored = load_checkpoint(STORED / Path.cwd().name / "run")
    assert load_checkpoint(run).vocabulary == stored.vocabulary


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_the_checkpoint_translates_the_same(job):
    text = "".join(f"{line}\n" for line in job["translations"]).encode()
    flags = "--path", "run/checkpoint_last.pt", "--cpu", *job["translate_flags"].split()
    output = seqtrain("translate", *flags, "--no-guard", stdin=text).out  # One of them loops.
    assert output.split("\n")[:-1] == list(job["translations"].values())


@pytest.mark.parametrize("way", ["command", "config"])
@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_the_stopped_run_resumes_with_the_same_losses(job, way):
    words = job["command"].split() if way == "command" else ["--config", "run/config.toml"]
    log = seqtrain("train", *words, "--save-dir", "run").out
    assert f"@ {job['stopped_at']} updates)" in log
    assert_ends_as_the_unbroken_run(job, "run")


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_its_configuration_repeats_the_run_from_the_start(job):
    seqtrain("train", "--config", "run/config.toml", "--save-dir", "again")
    assert_ends_as_the_unbroken_run(job, "again")


@pytest.mark.parametrize("job", ["lora"], indirect=True)
def test_the_fine_tuning_resumes_without_its_base_model(job):
    shutil.rmtree("base")
    seqtrain("train", *job["command"].split(), "--save-dir", "run")
    assert_ends_as_the_unbroken_run(job, "run")
