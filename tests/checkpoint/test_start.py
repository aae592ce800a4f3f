from dataclasses import dataclass

import pytest

from seqtrain.checkpoint.files import write_checkpoint
from seqtrain.checkpoint.start import Start, find_start
from seqtrain.config.checkpoint import CheckpointOptions
from seqtrain.config.options import option
from seqtrain.config.parser import parse
from seqtrain.errors import InputError
from tests.checkpoint.tiny import tiny_checkpoint

LAST = "run/checkpoint_last.pt"
RESUME = Start(LAST, resumes=True)


@dataclass(kw_only=True)
class Job(CheckpointOptions):
    """A job."""

    lr: float = option(0.1, "a mark of a job")
    max_update: int = option(0, "no mark of a job")


def job(flags):
    return parse(Job, ["--save-dir", "run", *flags.split()], "train")


def saved_by(flags, url=LAST):
    write_checkpoint(tiny_checkpoint(encoder_layers=0, settings=job(flags).to_dict()), url)


def start_of(flags, fingerprint=""):
    settings = job(flags)
    return find_start(settings, settings.to_dict(), fingerprint)


@pytest.fixture(autouse=True)
def in_a_folder_with_a_base_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_by("", "base.pt")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", None),
        ("--reset-optimizer", None),
        ("--restore-file checkpoint_last.pt", None),
        ("--restore-file ./run/checkpoint_last.pt", None),
        ("--restore-file base.pt", Start("base.pt", False)),
        ("--restore-file base.pt --reset-meters", Start("base.pt", False, reset_meters=True)),
        ("--finetune-from-model base.pt", Start("base.pt", False, True, True, True, True)),
    ],
)
def test_a_first_start_does_as_asked_and_a_requeued_one_resumes(flags, expected):
    assert start_of(flags, "data") == expected
    saved_by(flags)
    assert start_of(flags, "data") == RESUME
    assert start_of(f"{flags} --max-update 9", "data") == RESUME


@pytest.mark.parametrize(
    ("before", "now", "data", "expected"),
    [
        ("", "--reset-optimizer", "data", Start(LAST, False, reset_optimizer=True)),
        ("--reset-optimizer", "--reset-optimizer --lr 1", "data", Start(LAST, False, True)),
        ("--reset-meters", "--reset-meters", "other", Start(LAST, True, reset_meters=True)),
        ("", "--restore-file base.pt", "data", Start("base.pt", False)),
        ("--reset-optimizer", "--lr 1", "other", RESUME),
        ("--finetune-from-model base.pt", "--finetune-from-model ./base.pt --lr 1", "data", RESUME),
        ("", "--finetune-from-model run --no-save", "data", Start(LAST, False, *[True] * 4)),
        ("", "--restore-file run", "data", RESUME),
    ],
)
def test_another_command_in_an_old_directory_gets_its_way(before, now, data, expected):
    saved_by(before)
    assert start_of(now, data) == expected


@pytest.mark.parametrize("name", [LAST, "run/checkpoint1.pt"])
@pytest.mark.parametrize(
    ("before", "data"),
    [
        ("", "data"),
        ("--finetune-from-model b.pt", "data"),
        ("--finetune-from-model base.pt", "new"),
    ],
)
def test_fine_tuning_in_another_jobs_directory_is_refused(before, data, name):
    saved_by(before, name)
    with pytest.raises(InputError, match="another --save-dir"):
        start_of("--finetune-from-model base.pt", data)


@pytest.mark.parametrize(
    ("now", "resets"), [("data", False), ("data:second", False), ("other:second", True)]
)
def test_a_fingerprint_of_the_first_directory_alone_still_matches(now, resets):
    saved_by("--reset-optimizer")
    assert start_of("--reset-optimizer", now).reset_optimizer == resets


@pytest.mark.parametrize("flags", ["", "--no-last-checkpoints", "--restore-file base.pt"])
def test_without_a_last_checkpoint_a_job_resumes_from_its_newest(flags):
    saved_by(flags, "run/checkpoint1.pt")
    saved_by(flags, "run/checkpoint_2_7.pt")
    assert start_of(flags) == Start("run/checkpoint_2_7.pt", resumes=True)


def test_starting_afresh_among_another_commands_checkpoints_is_not_quiet(caplog):
    saved_by("", "run/checkpoint1.pt")
    assert start_of("--lr 1") is None
    assert "not resuming from run/checkpoint1.pt" in caplog.text


def test_damage_never_sends_a_requeued_job_back_to_its_base_model(tmp_path):
    saved_by("--restore-file base.pt", "run/checkpoint1.pt")
    (tmp_path / LAST).touch()
    with pytest.raises(InputError, match=r"newest good checkpoint there is run/checkpoint1\.pt"):
        start_of("--restore-file base.pt")
    assert start_of("--restore-file run/checkpoint1.pt") == Start("run/checkpoint1.pt", True)


def test_a_name_in_the_save_directory_gets_a_hint():
    saved_by("", "run/checkpoint1.pt")
    with pytest.raises(InputError, match=r"Did you mean run/checkpoint1\.pt"):
        start_of("--restore-file checkpoint1.pt")


@pytest.mark.parametrize("flag", ["--reset-meters", "--restore-file base.pt"])
def test_finetuning_excludes_the_other_ways_to_start(flag):
    with pytest.raises(InputError, match=f"cannot go with {flag.split()[0]}"):
        job(f"--finetune-from-model base.pt {flag}")
