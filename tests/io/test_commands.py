"""The commands, with their files in a bucket."""

import collections
import os

import pytest

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.io import cache, files, lock
from tests.checkpoint.tiny import assert_same_tensors
from tests.support.commands import TINY, curve, seqtrain
from tests.support.gcs import Refusal

# Four updates an epoch.
JOB = [*TINY, "--cpu", "--batch-size", "56", "--save-interval-updates", "3"]


def train(data, save_dir, *flags, updates=8, status=0):
    words = [*JOB, "--save-dir", save_dir, "--max-update", updates, *flags]
    return seqtrain("train", data, *words, status=status)


def weights(url):
    return load_checkpoint(url).model


@pytest.fixture(scope="module")
def local(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    train(data, folder)
    return folder


@pytest.fixture
def remote_data(data, bucket):
    for path in data.iterdir():
        files.copy(path, f"{bucket}/data/{path.name}")
    return f"{bucket}/data"


def test_a_job_in_a_failing_bucket_resumes_and_ends_like_one_on_a_disk(
    local, remote_data, bucket, server, tmp_path, monkeypatch
):
    seen = collections.Counter()

    def fails_at_first(*request):
        seen[request] += 1
        return seen[request] == 1

    monkeypatch.setattr(lock, "BEAT_SECONDS", 3)
    job = remote_data, f"{bucket}/run", "--keep-last-epochs", "1"
    train(*job, updates=6)
    server.fails = fails_at_first
    train(*job)
    assert len(seen) > 10 and min(seen.values()) > 1
    last = f"{bucket}/run/checkpoint_last.pt"
    assert_same_tensors(weights(last), weights(local / "checkpoint_last.pt"))
    assert set(files.list_names(f"{bucket}/run")) == set(os.listdir(local)) - {"checkpoint1.pt"}
    files.copy(f"{bucket}/run/metrics.jsonl", tmp_path / "metrics.jsonl")
    assert curve(tmp_path) == curve(local)

    files.write_bytes(last, b"")
    assert f"{bucket}/run/checkpoint2.pt, at update 8" in train(*job, status=2).err


def test_a_restore_file_and_a_metrics_file_in_a_bucket(data, local, bucket, tmp_path):
    files.copy(local / "checkpoint_2_6.pt", f"{bucket}/base.pt")
    flags = "--metrics-file", f"{bucket}/record.jsonl", "--restore-file"
    missing = train(data, tmp_path, *flags, f"{bucket}/typo.pt", status=2).err
    assert f"{bucket}/typo.pt: --restore-file names a file that does not exist" in missing
    train(data, tmp_path, *flags, f"{bucket}/base.pt")
    files.copy(f"{bucket}/record.jsonl", tmp_path / "metrics.jsonl")
    assert curve(tmp_path) == curve(local)[6:]


def test_a_bucket_that_stops_taking_checkpoints_ends_the_job_and_keeps_the_last(
    data, bucket, server
):
    server.fails = lambda method, path: method == "PUT" and path.endswith("/checkpoint1.pt")
    assert "checkpoint1.pt: cannot be written" in train(data, f"{bucket}/run", status=4).err
    assert load_checkpoint(f"{bucket}/run/checkpoint_last.pt").progress.num_updates == 3


def test_a_bucket_that_does_not_exist_is_refused_before_training(data, bucket):
    outcome = train(data, f"{bucket}-typo/run", status=2)
    assert f"{bucket}-typo/run" in outcome.err and "epoch 001" not in outcome.out


def test_averaging_and_decoding_in_a_bucket(data, local, remote_data, bucket, tmp_path):
    for name in ("checkpoint1.pt", "checkpoint2.pt"):
        files.copy(local / name, f"{bucket}/run/{name}")

    def hypotheses(data, run, average):
        seqtrain("average", "--inputs", run, "--num-epoch-checkpoints", 2, "--output", average)
        output = seqtrain("generate", data, "--path", average, "--cpu", "--max-len-b", 4).out
        return [line for line in output.splitlines() if line.startswith("H-")]

    expected = hypotheses(data, local, tmp_path / "average.pt")
    assert hypotheses(remote_data, f"{bucket}/run", f"{bucket}/average.pt") == expected != []


def test_a_job_in_gcs_resumes_and_keeps_every_event(data, local, gs_bucket, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for path in data.iterdir():
        files.copy(path, f"{gs_bucket}/data/{path.name}")
    logs = "--tensorboard-logdir", f"{gs_bucket}/events", "--log-interval", 1
    for updates in (5, 8):
        train(f"{gs_bucket}/data", f"{gs_bucket}/run", *logs, updates=updates)
    last = "checkpoint_last.pt"
    assert_same_tensors(weights(f"{gs_bucket}/run/{last}"), weights(local / last))
    assert files.list_names(f"{gs_bucket}/run") == sorted(os.listdir(local))
    files.copy(f"{gs_bucket}/run/metrics.jsonl", tmp_path / "metrics.jsonl")
    assert curve(tmp_path) == curve(local)
    copy = cache.local_directory(f"{gs_bucket}/events/train_inner")
    losses = events.EventAccumulator(str(copy)).Reload().Scalars("loss")
    assert [event.step for event in losses] == list(range(1, 9))


def test_a_missing_permission_is_named_before_training(data, gs_bucket, google):
    def deny_writing(operation, request):
        if operation == "upload":
            raise Refusal(403, "job@example.com does not have storage.objects.create access.")

    google.before = deny_writing
    outcome = train(data, f"{gs_bucket}/run", status=2)
    assert "storage.objects.create" in outcome.err and "epoch 001" not in outcome.out
