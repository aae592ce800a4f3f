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
