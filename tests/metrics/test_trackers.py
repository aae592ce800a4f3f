import json
import subprocess
import sys

import pytest

from seqtrain.config.parser import parse_given
from seqtrain.config.train import TrainSettings
from seqtrain.errors import InputError
from seqtrain.metrics.entries import EpochEntry, IntervalEntry, ResultEntry
from tests.metrics.made_up import metrics, report, start, validation, write_run
from tests.support.commands import child_environment


def interval(n, loss):
    return IntervalEntry(metrics(n, loss=loss), n, 8)


def scalars(folder, key):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        (event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(key)
    ]


def test_tensorboard_reads_each_update_once_after_a_resume(tmp_path):
    pytest.importorskip("tensorboard")
    first = [start(), interval(2, 5.0), validation(2, bleu=7.5), interval(4, 9.0)]
    report(first, tensorboard_logdir=str(tmp_path))
    second = [start(num_updates=2), interval(4, 4.0), EpochEntry(metrics(4, loss=4.5), True)]
    report(second, tensorboard_logdir=str(tmp_path))
    assert scalars(tmp_path / "train_inner", "loss") == [(2, 5.0), (4, 4.0)]
    assert scalars(tmp_path / "train", "loss") == [(4, 4.5)]
    assert scalars(tmp_path / "valid", "bleu") == [(2, 7.5)]


def test_tensorboard_gets_a_criterions_sums_beside_the_built_in_metrics(tmp_path):
    pytest.importorskip("tensorboard")
    extra = {"accuracy": 0.5, "ppl": 0.25, "num_updates": 9.0}
    report([start(), validation(2, extra=extra)], tensorboard_logdir=str(tmp_path))
    found = {key: scalars(tmp_path / "valid", key) for key in ("accuracy", "extra_ppl", "ppl")}
    assert found == {"accuracy": [(2, 0.5)], "extra_ppl": [(2, 0.25)], "ppl": [(2, 4.0)]}


def test_tensorboard_needs_no_torch(tmp_path):
    pytest.importorskip("tensorboard")
    script = (
        "import sys; from tests.metrics.made_up import *;"
        "report([start(), validation(1)], tensorboard_logdir=sys.argv[1]);"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], env=child_environment(), check=True)
    assert scalars(tmp_path / "valid", "loss") == [(1, 3.0)]


@pytest.mark.slow
def test_wandb_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    run = start(settings={"save_dir": "runs/big/", "seed": 7}, run_id="abc123")
    valid = validation(2, extra={"accuracy": 0.5, "ppl": 0.25})
    options = parse_given(TrainSettings, ["--wandb-project", "mt"], "train")
    try:
        report([run, interval(4, 9.0), interval(2, 5.0), valid, ResultEntry(3, 2)], **options)
    finally:
        wandb.teardown()
    (stored,) = tmp_path.glob("wandb/offline-run-*/run-abc123.wandb")
    # After the file's 7-byte header, each record has its own: checksum, length and type.
    content, records = stored.read_bytes()[7:], []
    while content:
        end = 7 + int.from_bytes(content[4:6], "little")
        records.append(Record.FromString(content[7:end]))
        content = content[end:]
    begun = next(record.run for record in records if record.HasField("run"))
    assert (begun.project, begun.display_name) == ("mt", "big")
    assert ("*", "num_updates") in [(r.metric.glob_name, r.metric.step_metric) for r in records]
    items = [item for record in records for item in record.history.item]
    logged = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
    assert (logged["train_inner/loss"], logged["valid/loss"], logged["num_updates"]) == (5, 3, 2)
    assert [logged[f"valid/{key}"] for key in ("accuracy", "extra_ppl", "ppl")] == [0.5, 0.25, 4]
    assert next(record.exit.exit_code for record in records if record.HasField("exit")) == 3


def test_a_missing_tracker_is_named_before_the_metrics_file_is_touched(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        report([], write_run(tmp_path) / "metrics.jsonl", wandb_project="mt")
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]
