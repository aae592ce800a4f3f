"""A criterion's further sums, in the log, the metrics file and the trackers."""

import json

import pytest

from seqtrain.metrics.curves import read_curve
from seqtrain.metrics.entries import EpochEntry, IntervalEntry, UpdateEntry
from tests.metrics.made_up import metrics, report, start, validation
from tests.support.commands import record


def entries(extra):
    """They have every built-in metric that a log line can have."""
    trained = metrics(1, clip=25.0, loss_scale=128.0, skipped=1, compiles=2, extra=extra)
    validated = validation(1, bleu=30.0, best={"bleu": 30.0}, extra=extra)
    interval, epoch = IntervalEntry(trained, 1, 8), EpochEntry(trained, complete=True)
    return [start(), UpdateEntry(trained), interval, validated, epoch]


def json_lines(extra):
    printed = report(entries(extra), log_format="json")
    return [json.loads(line.rpartition(" | ")[2]) for line in printed.splitlines()]


def test_they_reach_the_log_rounded_and_the_metrics_file_in_full(tmp_path):
    extra = {"accuracy": 0.61234}
    inner, valid, epoch = report(entries(extra), tmp_path / "metrics.jsonl").splitlines()
    assert ", accuracy=0.612, " in inner
    assert "| accuracy 0.612 |" in valid and "| accuracy 0.612 |" in epoch
    for kind in ("train", "valid", "epoch"):
        assert [line["extra"] for line in record(tmp_path, kind)] == [extra]


def test_without_any_the_metrics_file_has_no_key_for_them(tmp_path):
    report(entries(None), tmp_path / "metrics.jsonl")
    assert "extra" not in (tmp_path / "metrics.jsonl").read_text()


def test_no_name_replaces_a_built_in_metric_or_another_sum():
    plain = json_lines(None)
    names = {key.removeprefix("valid_") for line in plain[:2] for key in line} | {"extra_lr"}
    extra = {name: 1000.0 + number for number, name in enumerate(sorted(names))}
    for prefix, before, after in zip(
        ("", "valid_", "train_"), plain, json_lines(extra), strict=True
    ):
        renamed = {f"{prefix}extra_{name}": f"{mean:g}" for name, mean in extra.items()}
        assert after == before | renamed


@pytest.mark.parametrize("name", ["num_updates", "clipped_num_updates", "gnorm", "ntokens"])
def test_no_name_changes_the_curve_that_is_read_back(tmp_path, name):
    def curves(folder, extra):
        printed = report(entries(extra), folder / "metrics.jsonl", log_format="json")
        (folder / "log").write_text(printed)
        read = [read_curve(str(path)) for path in (folder, folder / "log")]
        return [(curve.points, curve.validations) for curve in read]

    assert curves(tmp_path / "with", {name: 77.0}) == curves(tmp_path / "without", None)
