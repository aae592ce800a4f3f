"""Each precision through `train`."""

import math
import re
import shutil

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.ops.cpu.hardware import has_fast_bf16
from tests.optim.rig import OPTIMIZERS, assert_identical
from tests.optim.runs import NGRAMS, all_features, assert_same_run, last, train
from tests.support.commands import curve, record, seqtrain

FORMATS = {
    "--bf16": "bf16 with fp32 master weights",
    "--fp16": "fp16 with fp32 master weights",
    "--memory-efficient-bf16": "bf16 without fp32 master weights",
    "--memory-efficient-fp16": "fp16 without fp32 master weights",
    "--amp": "fp16 autocast",
    "--amp --bf16": "bf16 autocast",
}
TWO_BATCHES = ("--update-freq", 2)


@pytest.fixture(scope="module")
def fp32_curve(data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("fp32")
    train(data, save_dir, *TWO_BATCHES, updates=6)
    return curve(save_dir)


@pytest.mark.parametrize(("flags", "logged"), FORMATS.items())
def test_it_follows_fp32_and_resumes_bit_for_bit(data, tmp_path, fp32_curve, flags, logged):
    flags = (*flags.split(), *TWO_BATCHES)
    assert f"in {logged};" in train(data, tmp_path / "whole", *flags, updates=6).out
    assert curve(tmp_path / "whole") == pytest.approx(fp32_curve, abs=0.02)
    assert curve(tmp_path / "whole") != pytest.approx(fp32_curve, abs=2e-6)
    for updates in (3, 6):
        train(data, tmp_path / "parts", *flags, updates=updates)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")

    saved = last(tmp_path / "whole").model["decoder.layers.0.fc1.weight"]
    rounded = saved.to(torch.float16 if "fp16" in logged else torch.bfloat16).float()
    assert torch.equal(saved, rounded) == ("without" in logged)


def test_auto_logs_and_records_its_choice(data, tmp_path):
    chosen = "bf16" if has_fast_bf16() else "fp32"
    assert f"device(s) in {chosen}" in train(data, tmp_path, "--precision=auto", updates=1).out
    assert record(tmp_path, "run")[0]["precision"] == chosen


def test_amp_overrides_a_recipes_precision(data, tmp_path):
    assert "in fp16 autocast" in train(data, tmp_path, "--amp", updates=1, optimizer=[]).out


def test_a_run_may_change_its_precision_at_each_resume(data, tmp_path, fp32_curve):
    order = ["--fp16", "--bf16", "--amp", "--precision=fp32", "--memory-efficient-bf16", "--fp16"]
    for updates, flag in enumerate(order, 1):
        train(data, tmp_path, flag, *TWO_BATCHES, updates=updates)
    assert curve(tmp_path) == pytest.approx(fp32_curve, abs=0.02)
    assert last(tmp_path).optimizer.steps == 6


def test_skips_do_not_count_as_steps_after_a_change_to_fp32(data, tmp_path):
    train(data, tmp_path, "--fp16", "--fp16-init-scale", 1e6, updates=2)
    assert curve(tmp_path, "skipped")[-1] > 0
    for updates, flags in ((3, []), (4, ["--fp16"])):
        train(data, tmp_path, *flags, updates=updates)
        assert last(tmp_path).optimizer.steps == updates


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_optimiser_resumes_in_fp16_across_overflows(data, tmp_path, optimizer):
    flags = ["--fp16", "--fp16-init-scale", 2**15, "--disable-validation"]
    for name, updates in (("whole", 4), ("parts", 2), ("parts", 4)):
        train(data, tmp_path / name, *flags, updates=updates, optimizer=optimizer.split())
    assert curve(tmp_path / "whole", "skipped")[-1] > 0
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


# The scale starts too high and doubles every third update, so overflows keep coming.
RESTLESS = "--fp16-init-scale 32768 --fp16-scale-window 3"


@pytest.mark.parametrize(
    "precision",
    [f"--fp16 {RESTLESS}", f"--amp {RESTLESS}", "--bf16", "--memory-efficient-bf16 --pack"],
)
def test_all_four_features_resume_bit_for_bit(data, tmp_path, precision):
    vectors, whole, parts = (tmp_path / name for name in ("vectors.txt", "whole", "parts"))
    flags = [*all_features(vectors), *precision.split(), "--lr-scheduler", "inverse_sqrt"]
    flags += ["--warmup-updates", 4, "--attention-dropout", 0.1]
    train(data, whole, *flags, updates=16)
    train(data, parts, *flags, updates=5)
    vectors.unlink()
    for updates in (10, 16):
        train(data, parts, *flags, updates=updates)
    assert_same_run(parts, whole)
    assert curve(whole, "epoch")[-1] > 1
    assert record(whole, "valid")[-1]["loss"] < curve(whole)[0]
    if RESTLESS in precision:
        skipped = curve(whole, "skipped")
        assert 0 < skipped[4] < skipped[9] < skipped[15]
    translated = seqtrain("translate", "--path", parts / "checkpoint_last.pt", stdin=b"w1 w77\n")
    assert translated.out.count("\n") == 1


def test_a_resume_between_two_overflows_is_exact(data, tmp_path):
    """Epochs of two steps end while the scale is still falling."""
    flags = ["--fp16", "--fp16-init-scale", 2**17, "--fp16-scale-tolerance", 0.1, *NGRAMS]
    flags += ["--batch-size", 104, "--disable-validation"]
    train(data, tmp_path / "whole", *flags, updates=2)
    train(data, tmp_path / "parts", *flags, "--max-epoch", 1, updates=2)
    stopped = last(tmp_path / "parts")
    assert (stopped.progress.num_updates, stopped.parts["loss_scale"]["skipped"]) == (0, 2)
    train(data, tmp_path / "parts", *flags, updates=2)
    assert curve(tmp_path / "whole", "skipped")[0] > 2
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_skip_leaves_the_update_count_and_the_schedule_alone(data, tmp_path):
    schedule = ["--lr-scheduler", "inverse_sqrt", "--warmup-updates", 10]
    log = train(data, tmp_path, "--fp16", "--fp16-init-scale", 2**18, *schedule).out
    assert curve(tmp_path, "num_updates") == [1, 2, 3, 4]
    assert curve(tmp_path, "lr") == pytest.approx([0.0003, 0.0006, 0.0009, 0.0012])
    skipped = curve(tmp_path, "skipped")[-1]
    assert skipped == len(re.findall(r"overflowed in \S+ and is skipped", log)) > 0
    assert curve(tmp_path, "loss_scale")[-1] == 2 ** (18 - skipped)


@pytest.fixture(scope="module")
def good_run(data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("good")
    train(data, save_dir, "--fp16", updates=20)
    return save_dir


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        # The epoch ends, and would be saved, between the ruinous update and the scale's floor.
        ("--fp16 --lr 1e4", r"update 22: the loss is nan, the gradient of \S+ .* at its floor"),
        ("--fp16 --lr 1e4 --disable-validation", "update 22: .* at its floor"),
        ("--fp16 --lr 1e4 --max-update 21", "update 21: the validation loss is nan"),
        ("--fp16 --lr 1e6 --max-update 21 --disable-validation", r"update 21: \S+ has left the"),
        ("--bf16 --lr 1e30", r"update 22: the loss is nan, the gradient of \S+ is not finite\."),
        ("--lr 1e30 --save-interval-updates 1", "update 22: the loss is nan"),
    ],
)
def test_a_run_that_diverges_explains_itself_and_replaces_no_checkpoint(
    data, tmp_path, good_run, flags, fault
):
    save_dir = shutil.copytree(good_run, tmp_path / "run")
    failed = train(data, save_dir, *flags.split(), updates=60, status=4)
    assert re.search(f"training diverged at {fault}", failed.err), failed.err
    assert "a lower --lr" in failed.err
    assert ("--bf16 in place" in failed.err) == ("--fp16" in flags)
    assert "Traceback" not in failed.err
    if "floor" in fault:
        assert failed.out.count("is skipped") == 20
    assert record(save_dir, "result")[-1]["status"] == 4
    assert {p.name for p in save_dir.glob("*.pt")} == {p.name for p in good_run.glob("*.pt")}
    for saved in save_dir.glob("*.pt"):
        assert_identical(load_checkpoint(saved).model, last(good_run).model)
    train(data, save_dir, "--fp16", updates=22)
    assert curve(save_dir, "num_updates") == list(range(1, 23))
    assert all(map(math.isfinite, curve(save_dir)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp16 --bf16", "different formats"),
        ("--precision auto --fp16", "different formats"),
        ("--precision fp32 --amp", "different formats"),
        ("--memory-efficient-fp16 --bf16", "different formats"),
        ("--amp --memory-efficient-fp16", "exclude each other"),
        ("--bf16 --fp16-init-scale 4", "no loss scale"),
        ("--min-loss-scale 1", "no loss scale"),
        ("--fp16 --fp16-init-scale 1e39", "at most"),
        ("--fp16 --fp16-scale-window 0", "at least 1"),
    ],
)
def test_flags_that_cannot_work_are_refused(data, tmp_path, flags, message):
    assert message in train(data, tmp_path, *flags.split(), status=2).err
