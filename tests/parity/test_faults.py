import json

import pytest

from tests.parity.jobs import PACKED, check
from tests.parity.quick_starts import checkout_with
from tests.support.commands import record, seqtrain

pytestmark = pytest.mark.slow

SETUPS = {
    "schedule_off_by_one": "cpu",
    "more_smoothing": "cpu",
    "leaking_mask": "cpu",
    "mean_of_means": "cpu:2",
    "dropped_last_batch": "cpu",
    "untied_embeddings": "cpu",
    "forgetful_adam": "resume",
}


def test_check_and_compare_catch_each_planted_fault(data, tmp_path, quick_starts):
    across = [f"{how}+checkout={checkout_with(fault, tmp_path)}" for fault, how in SETUPS.items()]
    checked = check(tmp_path, ["cpu", *across], data, *PACKED, status=3)
    found = dict(zip(SETUPS, checked.setups[1:], strict=True))
    assert {fault: setup["verdict"] for fault, setup in found.items()} == dict.fromkeys(
        SETUPS, "differs"
    ), checked.out

    first = {}
    for index, (fault, setup) in enumerate(found.items(), 1):
        runs = checked.run_of(0), checked.run_of(index)
        seqtrain("compare", *runs, "--json", tmp_path / "compare.json", status=3)
        first[fault] = json.loads((tmp_path / "compare.json").read_text())["first_differing_update"]
        assert first[fault] == setup["comparison"]["first_differing_update"] <= 50

    def layer(fault):
        return found[fault]["first_layer"]["kind"], found[fault]["first_layer"]["name"]

    # The learning rate is wrong at once, while all layers still agree.
    assert first["schedule_off_by_one"] == 1
    assert "lr is" in found["schedule_off_by_one"]["message"]
    assert found["schedule_off_by_one"]["first_layer"] is None

    assert layer("more_smoothing")[0] == "gradient"
    assert layer("leaking_mask") == ("output", "decoder.layers.0")
    assert layer("mean_of_means")[0] == "gradient"
    assert "decoder.embed_tokens.weight (missing" in found["untied_embeddings"]["diagnosis"]

    assert first["dropped_last_batch"] == record(checked.run_of(0), "epoch")[0]["num_updates"]
    assert "the batches differ" in found["dropped_last_batch"]["diagnosis"]

    # It resumes after update 25, and update 26 is the first to move the weights wrongly.
    assert first["forgetful_adam"] == 27
    assert "the weights differ before it starts" in found["forgetful_adam"]["diagnosis"]
