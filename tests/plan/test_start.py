"""Where a job starts, as a table."""

import pytest

from seqtrain.errors import InputError
from seqtrain.plan.data import is_same_data
from tests.plan.runs import LAST, plan, save

pytestmark = pytest.mark.usefixtures("folder")
RESUME = f"RESUME {LAST}"
ALL_RESETS = "reset_lr_scheduler reset_meters reset_dataloader"


def start_of(command):
    start = plan(command).start
    resets = [name for name in ALL_RESETS.split() if getattr(start, name)]
    return " ".join([start.kind.name, start.url, *resets]).strip()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "FRESH"),
        ("--reset-optimizer", "FRESH"),
        ("--restore-file checkpoint_last.pt", "FRESH"),
        ("--restore-file ./run/checkpoint_last.pt", "FRESH"),
        ("--restore-file base.pt", "RESTORE base.pt"),
        ("--restore-file base.pt --reset-meters", "RESTORE base.pt reset_meters"),
        ("--restore-file base.pt --reset-optimizer", "FINE_TUNE base.pt"),
        ("--finetune-from-model base.pt", f"FINE_TUNE base.pt {ALL_RESETS}"),
    ],
)
def test_a_first_start_does_as_asked_and_a_requeued_one_resumes(flags, expected):
    assert start_of(f"data {flags}") == expected
    first = save(f"data {flags}")
    assert start_of(f"data {flags}") == RESUME
    assert plan(f"data {flags}").settings == first.settings
    assert start_of(f"data {flags} --max-update 9") == RESUME


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        ("", "data --reset-optimizer", f"FINE_TUNE {LAST}"),
        ("--reset-optimizer", "data --reset-optimizer --lr 1", f"FINE_TUNE {LAST}"),
        ("--reset-meters", "other --reset-meters", f"{RESUME} reset_meters"),
        ("", "data --restore-file base.pt", "RESTORE base.pt"),
        ("--reset-optimizer", "other --lr 1", RESUME),
        ("--finetune-from-model base.pt", "data --finetune-from-model ./base.pt --lr 1", RESUME),
        ("", "data --finetune-from-model run --no-save", f"FINE_TUNE {LAST} {ALL_RESETS}"),
        ("", "data --restore-file run", RESUME),
    ],
)
def test_another_command_in_an_old_directory_gets_its_way(before, now, expected):
    save(f"data {before}")
    assert start_of(now) == expected


@pytest.mark.parametrize("name", [LAST, "run/checkpoint1.pt"])
@pytest.mark.parametrize(
    "before", ["data", "data --finetune-from-model b.pt", "other --finetune-from-model base.pt"]
)
def test_fine_tuning_in_another_jobs_directory_is_refused(before, name):
    save("data", "b.pt")
    save(before, name)
    with pytest.raises(InputError, match="another --save-dir"):
        plan("data --finetune-from-model base.pt")


@pytest.mark.parametrize(
    ("now", "same"), [("data", True), ("data:second", True), ("other:second", False)]
)
def test_a_fingerprint_of_the_first_directory_alone_still_matches(now, same):
    assert is_same_data("data", now) == same


@pytest.mark.parametrize("flags", ["", "--no-last-checkpoints", "--restore-file base.pt"])
def test_without_a_last_checkpoint_a_job_resumes_from_its_newest(flags):
    save(f"data {flags}", "run/checkpoint1.pt")
    save(f"data {flags}", "run/checkpoint_2_7.pt")
    assert start_of(f"data {flags}") == "RESUME run/checkpoint_2_7.pt"


def test_starting_afresh_among_another_commands_checkpoints_moves_them_aside():
    save("data", "run/checkpoint1.pt")
    assert start_of("data --lr 1") == "FRESH"
    assert plan("data --lr 1").start.displaces


def test_damage_never_sends_a_requeued_job_back_to_its_base_model(folder):
    save("data --restore-file base.pt", "run/checkpoint1.pt")
    (folder / LAST).touch()
    with pytest.raises(InputError, match=r"newest good checkpoint there is run/checkpoint1\.pt"):
        plan("data --restore-file base.pt")
    assert start_of("data --restore-file run/checkpoint1.pt") == "RESUME run/checkpoint1.pt"


def test_a_name_in_the_save_directory_gets_a_hint():
    save("data", "run/checkpoint1.pt")
    with pytest.raises(InputError, match=r"Did you mean run/checkpoint1\.pt"):
        plan("data --restore-file checkpoint1.pt")


@pytest.mark.parametrize("flag", ["--reset-meters", "--restore-file base.pt"])
def test_finetuning_excludes_the_other_ways_to_start(flag):
    with pytest.raises(InputError, match=f"and {flag.split()[0]} exclude each other"):
        plan(f"data --finetune-from-model base.pt {flag}")
