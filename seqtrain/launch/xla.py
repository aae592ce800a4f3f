"""Starts the replicas of this host.

The command's process supervises one child. That child imports torch_xla and calls `xmp.spawn`,
which forks a process for each chip, with a thread for each of its devices.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass

from seqtrain.backends.base import Backend, SingleProcess
from seqtrain.backends.xla.environment import load_torch_xla, require_torch_xla
from seqtrain.config.devices import DeviceOptions, DistributedOptions, environment_asks_for_bf16
from seqtrain.errors import RunError
from seqtrain.launch.store import RESUME, Address, serve
from seqtrain.launch.supervisor import Lifeline, flush_streams, supervise
from seqtrain.launch.xla_monitor import Desk, Watch, tie_forks_to_this_process


def run_replicas(work: Callable[[Backend], None], options: DistributedOptions) -> None:
    require_torch_xla()
    desk = serve(Address())
    host = _Host(work, options, Address(desk.host, desk.port))
    supervise(host.run, [0], options.distributed_timeout)


def single_backend(options: DeviceOptions) -> Backend:
    """With XLA_USE_BF16 set, it turns on the caller's --bf16."""
    if environment_asks_for_bf16() and not getattr(options, "fp16", False):
        vars(options)["bf16"] = True
    load_torch_xla(devices=1)
    from seqtrain.backends.xla import runtime
    from seqtrain.backends.xla.backend import ReplicaBackend

    runtime.take_one_device()
    runtime.configure(options.matmul_precision)
    return ReplicaBackend(SingleProcess())


@dataclass(frozen=True)
class _Host:
    work: Callable[[Backend], None]
    options: DistributedOptions
    desk: Address

    def run(self, _rank: int, lifeline: Lifeline) -> None:
        options, timeout = self.options, self.options.distributed_timeout
        devices = options.num_cores or options.distributed_world_size
        if options.spmd:  # or each compilation warns that XLA's partitioner has a successor
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        load_torch_xla(devices)
        tie_forks_to_this_process()
        watch = Watch(Desk(self.desk, timeout), timeout, lifeline.received_signal)

        def keep_watch() -> None:
            if error := watch.verdict():
                flush_streams()
                lifeline.abandon(error)

        watcher = threading.Thread(target=keep_watch, daemon=True)
        watcher.start()
        watch.spawn_returned(self._spawn(devices))
        watcher.join()

    def _spawn(self, devices: int | None) -> RunError | None:
        import torch_xla.distributed.xla_multiprocessing as xmp

        from seqtrain.launch.xla_replica import Replica

        replica = Replica(self.work, self.options, self.desk)
        try:
            if self.options.spmd:
                replica.run_program()
            else:
                # The runtime has not started, so a fork is safe, and spares each chip the imports.
                xmp.spawn(replica.run, nprocs=1 if devices == 1 else None, start_method="fork")
        except BrokenExecutor:
            return RunError("a process of XLA replicas died.", RESUME)
        except (RuntimeError, OSError) as error:  # a replica reports its own, so these come earlier
            return RunError(
                f"the XLA runtime did not start: {error}",
                "Check that no other process holds the TPU.",
            )
        return None
