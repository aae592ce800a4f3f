"""Two GPUs over NCCL, compared with one."""

import signal

import pytest
import torch

from tests.gpu.jobs import IS_SIMULATED, assert_follows_the_cpu, assert_same_curve, fused_kernels
from tests.gpu.jobs import JOB as SHORT_JOB
from tests.launch.processes import output_of, started, wait_for
from tests.support.commands import TINY, curve, record, seqtrain, seqtrain_process

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices"),
]

needs_nccl = pytest.mark.skipif(IS_SIMULATED, reason="needs two real GPUs")

JOB = [*TINY, "--max-tokens", 64, "--dropout", 0.1, "--clip-norm", 1, "--log-interval", 1]
ONE = ["--distributed-world-size", 1, "--update-freq", 4]
TWO = ["--distributed-world-size", 2, "--update-freq", 2, "--bucket-cap-mb", 0.01]
SHARDINGS = {"plain": "", "zero": "--zero-sharding os", "fsdp": "--ddp-backend fully_sharded"}
# Name: the flags, and how closely the losses must agree.
FEATURES = {
    "fp32": ("", 1e-3),
    "fp16": ("--fp16 --fp16-init-scale 16384", 2e-2),
    "sparse": ("--sparse-embed-grad --encoder-char-ngrams 2 3 --char-ngram-buckets 50", 1e-3),
}
CASES = [(s, f) for s in SHARDINGS for f in FEATURES if (s, f) != ("fsdp", "sparse")]


def train(data, save_dir, *flags, updates=12):
    seqtrain_process("train", data, *JOB, *flags, "--max-update", updates, "--save-dir", save_dir)
    assert record(save_dir, "run")[-1]["backend"] == "cuda"
    return save_dir


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    return {
        name: train(data, tmp_path_factory.mktemp(name), *ONE, *flags.split())
        for name, (flags, _) in FEATURES.items()
    }


@pytest.mark.parametrize(
    ("job", "exchange"),
    [
        ("--pack --bf16 --max-update 4", "--bf16-gradient-exchange"),
        ("--fp16 --fp16-init-scale 4 --max-update 4", "--zero-sharding os"),
    ],
)
def test_a_short_run_on_two_gpus_is_the_cpus(data, tmp_path, job, exchange):
    flags = [
        *job.split(),
        *exchange.split(),
        "--distributed-world-size",
        2,
        "--bucket-cap-mb",
        0.03,
    ]
    seqtrain_process("train", data, *SHORT_JOB, *flags, "--save-dir", tmp_path)
    assert fused_kernels(tmp_path)["graphs"] and all(fused_kernels(tmp_path).values())
    assert_follows_the_cpu(data, tmp_path, f"{job} --update-freq 2")


def test_the_default_recipe_replays_every_pass_on_two_gpus(data, tmp_path):
    job = [data, "--max-tokens", 128, "--max-update", 4, "--disable-validation", "--no-save"]
    job += ["--precision", "fp32", "--encoder-layers", 1, "--decoder-layers", 1]
    on_gpus = [*job, "--no-gpu-kernels", "--update-freq", 1, "--save-dir", tmp_path / "gpu"]
    with started("-m", "tests.gpu.counting", *on_gpus, "--distributed-world-size", 2) as workers:
        assert output_of(workers, 0).count("eager passes: 1, with sentences: 0") == 2
    seqtrain("train", *job, "--cpu", "--update-freq", 2, "--save-dir", tmp_path / "cpu")
    assert record(tmp_path / "gpu", "run")[0]["settings"]["recipe"] == "auto"
    assert_same_curve(tmp_path / "gpu", tmp_path / "cpu")


@needs_nccl
@pytest.mark.parametrize(("sharding", "feature"), CASES)
def test_two_gpus_give_the_curve_of_one(data, alone, tmp_path, sharding, feature):
    flags, tolerance = FEATURES[feature]
    train(data, tmp_path, *TWO, *flags.split(), *SHARDINGS[sharding].split())
    assert record(tmp_path, "run")[0]["world_size"] == 2
    assert curve(tmp_path) == pytest.approx(curve(alone[feature]), abs=tolerance)
    found, expected = (record(run, "valid")[-1] for run in (tmp_path, alone[feature]))
    assert found["ntokens"] == expected["ntokens"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=tolerance)


@needs_nccl
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_signal_saves_a_checkpoint_that_one_gpu_resumes(data, tmp_path, sharding):
    run, log = tmp_path / "run", tmp_path / "log"
    words = [*JOB, *TWO, *SHARDINGS[sharding].split(), "--max-update", 10**6, "--log-file", log]
    with started("-m", "seqtrain", "train", data, *words, "--save-dir", run) as job:
        wait_for(lambda: job.poll() or (log.exists() and "num_updates 2" in log.read_text()))
        job.send_signal(signal.SIGTERM)
        output_of(job, 128 + signal.SIGTERM)
    updates = len(curve(run)) + 4
    expected = curve(train(data, tmp_path / "alone", *ONE, updates=updates))
    assert curve(train(data, run, *ONE, updates=updates)) == pytest.approx(expected, abs=2e-3)


@needs_nccl
def test_a_worker_that_waits_in_nccl_for_a_dead_one_ends(data, tmp_path):
    words = [*JOB, *TWO, "--max-update", 12, "--distributed-timeout", 60, "--save-dir", tmp_path]
    with started("-m", "tests.launch.jobs", data, *words) as job:
        assert "rank 1 was killed by SIGKILL" in output_of(job, 4)
