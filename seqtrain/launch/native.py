"""Starts the CPU or GPU workers that this command runs, and joins them to the job."""

import atexit
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from seqtrain.backends.base import Backend, SingleProcess
from seqtrain.backends.native import native_backend
from seqtrain.config.devices import DistributedOptions
from seqtrain.errors import InputError, SeqtrainError
from seqtrain.launch.failures import Failure
from seqtrain.launch.group import StoreGroup, join_group
from seqtrain.launch.interfaces import interface_for
from seqtrain.launch.placement import (
    Placement,
    choose_device,
    count_gpus,
    place,
    usable_cores,
    warn_of_unused_gpus,
    with_worker_counts,
)
from seqtrain.launch.rendezvous import Address, clone, connect, serve
from seqtrain.launch.signals import StopSignals, exit_at_once, flush_streams
from seqtrain.launch.supervisor import Supervisor, SupervisorClient
from seqtrain.ops.cpu.hardware import keep_to_cpu_limit

logger = logging.getLogger(__name__)

# torch's own limit also runs while a collective waits for a slow worker, so it is a last resort.
# The process group finds dead workers and stuck collectives much sooner.
_TORCH_TIMEOUT = timedelta(hours=24)


def run_workers(work: Callable[[Backend], None], options: DistributedOptions) -> None:
    gpus = count_gpus(options)
    _check_device_flags(options, gpus)
    placement = place(options, os.environ, gpus)
    if placement.size == 1:
        if options.device_id is None:
            warn_of_unused_gpus([(socket.gethostname(), gpus)], options)
        with StopSignals() as signals:
            device = choose_device(options, options.device_id or 0)
            work(native_backend(device, SingleProcess(signals.received), options))
        return
    server = serve(placement.address) if placement.opens_store else None
    if server is not None and not placement.address.spans_hosts:
        named, bound = placement.address, Address(server.host, server.port)
        if bound.is_loopback and not named.is_loopback and placement.local_size < placement.size:
            logger.warning(
                f"{named.host} means {bound.host} here, so no other host can join. For a job of"
                " several hosts, put this host's address in the network into"
                " --distributed-init-method or MASTER_ADDR."
            )
        placement = replace(placement, address=bound)
    if placement.num_commands > 1:
        placement = count_workers(placement, gpus, options)
    worker = _Worker(work, options, placement)
    if len(placement.ranks) == 1:
        worker.run_in_this_process()
        return
    with Supervisor(options.distributed_timeout) as supervisor:
        for rank in placement.ranks:
            supervisor.start(partial(worker.run_supervised, rank), rank)
        supervisor.wait(job_address=placement.address)


def count_workers(placement: Placement, gpus: int, options: DistributedOptions) -> Placement:
    """Hosts may have different numbers of GPUs, so they exchange their counts before starting."""
    timeout, index = options.distributed_timeout, placement.command_index
    store = dist.PrefixStore("commands", connect(placement.address, timeout))
    with StoreGroup(store, index, placement.num_commands, timeout) as commands:
        counts, all_gpus = zip(*commands.gather([len(placement.ranks), gpus]), strict=True)
    if 0 in all_gpus and any(all_gpus):
        raise InputError(
            f"task {all_gpus.index(0)} of the job sees no GPU, but others do.",
            "Ask for GPUs on every node, as with --gpus-per-node.",
        )
    return with_worker_counts(placement, counts, options)


def _check_device_flags(options: DistributedOptions, gpus: int) -> None:
    if options.spmd:
        raise InputError(
            "--spmd works only on XLA.",
            "Add --tpu, or shard with --zero-sharding os or --ddp-backend fully_sharded.",
        )
    if options.distributed_backend == "nccl" and not gpus:
        raise InputError(
            "--distributed-backend nccl needs GPUs, and this job runs on the CPU.",
            "Leave the flag out.",
        )


@dataclass(frozen=True)
class _Worker:
    work: Callable[[Backend], None]
    options: DistributedOptions
    placement: Placement

    def run_supervised(self, rank: int, supervisor: SupervisorClient) -> None:
        address, size = self.placement.address, self.placement.size
        signal, abort = supervisor.received_signal, partial(supervisor.abort, rank)
        self._work_in(join_group(address, rank, size, self.options, signal, abort))

    def run_in_this_process(self) -> None:
        """Run the one worker of a process that torchrun, srun or the user started."""
        address, rank, size = self.placement.address, self.placement.ranks[0], self.placement.size
        with StopSignals() as signals:
            group = join_group(address, rank, size, self.options, signals.received, exit_at_once)
            try:
                self._work_in(group)
            except SeqtrainError as error:
                # Python's own exit would wait for collectives that can never end.
                atexit.register(os._exit, error.exit_status)
                atexit.register(flush_streams)
                if self._prints_error(rank, group.failure):
                    raise
                raise SystemExit(error.exit_status) from None

    def _prints_error(self, rank: int, failure: Failure | None) -> bool:
        """A host's workers share a log, so only the reporter or the host's first rank prints."""
        first = rank - self.placement.first_local_rank
        reporter = failure.reporter if failure else None
        if reporter not in range(first, first + self.placement.local_size):
            return rank == first
        # If the user started each worker by hand, they may not share a log.
        started_by_hand = self.options.distributed_init_method not in (None, "env://")
        return rank == reporter or (started_by_hand and rank == first)

    def _work_in(self, group: StoreGroup) -> None:
        with group:
            self._divide_cores()
            workers = group.gather([socket.gethostname(), count_gpus(self.options)])
            if group.rank == 0:
                warn_of_unused_gpus(workers, self.options)
            device = self._choose_device(group.rank)
            with group.may_wait():
                self._init_torch_distributed(group, device)
            self.work(native_backend(device, group, self.options))
        # A failure skips this call, which would wait for collectives that never end.
        dist.destroy_process_group()

    def _divide_cores(self) -> None:
        if "OMP_NUM_THREADS" in os.environ:
            return
        keep_to_cpu_limit()
        # A launcher that binds each task to its own cores has already divided them.
        is_bound = len(self.placement.ranks) == 1 and usable_cores() < (os.cpu_count() or 1)
        workers = 1 if is_bound and "SLURM_PROCID" in os.environ else self.placement.local_size
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))

    def _choose_device(self, rank: int) -> torch.device:
        placement, index = self.placement, self.options.device_id
        if index is None or len(placement.ranks) > 1:
            index = placement.first_local_rank + rank - placement.ranks.start
            if "SLURM_PROCID" in os.environ and count_gpus(self.options) == 1:
                index = 0  # With --gpus-per-task, each task sees only its own GPU.
        return choose_device(self.options, index)

    def _init_torch_distributed(self, group: StoreGroup, device: torch.device) -> None:
        transport = self.options.distributed_backend or ("gloo" if device.type == "cpu" else "nccl")
        if interface := interface_for(self.placement, transport):
            os.environ.setdefault(f"{transport.upper()}_SOCKET_IFNAME", interface)
        dist.init_process_group(
            transport,
            store=dist.PrefixStore("collectives", clone(group.store)),
            rank=group.rank,
            world_size=group.size,
            timeout=_TORCH_TIMEOUT,
            device_id=device if transport == "nccl" else None,
        )
