import pytest

from tests.support.commands import TINY_MODEL, curve, record, seqtrain


@pytest.mark.parametrize("recipe", ["small-fast", "small-best", "base", "big"])
def test_each_recipe_learns_and_ends_at_a_rate_of_zero(data, tmp_path, recipe):
    shrunk = ("--max-tokens", 256, "--max-update", 20, "--warmup-updates", 2)
    seqtrain(
        "train", data, "--cpu", "--recipe", recipe, *TINY_MODEL, *shrunk, "--save-dir", tmp_path
    )
    validations = [entry["loss"] for entry in record(tmp_path, "valid")]
    assert validations[-1] < validations[0]
    assert curve(tmp_path, "lr")[-1] == 0


def small_fast(data, folder, *flags, status=0):
    job = ("--cpu", "--recipe", "small-fast", *TINY_MODEL, "--max-epoch", 3, "--save-dir", folder)
    return seqtrain("train", data, *job, *flags, status=status)


def test_a_recipe_keeps_the_epochs_that_are_asked_for(data, tmp_path):
    small_fast(data, tmp_path, "--keep-last-epochs", 2)
    kept = {path.name for path in tmp_path.glob("checkpoint[0-9]*")}
    assert kept == {"checkpoint2.pt", "checkpoint3.pt"}


def test_a_recipe_that_diverges_names_the_flags_that_help(data, tmp_path):
    failed = small_fast(data, tmp_path, "--lr", 1e30, status=4)
    assert "--recipe small-fast with a lower --lr and --muon-lr" in failed.err
