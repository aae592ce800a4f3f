"""Whole jobs of two processes: how they start, and how they end when something goes wrong."""

import json
import signal
from contextlib import contextmanager
from functools import partial

import pytest

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.cli.train import main as train
from seqtrain.launch.rendezvous import Address, serve
from tests.launch.forks import Fork, by_flags, by_slurm, by_variables, job
from tests.launch.jobs import FAULTS, count_store_calls, train_with_a_slow_disk, train_with_fault
from tests.launch.processes import output_of, started, wait_for
from tests.support.commands import TINY, curve, record, seqtrain
from tests.support.corpora import write_corpus

pytestmark = pytest.mark.slow

JOB = [*TINY, "--cpu", "--max-tokens", 64, "--dropout", 0.1, "--log-interval", 1]
ZERO, FSDP = ["--zero-sharding", "os"], ["--ddp-backend", "fully_sharded"]


@pytest.fixture
def usual(data, tmp_path):
    return [data, *JOB, "--max-update", 8, "--save-dir", tmp_path, "--distributed-timeout", 20]


def alone(data, save_dir, updates):
    """Train on one worker, and return the losses that two workers must match."""
    seqtrain(
        "train", data, *JOB, "--update-freq", 2, "--max-update", updates, "--save-dir", save_dir
    )
    return pytest.approx(curve(save_dir), abs=1e-3)


def last_update(save_dir):
    return load_checkpoint(str(save_dir / "checkpoint_last.pt")).progress.num_updates


def test_the_command_starts_its_workers_and_a_signal_to_it_saves(data, usual, tmp_path):
    words = [*usual, "--max-update", 10**6, "--distributed-world-size", 2]
    words += ["--distributed-timeout", 300]
    with Fork(tmp_path / "out", train, words, spawn_workers=True) as command:
        wait_for(lambda: "num_updates 2" in command.log.read_text() or command.process.exitcode)
        command.send_signal(signal.SIGTERM)
        output = command.output(128 + signal.SIGTERM)
    assert output.count("training on 2 cpu") == output.count("stopped by SIGTERM") == 1
    assert "Warning" not in output
    assert curve(tmp_path) == alone(data, tmp_path / "alone", last_update(tmp_path))


def test_torchrun_restarts_a_job_that_lost_a_worker(data, usual, tmp_path):
    rendezvous = serve(Address())  # torchrun's own stores would listen on every interface
    with started(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{rendezvous.port}"),
        *("--rdzv-conf=is_host=false", "--local-addr=127.0.0.1"),
        *("-m", "tests.launch.jobs", *usual, "--save-interval-updates", 2),
        *("--distributed-timeout", 60),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1,
    ) as torchrun:
        output_of(torchrun, 0)
    assert [run["num_updates"] for run in record(tmp_path, "run")] == [0, 4]
    assert curve(tmp_path) == alone(data, tmp_path / "alone", 8)


@pytest.mark.parametrize(("placed", "logs"), [(by_slurm, 1), (by_flags, 2)])
def test_a_failed_gate_is_every_workers_status_and_once_in_each_log(usual, tmp_path, placed, logs):
    words = [*usual, "--target-valid-loss", 0.001]
    with job(tmp_path, train, words, placed=placed, size=2) as forks:
        output = "".join(fork.output(3) for fork in forks)
    assert output.count("error: ") == logs


def test_workers_that_start_from_text_agree_on_one_copy(tmp_path):
    text = write_corpus(tmp_path / "text")
    words = ["-s", "src", "-t", "tgt", "--trainpref", text / "train", "--validpref", text / "valid"]
    words += [
        *JOB,
        "--max-update",
        2,
        "--save-dir",
        tmp_path / "run",
        "--data-cache",
        tmp_path / "cache",
    ]
    with job(tmp_path, train, words, placed=by_slurm, size=2) as forks:
        for fork in forks:
            fork.output(0)
    assert len(curve(tmp_path / "run")) == 2
    assert len(list(tmp_path.glob("cache/*/dict.src.txt"))) == 1


def test_hosts_with_other_data_are_refused(usual, tmp_path):
    def placed(rank, size, port):
        flags, _ = by_flags(rank, size, port)
        return [*flags, "--train-subset", ["train", "valid"][rank]], {}

    with job(tmp_path, train, usual, placed=placed, size=2) as (rank_0, rank_1):
        assert "rank 1 has another training data" in rank_0.output(2) + rank_1.output(2)


