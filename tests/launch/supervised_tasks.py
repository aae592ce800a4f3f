"""Trivial tasks, and a supervisor that runs one of them on two workers."""

import os
import time
from functools import partial

from seqtrain.errors import GateError, Interrupted, RunError
from seqtrain.launch.supervisor import Supervisor
from tests.launch.processes import wait_for


def write_pid(folder, rank):
    (folder / f"{rank}.part").write_text(str(os.getpid()))
    (folder / f"{rank}.part").rename(folder / f"{rank}.pid")


def wait_for_signal(folder, rank, supervisor):
    write_pid(folder, rank)
    wait_for(supervisor.received_signal)


def save_at_a_signal(folder, rank, supervisor):
    wait_for_signal(folder, rank, supervisor)
    time.sleep(0.3)  # A signal that arrived twice would end the process in this time.
    (folder / f"{rank}.saved").touch()
    raise Interrupted(supervisor.received_signal())


def fail_to_save(folder, rank, supervisor):
    wait_for_signal(folder, rank, supervisor)
    if rank == 1:
        raise Interrupted(supervisor.received_signal())
    time.sleep(0.3)
    raise RunError("disk full.")


def hang(folder, rank, supervisor):
    wait_for_signal(folder, rank, supervisor)
    (folder / f"{rank}.signalled").touch()
    time.sleep(1000)


def abort_on_request(folder, rank, supervisor):
    write_pid(folder, rank)
    wait_for((folder / "abort").exists)
    supervisor.abort(rank, RunError("blocked in a collective."))


def step_until_a_signal(folder, rank, supervisor):
    """Each step asks for the signal, as in training."""
    write_pid(folder, rank)
    wait_for((folder / "go").exists)
    assert not any(supervisor.received_signal() for _ in range(1000))
    (folder / f"{rank}.stepped").touch()
    save_at_a_signal(folder, rank, supervisor)


def fail_a_gate(folder, rank, supervisor):
    raise GateError("the gate failed.")


def hit_a_bug(folder, rank, supervisor):
    time.sleep(1000 * (1 - rank))
    raise KeyError("a bug")


def supervise(task, folder, _words):
    with Supervisor(timeout=1.5) as supervisor:
        for rank in range(2):
            supervisor.start(partial(task, folder, rank), rank)
        supervisor.wait(supervisor.address)
