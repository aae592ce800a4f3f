"""Functions that make XLA replicas fail. A child process imports them by name."""

import ctypes
import os
import signal
import sys
import threading
from functools import partial
from unittest import mock

import torch

from seqtrain.cli.exit_status import exit_status_of
from seqtrain.errors import Interrupted, RunError
from seqtrain.launch.xla import run_replicas
from seqtrain.train.job import train
from tests.launch.processes import wait_for
from tests.support.plans import plan_of


def train_out_of_memory(settings, backend):
    """Rank 1 is stuck as in a collective, and rank 2 asks for more than any machine has."""

    def stuck(batches):
        threading.Event().wait()

    def allocate_too_much(batches):
        huge = torch.zeros(1, 1).to(backend.device).expand(2**24, 2**24) + 1
        backend.mark_step()
        huge.cpu()

    backend.transfer = (backend.transfer, stuck, allocate_too_much)[backend.group.rank]
    train(settings, backend)


def die(backend):
    backend.group.gather(None)
    if backend.group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait()


def replace_handler_as_libtpu_does():
    """Restore the default, fatal handler from C, which works on any thread."""
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))


def train_until_the_group_is_signalled(plan, group_id, backend):
    """The runtime replaces the handler, and also starts a thread that takes signals."""
    replace_handler_as_libtpu_does()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    assert os.getpgrp() != group_id  # or the kernel's choice of a thread would decide
    backend.group.gather(None)
    if backend.group.rank == 1:
        os.killpg(group_id, signal.SIGTERM)
    train(plan, backend)


def signal_own_process(backend):
    """A scheduler may signal the process of one chip, and not the command."""
    replace_handler_as_libtpu_does()
    backend.group.gather(None)
    if backend.group.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    raise Interrupted(wait_for(backend.group.received_signal))


def record_pid_and_fail(folder, backend):
    (folder / f"{backend.group.rank}.pid").write_text(str(os.getpid()))
    backend.group.gather(None)
    if backend.group.rank == 0:
        raise RunError("disk full.")
    threading.Event().wait()


def run_with_missing_hosts(blocked_in, options):
    """The named function blocks, as it does when the pod's other hosts never start."""
    with mock.patch(blocked_in, lambda *_, **__: threading.Event().wait()):
        run_replicas(None, options)


def run_without_polling(work, options):
    """The supervised process looks at its forks only once, after `xmp.spawn` has returned."""
    with mock.patch("seqtrain.launch.xla.POLL_SECONDS", None):
        run_replicas(work, options)


def signalled_job():
    plan = plan_of(*sys.argv[1:])
    run_replicas(
        partial(train_until_the_group_is_signalled, plan, os.getpgrp()), plan.config.distributed
    )


if __name__ == "__main__":
    sys.exit(exit_status_of(signalled_job))
