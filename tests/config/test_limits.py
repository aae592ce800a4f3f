"""Sizes have limits, and paths may start with ~."""

import pytest

import seqtrain as api
from tests.support.commands import seqtrain


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("translate --path x --beam 100000", "--beam is 100000, but must be at most 10,000."),
        ("train x --encoder-layers 1000000", "must be at most 2,000."),
        ("train x --update-freq 1,2000000", "--update-freq is 2000000"),
        (f"train x --max-tokens {10**30}", "at most 1,000,000,000,000,000,000."),
    ],
)
def test_a_size_beyond_its_limit_is_refused_before_any_file_is_read(command, message):
    assert message in seqtrain(*command.split(), status=2).err


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder_wherever_no_shell_has_seen_it(home):
    home.mkdir()
    (home / "job.toml").write_text('save_dir = "~/x"\ndata = "~/a:~/b:c~"\nwandb_project = "~"')
    args = api.parse_args([f"--config={home}/job.toml", "--log-file=~/log"])
    assert (args.save_dir, args.log_file) == (f"{home}/x", f"{home}/log")
    assert (args.data, args.wandb_project) == (f"{home}/a:{home}/b:c~", "~")
    with pytest.raises(api.InputError, match=f"{home}/model.pt"):
        api.load("~/model.pt")


def test_a_run_that_lies_in_a_folder_named_tilde_is_found_by_a_relative_path(home):
    (home.parent / "~/x").mkdir(parents=True)
    assert api.parse_args(["data", "--save-dir=./~/x"]).save_dir == "./~/x"
