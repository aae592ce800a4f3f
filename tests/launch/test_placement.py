import pytest

from seqtrain.config.devices import DistributedOptions
from seqtrain.config.parser import parse
from seqtrain.errors import InputError
from seqtrain.launch.placement import Placement, first_host, place
from seqtrain.launch.rendezvous import Address

TORCHRUN = {
    "RANK": "5",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "first",
    "MASTER_PORT": "29500",
}
SLURM = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
}
BY_HAND = "--distributed-init-method tcp://first:1234 --distributed-world-size 8"


def placed(flags="", environment=None, gpus=4):
    return place(parse(DistributedOptions, flags.split(), "train"), environment or {}, gpus)


@pytest.mark.parametrize(
    ("flags", "gpus", "size"),
    [("", 4, 4), ("", 0, 1), ("--distributed-world-size 3", 0, 3), ("--nprocs-per-node 2", 4, 2)],
)
def test_one_host_uses_loopback(flags, gpus, size):
    assert placed(flags, gpus=gpus) == Placement(size, range(size), Address(), True, 0, size)


def test_torchrun():
    expected = Placement(8, range(5, 6), Address("first", 29500), False, 1, 4)
    assert placed("--local-rank=1", TORCHRUN) == placed("", SLURM | TORCHRUN) == expected


def test_rank_0_opens_the_store_unless_torchrun_has():
    rank_0 = TORCHRUN | {"RANK": "0"}
    assert placed("", rank_0).serves
    assert not placed("", rank_0 | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).serves


def test_slurm_with_a_task_for_each_gpu():
    expected = Placement(8, range(5, 6), Address("gpu07", 99), False, 1, 4)
    assert placed("--distributed-port 99", SLURM) == expected


def test_slurm_with_a_task_for_each_host():
    placement = placed("", SLURM | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"})
    assert (placement.size, placement.ranks, placement.serves) == (8, range(4, 8), False)


def test_slurm_jobs_on_one_host_do_not_share_a_port():
    others = [{}, {"SLURM_JOB_ID": "78"}, {"SLURM_STEP_ID": "1"}]
    assert len({placed("", SLURM | other).address.port for other in others}) == 3


def test_a_batch_script_without_srun_is_one_command():
    script = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
    assert placed("", script) == placed()


def test_fairseq_flags_start_a_worker_for_each_gpu_from_the_given_rank():
    assert placed(f"{BY_HAND} --distributed-rank 4").ranks == range(4, 8)
    assert placed(f"{BY_HAND} --distributed-rank 5 --distributed-no-spawn").ranks == range(5, 6)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("one", "one"),
        ("a,b[1-2]", "a"),
        ("gpu[07-09,12],big1", "gpu07"),
        ("rack[2,4]-node[010-020].lan", "rack2-node010.lan"),
    ],
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("flags", "environment", "words"),
    [
        ("--distributed-world-size 5", {}, "4 GPUs are visible"),
        ("--distributed-world-size 4", TORCHRUN, "started with 8"),
        ("--distributed-rank 1", {}, "without --distributed-init-method"),
        (f"{BY_HAND} --distributed-rank 6", {}, "ranks 6 to 9 in a job of 8"),
        ("--distributed-init-method first:1234", {}, "must be tcp://HOST:PORT"),
        ("--distributed-init-method tcp://first:port", {}, "must be tcp://HOST:PORT"),
        ("--distributed-init-method env://", {}, "lacks WORLD_SIZE"),
        ("--distributed-world-size 2 --distributed-no-spawn", {}, "nobody to start"),
        ("--device-id 2", {}, "starts 4 workers"),
        ("--nprocs-per-node 2", TORCHRUN, "has 4 workers on this host"),
        ("", TORCHRUN | {"RANK": "five"}, "RANK is 'five'"),
        ("", TORCHRUN | {"MASTER_ADDR": ""}, "lacks MASTER_ADDR"),
        ("--cpu --tpu", {}, "different devices"),
        ("--tpu --zero-sharding os", {}, "Use --spmd"),
        ("--tpu --distributed-rank 1", {}, "--distributed-rank does not work on XLA"),
        ("--ddp-backend fully_sharded --zero-sharding os", {}, "already shards"),
        ("--ddp-backend slowmo", {}, "must be one of"),
    ],
)
def test_contradictions_are_refused(flags, environment, words):
    with pytest.raises(InputError, match=words):
        placed(flags, environment)
