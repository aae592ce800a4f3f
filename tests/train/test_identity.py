"""A job is the job that was asked for, whatever its save directory holds."""

import re
import shutil

import pytest
import torch

from seqtrain.io import archive
from seqtrain.metrics import ci_report
from tests.support.commands import record, seqtrain
from tests.support.corpora import make_data
from tests.train.jobs import checkpoint, contents, train

JOB = "--max-epoch 1 --lr-scheduler hold_decay"
GATE = "--target-valid-loss 100"


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(data, folder, JOB)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("other"), "--joined-dictionary", train=80)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--finetune-from-model {run}/checkpoint_best.pt", "differs in --finetune-from-model"),
        ("--lr 0.1", "--lr 0.003 -> 0.1"),
        ("--seed 2", "--seed 1 -> 2"),
        ("--bf16", "--bf16 False -> True"),
        ("--batch-size 8", "--batch-size 40 -> 8"),
        ("--max-update 3", "its length"),
        ("-s tgt -t src --max-epoch 2", "translates src to tgt, and the data is tgt to src"),
        ("--decoder-attention-heads 4 --max-epoch 2", "--decoder-attention-heads 2 -> 4"),
    ],
)
def test_another_job_is_refused_and_changes_no_file(data, finished, run, flags, message):
    err = train(data, run, f"{JOB} {GATE} {flags.format(run=run)}", status=2).err
    assert message in err and "another --save-dir" in err
    assert contents(run) == contents(finished)


def test_a_finished_run_does_not_stand_in_for_one_on_other_data(other, finished, run):
    assert "differs in its training data" in train(other, run, JOB, status=2).err
    assert contents(run) == contents(finished)


def test_an_earlier_stage_of_a_requeued_script_passes_and_changes_no_file(data, finished, run):
    assert "beyond this command's end" in train(data, run, "--max-update 3 --lr 0.1").out
    assert contents(run) == contents(finished)


def test_a_job_killed_after_its_last_save_completes_its_record(data, run):
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:-1]))
    train(data, run, f"{JOB} {GATE}")
    assert [result["status"] for result in record(run, "result")] == [0]


def test_the_loss_on_other_validation_text_is_measured_and_the_best_with_it(data, run, tmp_path):
    changed = shutil.copytree(data, tmp_path / "changed")
    for path in changed.glob("test.*"):
        path.replace(changed / path.name.replace("test", "valid"))
    out = train(changed, run, f"{JOB} {GATE}").out
    judged = float(re.search(r"the validation loss is ([\d.]+)", out)[1])
    seqtrain("validate", changed, "--path", run, "--metrics-file", tmp_path / "metrics.jsonl")
    assert judged == pytest.approx(record(tmp_path, "valid")[0]["loss"], abs=1e-4)
    payload = checkpoint(run)
    payload["progress"]["best"] = 0.001
    torch.save(payload, run / "checkpoint_last.pt")
    train(changed, run, "--max-update 6")
    assert checkpoint(run)["progress"]["best"] == round(record(run, "valid")[-1]["loss"], 3)


def test_bleu_is_measured_again_for_another_search(data, tmp_path):
    job = "--max-update 1 --eval-bleu --target-bleu 0 --eval-bleu-args"
    outs = [train(data, tmp_path, f"""{job} '{{"max_len_b": {n}}}'""").out for n in (2, 2, 9)]
    first, again, other = (re.search(r"validation BLEU is ([\d.]+)", out)[1] for out in outs)
    assert first == again != other


def test_a_golden_curve_that_other_settings_followed_never_passes(data, finished, tmp_path):
    golden = f"--golden {finished}/metrics.jsonl --lr-scheduler hold_decay"
    train(data, tmp_path, f"{golden} --max-epoch 1")
    err = train(data, tmp_path, f"{golden} --max-epoch 2 --dropout 0", status=3).err
    assert "made only 0 of the 5 updates" in err


def test_every_directory_counts_as_the_data(data, other, tmp_path):
    train(f"{data}:{data}", tmp_path, "--max-update 1")
    assert "its training data" in train(f"{data}:{other}", tmp_path, "--max-update 1", 2).err
    assert "must be ready" in train(f"{data}:{tmp_path}/later", tmp_path, "--max-update 2").out


@pytest.mark.parametrize(
    "schedule",
    [
        "hold_decay --max-epoch {epochs}",
        "hold_decay --lr-decay-fraction 0.9 --max-update {updates}",
        "cosine --max-update {updates}",
        "polynomial_decay --total-num-update {updates} --max-update {updates}",
        "inverse_sqrt --max-update {updates}",
    ],
)
def test_a_longer_decay_is_warned_of_and_the_finished_model_is_kept(data, tmp_path, schedule):
    job = f"--no-epoch-checkpoints --disable-validation --lr-scheduler {schedule}"
    train(data, tmp_path, job.format(epochs=1, updates=5))
    last = (tmp_path / "checkpoint_last.pt").read_bytes()
    out = train(data, tmp_path, f"{job.format(epochs=4, updates=20)} --stop-at-update 6").out
    kept = [path.read_bytes() for path in tmp_path.glob("checkpoint_finished_5.pt")]
    decays = not schedule.startswith("inverse_sqrt")
    assert ("the learning rate jumps" in out) == decays and kept == [last] * decays


@pytest.mark.parametrize("start", ["--finetune-from-model", "--restore-file"])
def test_a_start_reads_the_tensors_of_one_checkpoint_once(data, run, tmp_path, monkeypatch, start):
    names, read = [], archive._read_whole
    monkeypatch.setattr(archive, "_read_whole", lambda *args: names.append(args[1]) or read(*args))
    job = "train", data, start, run, "--optimizer", "adam", "--lr", 0, "--batch-size", 40
    for updates in (6, 7):
        seqtrain(*job, "--save-dir", tmp_path / "new", "--max-update", updates)
    base = "checkpoint_last.pt" if start == "--restore-file" else "checkpoint_best.pt"
    assert names == [f"{run}/{base}", f"{tmp_path}/new/checkpoint_last.pt"]


@pytest.mark.parametrize(("target", "status"), [(100, 4), (0, 3)])
def test_a_report_that_cannot_be_written_is_named(data, run, monkeypatch, target, status):
    monkeypatch.setattr(ci_report, "check_destination", lambda path: None)  # it breaks later
    reports = f"--junit-xml {run}/config.toml/r.xml --json {run}/r.json"
    outcome = train(data, run, f"{JOB} --target-valid-loss {target} {reports}", status)
    assert "r.xml: cannot be written" in outcome.out + outcome.err and (run / "r.json").exists()