@pytest.mark.parametrize("present", [0, 1])
def test_a_worker_that_never_joins_is_logged_and_named(usual, tmp_path, present):
    words = [*usual, "--distributed-timeout", 1]
    with job(tmp_path, train, words, placed=by_flags, size=2, ranks=[present]) as (fork,):
        warning, error = fork.output(4).split("error: ")
    assert f"for the worker of rank {1 - present}" in warning
    assert f"rank {1 - present} did not join" in error


@contextmanager
def losing_a_worker(folder, words, fault, lost_rank):
    """Start a job that loses a worker at update 5. Leaving the block checks how the job ends."""
    folder.mkdir(exist_ok=True)
    words = [*words, "--distributed-timeout", 6, "--save-dir", folder]
    command = partial(train_with_fault, partial(FAULTS[fault], rank=lost_rank))
    with job(folder, command, words, placed=by_variables, size=2) as forks:
        yield
        output = forks[1 - lost_rank].output(4)
    assert f"error: the worker of rank {lost_rank} " in output and "Traceback" not in output
    assert len(curve(folder)) == 4


@pytest.mark.parametrize(("lost_rank", "flags"), [(1, []), (0, ZERO), (1, FSDP)])
def test_a_worker_that_dies_is_named(usual, tmp_path, lost_rank, flags):
    with losing_a_worker(tmp_path, [*usual, *flags], "die", lost_rank):
        pass


def test_a_worker_that_freezes_is_named(usual, tmp_path):
    """Most of the time goes into waiting for the timeout, so the two jobs wait together."""
    with (
        losing_a_worker(tmp_path / "first", usual, "freeze", lost_rank=0),
        losing_a_worker(tmp_path / "second", usual, "freeze", lost_rank=1),
    ):
        pass


def test_a_stuck_collective_ends_all_workers(usual, tmp_path):
    words = [*usual, "--collective-timeout", 2, "--distributed-timeout", 10]
    command = partial(train_with_fault, FAULTS["stray"])
    with job(tmp_path, command, words, placed=by_variables, size=2) as forks:
        for output in [fork.output(4) for fork in forks]:
            assert "a collective is stuck" in output and "Traceback" not in output
    assert len(curve(tmp_path)) == 4


def test_heartbeat_timeout_ends_a_job_whose_rank_0_keeps_the_others_waiting(usual, tmp_path):
    words = [*usual, "--heartbeat-timeout", 1, "--save-interval-updates", 3, "--max-update", 7]
    words += ["--distributed-backend", "gloo"]
    with job(tmp_path, train_with_a_slow_disk, words, placed=by_variables, size=2) as forks:
        output = forks[1].output(4)
    assert "made no progress for 1 s (--heartbeat-timeout)" in output and "rank 0" in output


def test_a_collective_may_wait_any_time_for_a_rank_0_that_saves(usual, tmp_path):
    words = [*usual, "--collective-timeout", 1, "--save-interval-updates", 3, "--max-update", 7]
    with job(tmp_path, train_with_a_slow_disk, words, placed=by_variables, size=2) as forks:
        for fork in forks:
            fork.output(0)
    assert last_update(tmp_path) == 7


def test_the_clock_stops_all_workers_at_the_next_update(usual, tmp_path):
    words = [*usual, "--stop-time-hours", 1e-9]
    with job(tmp_path, train, words, placed=by_variables, size=2) as forks:
        assert "--stop-time-hours" in "".join(fork.output(0) for fork in forks)
    assert last_update(tmp_path) == len(curve(tmp_path)) == 2


def test_a_step_does_not_use_the_store(usual, tmp_path):
    def store_calls(updates):
        words = [*usual, "--max-update", updates, "--save-dir", tmp_path / str(updates)]
        with job(tmp_path, count_store_calls, words, placed=by_variables, size=2) as forks:
            return [json.loads(fork.output(0).splitlines()[-1]) for fork in forks]

    calls = store_calls(2)
    assert calls[0]["wait"] > 0 and store_calls(12) == calls


@pytest.mark.parametrize(
    ("fault", "flags"), [("exhaust_late", ["--bucket-cap-mb", 0.01]), ("exhaust_early", FSDP)]
)
def test_where_a_batch_cannot_be_redone_all_exit_with_a_size(usual, tmp_path, fault, flags):
    command = partial(train_with_fault, FAULTS[fault])
    words = [*usual, *flags, "--distributed-timeout", 10]
    with job(tmp_path, command, words, placed=by_variables, size=2) as forks:
        for output in [fork.output(4) for fork in forks]:
            assert "rank 1 ran out of memory" in output and "--max-tokens 32" in output
            assert "Traceback" not in output
