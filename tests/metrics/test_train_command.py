"""Gates, reports and logs through the real `train`."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.support.commands import TINY, curve, record, seqtrain

JOB = [*TINY, "--max-tokens=128", "--max-update=12", "--no-save"]
BLEU = ["--eval-bleu", "--eval-bleu-args", '{"beam": 1, "max_len_b": 10}']


@pytest.fixture(scope="module")
def stored(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    logs = ["--log-format=json", "--log-interval=4", "--log-file", folder / "train.log"]
    seqtrain("train", data, *JOB, *logs, "--save-dir", folder)
    return folder


def test_all_gates_are_checked_and_reported(data, stored, tmp_path):
    gates = [
        *("--target-train-loss=0.01", "--target-valid-loss=50", "--target-bleu=99"),
        *("--target-wps=1e12", "--max-compiles=5", f"--golden={stored}"),
    ]
    reports = [f"--junit-xml={tmp_path}/r.xml", f"--json={tmp_path}/r.json"]
    reports.append(f"--markdown={tmp_path}/r.md")
    done = seqtrain("train", data, *JOB, *BLEU, *gates, *reports, "--save-dir", tmp_path, status=3)
    assert "4 of 6 gates failed" in done.err

    (result,) = record(tmp_path, "result")
    valid, epoch = record(tmp_path, "valid")[-1], record(tmp_path, "epoch")[-1]
    assert {gate["gate"]: (gate["value"], gate["passed"]) for gate in result["gates"]} == {
        "target_train_loss": (epoch["loss"], False),
        "target_valid_loss": (valid["loss"], True),
        "target_bleu": (valid["bleu"], False),
        "target_wps": (epoch["wps"], False),
        "max_compiles": (None, False),
        "golden": (0, True),
    }
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["status"], report["gates"]) == (3, result["gates"])
    cases = ElementTree.parse(tmp_path / "r.xml").iter("testcase")
    failed = [case.get("name") for case in cases if case.find("failure") is not None]
    assert failed == ["--target-train-loss", "--target-bleu", "--target-wps", "--max-compiles"]
    assert (tmp_path / "r.md").read_text().count("| failed |") == 4


def test_gates_that_pass(data, tmp_path):
    gates = ["--target-bleu=0", "--target-wps=0.001"]
    done = seqtrain("train", data, *JOB, *BLEU, *gates, "--save-dir", tmp_path)
    assert re.findall(r"gate (\S+) passed", done.out) == ["--target-bleu", "--target-wps"]


def test_golden_stops_at_the_first_update_that_leaves_the_curve(data, stored, tmp_path):
    lines = record(stored, "train")
    lines[4]["loss"] += 0.002
    (tmp_path / "golden").write_text("".join(json.dumps(line) + "\n" for line in lines))
    words = ["--golden", tmp_path / "golden", "--target-valid-loss=50", "--save-dir", tmp_path]
    done = seqtrain("train", data, *JOB, *words, status=3)
    assert "at update 5" in done.err
    assert len(curve(tmp_path)) == 5
    (result,) = record(tmp_path, "result")
    assert (result["status"], result["num_updates"], len(result["gates"])) == (3, 5, 2)
    assert "gate --target-valid-loss FAILED" in done.out


def test_the_json_log_agrees_with_the_metrics_file(data, stored, tmp_path):
    assert "agree over 12 updates" in seqtrain("compare", stored, stored / "train.log").out
    seqtrain("train", data, *JOB, "--golden", stored / "train.log", "--save-dir", tmp_path)


def test_simple_lines_and_tensorboard_agree_with_the_metrics_file(data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logs = ["--log-format=simple", "--log-interval=1", "--tensorboard-logdir", tmp_path / "events"]
    done = seqtrain("train", data, *JOB, *logs, "--save-dir", tmp_path)
    printed = re.findall(r"\| train_inner \| epoch 00\d: +\d+ / \d+ loss=([\d.]+),", done.out)
    assert list(map(float, printed)) == pytest.approx(curve(tmp_path), abs=6e-4)
    scalars = events.EventAccumulator(str(tmp_path / "events" / "train_inner")).Reload()
    assert [e.value for e in scalars.Scalars("loss")] == pytest.approx(curve(tmp_path), abs=6e-4)
