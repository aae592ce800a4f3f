"""A replica that fails ends the job, with its rank, whatever the others are doing."""

import signal
from functools import partial

import pytest

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.config.devices import DistributedOptions
from seqtrain.errors import Interrupted, RunError
from seqtrain.launch.xla import run_replicas
from tests.launch.forks import call_in_fork, forked_pool
from tests.launch.processes import free_port, is_running, output_of, started, wait_for
from tests.support.commands import TINY, curve
from tests.support.plans import plan_of
from tests.xla import faults

pytestmark = pytest.mark.slow

TWO_REPLICAS = DistributedOptions(num_cores=2)
# A stuck replica is given a tenth of this timeout to exit.
SHORT_TIMEOUT = 15


def test_a_replica_out_of_memory_ends_those_that_wait_and_those_that_are_stuck(data, tmp_path):
    flags = "--input_shapes", "8x16", "--max-update", 5, "--num_cores", 3, "--save-dir", tmp_path
    flags += "--distributed-timeout", SHORT_TIMEOUT
    plan = plan_of(data, *TINY, *flags)
    with pytest.raises(RunError, match=r"(?s)rank 2 ran out of memory.*--input-shapes 4x16"):
        call_in_fork(
            run_replicas, partial(faults.train_out_of_memory, plan), plan.config.distributed
        )
    assert not list(tmp_path.glob("*.pt"))


@pytest.mark.parametrize("run", [run_replicas, faults.run_without_polling])
def test_a_process_that_dies_is_named_by_its_ranks(run):
    with pytest.raises(RunError, match="ranks 0, 1 were killed by SIGKILL"):
        call_in_fork(run, faults.die, TWO_REPLICAS)


def test_sigterm_to_the_process_group_saves_though_the_runtime_has_its_own_handler(data, tmp_path):
    flags = "--input_shapes", "8x16", "--max-update", 10**6, "--num_cores", 2, "--dropout", 0
    with started("-m", "tests.xla.faults", data, *TINY, *flags, "--save-dir", tmp_path) as job:
        output_of(job, 128 + signal.SIGTERM)
    saved = load_checkpoint(str(tmp_path / "checkpoint_last.pt"))
    assert saved.progress.num_updates == len(curve(tmp_path)) > 0


def test_sigterm_to_the_process_of_the_replicas_stops_the_job():
    with pytest.raises(Interrupted, match="SIGTERM"):
        call_in_fork(run_replicas, faults.signal_own_process, TWO_REPLICAS)


def test_a_stuck_replica_does_not_outlive_the_job(tmp_path):
    options = DistributedOptions(num_cores=2, distributed_timeout=SHORT_TIMEOUT)
    with forked_pool() as pool:  # Its process lives on, so it cannot take the replicas with it.
        with pytest.raises(RunError, match="disk full"):
            pool.submit(
                run_replicas, partial(faults.record_pid_and_fail, tmp_path), options
            ).result()
        wait_for(lambda: not is_running(int((tmp_path / "1.pid").read_text())))


@pytest.mark.parametrize(
    "blocked_in",
    [
        "torch_xla.distributed.xla_multiprocessing.spawn",  # before the devices come up
        "seqtrain.launch.xla_replica.agree_on_store",  # in their first collective
    ],
)
def test_a_host_whose_peers_never_come_gives_up(blocked_in):
    options = DistributedOptions(num_cores=2, distributed_port=free_port(), distributed_timeout=3)
    with pytest.raises(RunError, match="every host of the pod"):
        call_in_fork(faults.run_with_missing_hosts, blocked_in, options)
