from concurrent.futures import ThreadPoolExecutor

import pytest

from seqtrain.config.devices import DistributedOptions
from seqtrain.config.parser import parse
from seqtrain.errors import InputError
from seqtrain.launch.native import count_workers
from seqtrain.launch.placement import Placement, first_host, place, warn_of_unused_gpus
from seqtrain.launch.rendezvous import Address, serve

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


def options(flags=""):
    return parse(DistributedOptions, flags.split(), "train")


def placed(flags="", environment=None, gpus=4):
    return place(options(flags), environment or {}, gpus)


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
    assert placed("", rank_0).opens_store
    assert not placed("", rank_0 | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).opens_store


def test_slurm_with_a_task_for_each_gpu():
    expected = Placement(8, range(5, 6), Address("gpu07", 99), False, 1, 4)
    assert placed("--distributed-port 99", SLURM) == expected


def test_slurm_with_a_task_for_each_host():
    placement = placed("", SLURM | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"})
    assert (placement.size, placement.ranks, placement.opens_store) == (8, range(4, 8), False)


def wrapped(tasks, task):
    """One task on each host, with the variables that enroot's hook for PyTorch adds."""
    slurm = {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": tasks, "PROCID": task, "LOCALID": 0}
    added = {"RANK": task, "WORLD_SIZE": tasks, "LOCAL_RANK": 0}
    added |= {"MASTER_ADDR": "first", "MASTER_PORT": 61077}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()} | added
    return SLURM | {name: str(value) for name, value in variables.items()}


@pytest.mark.parametrize(
    ("flags", "environment", "size", "ranks"),
    [
        ("", wrapped(2, 1), 16, range(8, 16)),
        ("", wrapped(1, 0), 8, range(8)),
        ("", wrapped(2, 1) | {"TORCHELASTIC_RUN_ID": "none"}, 2, range(1, 2)),
        ("--distributed-world-size 2", wrapped(2, 1), 2, range(1, 2)),
    ],
)
def test_a_wrappers_copy_of_slurms_ranks_leaves_no_gpu_unused(flags, environment, size, ranks):
    placement = placed(flags, environment, gpus=8)
    assert (placement.size, placement.ranks) == (size, ranks)


def placed_together(gpus, flags=""):
    store = serve(Address())
    address = {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port)}

    def task(index):
        placement = placed(flags, wrapped(len(gpus), index) | address, gpus[index])
        return count_workers(placement, gpus[index], options(flags))

    with ThreadPoolExecutor(len(gpus)) as pool:
        return list(pool.map(task, range(len(gpus))))


@pytest.mark.parametrize("flags", ["", "--distributed-world-size 13"])
def test_hosts_with_unlike_numbers_of_gpus_form_one_job(flags):
    found = [(placement.size, placement.ranks) for placement in placed_together([8, 1, 4], flags)]
    assert found == [(13, range(8)), (13, range(8, 9)), (13, range(9, 13))]


@pytest.mark.parametrize(
    ("gpus", "flags", "words"),
    [([8, 0], "", "task 1 of the job sees no GPU"), ([8, 4], "--distributed-world-size 16", "12")],
)
def test_hosts_that_do_not_fit_together_are_refused(gpus, flags, words):
    with pytest.raises(InputError, match=words):
        placed_together(gpus, flags)


@pytest.mark.parametrize(
    ("workers", "flags", "warning"),
    [
        ([["a", 8], ["b", 8]], "", "a uses 1 of its 8 GPUs, and 1 more hosts"),
        ([["a", 2], ["a", 2], ["b", 2]], "", "b uses 1 of its 2 GPUs."),
        ([["a", 1], ["a", 1], ["b", 0]], "", ""),
        ([["a", 8]], "--distributed-world-size 1", ""),
    ],
)
def test_unused_gpus_get_a_warning_unless_a_flag_asked_for_that(caplog, workers, flags, warning):
    warn_of_unused_gpus(workers, options(flags))
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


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
        ("--distributed-world-size 2 --distributed-no-spawn", {}, "nothing starts the other"),
        ("--device-id 2", {}, "starts 4 workers"),
        ("--nprocs-per-node 2", TORCHRUN, "has 4 workers on this host"),
        ("", TORCHRUN | {"RANK": "five"}, "RANK is 'five'"),
        ("", TORCHRUN | {"MASTER_ADDR": ""}, "lacks MASTER_ADDR"),
        ("--cpu --tpu", {}, "--cpu does not work with XLA"),
        ("--tpu --zero-sharding os", {}, "--spmd"),
        ("--tpu --distributed-rank 1", {}, "--distributed-rank does not work with XLA"),
        ("--ddp-backend fully_sharded --zero-sharding os", {}, "fully_sharded does so itself"),
        ("--ddp-backend slowmo", {}, "must be one of"),
    ],
)
def test_contradictions_are_refused(flags, environment, words):
    with pytest.raises(InputError, match=words):
        placed(flags, environment)


def test_one_host_never_starts_more_workers_than_the_limit():
    with pytest.raises(InputError, match="at most 1,024"):
        placed("--distributed-world-size 100000", gpus=0)
