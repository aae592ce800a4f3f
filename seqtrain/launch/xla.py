"""Starts the XLA replicas of this host.

The supervisor has one child. That child imports torch_xla and calls `xmp.spawn`, which forks a
process for each chip, with a thread for each of its devices. `xmp.spawn` passes on no signal and
waits for ever for a replica that is stuck, so the replicas report to the supervisor directly.

libtpu installs a fatal SIGTERM handler as it loads. So these processes leave the command's process
group, and keep the stop signals blocked for a scheduler that signals every process.
"""

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.context import ForkProcess
from typing import Any

from seqtrain.backends.base import Backend, SingleProcess
from seqtrain.backends.xla.environment import load_torch_xla, require_torch_xla
from seqtrain.config.devices import DeviceOptions, DistributedOptions
from seqtrain.errors import RunError
from seqtrain.launch.failures import RESUME_ADVICE
from seqtrain.launch.rendezvous import Address
from seqtrain.launch.signals import forward_blocked_signals
from seqtrain.launch.supervisor import POLL_SECONDS, Supervisor, SupervisorClient

_PR_SET_PDEATHSIG = 1


def run_replicas(work: Callable[[Backend], None], options: DistributedOptions) -> None:
    require_torch_xla()
    with Supervisor(options.distributed_timeout) as supervisor:
        supervisor.start(partial(_spawn_replicas, work, options))
        supervisor.wait(job_address=supervisor.address)


def single_backend(options: DeviceOptions) -> Backend:
    load_torch_xla(devices=1)
    from seqtrain.backends.xla import runtime
    from seqtrain.backends.xla.backend import ReplicaBackend

    runtime.take_one_device()
    runtime.configure(options.matmul_precision)
    return ReplicaBackend(SingleProcess())


def _spawn_replicas(
    work: Callable[[Backend], None], options: DistributedOptions, supervisor: SupervisorClient
) -> None:
    os.setsid()
    prepare_process = partial(_prepare_process, supervisor.address, options.distributed_timeout)
    prepare_process()
    devices = options.num_cores or options.distributed_world_size
    if options.spmd:  # Otherwise each compilation warns that XLA's partitioner is deprecated.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    load_torch_xla(devices)
    import torch_xla.distributed.xla_multiprocessing as xmp

    from seqtrain.launch.xla_replica import Replica

    replica = Replica(work, options, supervisor.address)
    # The runtime waits for the other hosts without a limit, before there is any heartbeat.
    supervisor.set_deadline(
        RunError(
            f"the XLA devices did not start within {options.distributed_timeout:g} s.",
            "Check that every host of the pod runs the command, that none has failed and"
            " that no other process holds the TPU, or raise --distributed-timeout.",
        )
    )
    try:
        if options.spmd:
            replica.run_spmd()
        else:
            # The runtime has not started, so it is safe to fork, which avoids importing again.
            os.register_at_fork(after_in_child=prepare_process)
            with _reporting_exits(supervisor):
                xmp.spawn(replica.run, nprocs=1 if devices == 1 else None, start_method="fork")
    except BrokenExecutor as error:
        raise RunError("a process of XLA replicas died.", RESUME_ADVICE) from error
    except (RuntimeError, OSError) as error:  # A replica reports its own errors itself.
        raise RunError(
            f"the XLA runtime did not start: {error}", "Check that no other process holds the TPU."
        ) from error


def _prepare_process(supervisor: Address, timeout: float) -> None:
    """Die with the parent, and pass stop signals on to the supervisor."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    forward_blocked_signals(
        lambda number: SupervisorClient(supervisor, timeout).forward_signal(number)
    )


@contextmanager
def _reporting_exits(supervisor: SupervisorClient) -> Iterator[None]:
    """Send the supervisor the exit codes of the processes that are forked in this block."""
    forks: list[ForkProcess] = []

    def make_fork(*args: Any, **kwargs: Any) -> ForkProcess:
        forks.append(fork := ForkProcess(*args, **kwargs))
        return fork

    # `xmp.spawn` hides its processes, and `active_children` misses one that dies between two polls.
    context = multiprocessing.get_context("fork")
    vars(context)["Process"] = make_fork
    done = threading.Event()
    reporter = threading.Thread(target=_report_exits, args=(supervisor, forks, done), daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
        del context.Process


def _report_exits(
    supervisor: SupervisorClient, forks: list[ForkProcess], done: threading.Event
) -> None:
    is_last_check = False
    while not is_last_check:
        is_last_check = done.wait(POLL_SECONDS)
        for fork in [fork for fork in forks if fork.exitcode is not None]:
            forks.remove(fork)
            supervisor.report_exit(fork)
