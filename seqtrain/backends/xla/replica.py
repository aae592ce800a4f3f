"""One worker's life on XLA: find its place in the job, join the others, work, report."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch_xla
import torch_xla.runtime as xr
from torch import Tensor

from seqtrain.backends.failures import as_ours
from seqtrain.backends.protocol import Backend, Team
from seqtrain.backends.signals import flush_streams
from seqtrain.backends.store import Address, connect
from seqtrain.backends.team import Solo, StoreTeam
from seqtrain.backends.xla import collectives, runtime
from seqtrain.backends.xla.backend import ReplicaBackend
from seqtrain.backends.xla.pod import agree_on_store
from seqtrain.backends.xla.spmd import Mesh, SpmdBackend
from seqtrain.backends.xla.watch import Desk
from seqtrain.config.devices import DistributedOptions
from seqtrain.errors import InputError, SeqtrainError


@dataclass(frozen=True)
class _Place:
    """What the runtime says of a worker."""

    rank: int
    workers: int
    devices: int
    spans_hosts: bool
    sum_over_workers: Callable[[Tensor], Tensor]
    make_backend: Callable[[Team], Backend]


@dataclass(frozen=True)
class Replica:
    work: Callable[[Backend], None]
    options: DistributedOptions
    desk: Address

    def run(self, rank: int) -> None:
        """On a thread of `xmp.spawn`, as the replica of one device."""
        size = xr.world_size()
        spans_hosts = size > xr.local_device_count()
        self._serve(_Place(rank, size, size, spans_hosts, _sum_over_replicas, ReplicaBackend))

    def run_program(self) -> None:
        """As this host's part of an SPMD program."""
        if self.options.num_cores == 1:
            runtime.take_one_device()
        xr.use_spmd()
        mesh, hosts = Mesh(), xr.process_count()
        backend = partial(SpmdBackend, mesh=mesh)
        rank = xr.process_index()
        self._serve(_Place(rank, hosts, mesh.size, hosts > 1, mesh.sum_over_hosts, backend))

    def _serve(self, place: _Place) -> None:
        desk, failure = Desk(self.desk, self.options.distributed_timeout), None
        try:
            desk.check_in(place.rank)
            self._prepare(place)
            address, _server = self.desk, None
            port = max(self.options.distributed_port or 0, 0)
            if place.spans_hosts or (port and place.workers > 1):
                address, _server = agree_on_store(
                    place.rank, port, place.spans_hosts, place.sum_over_workers
                )
            desk.note_connection(place.rank)
            with self._join(place, address, desk) as team:
                self.work(place.make_backend(team))
        except BaseException as error:
            if not isinstance(error, SeqtrainError | BrokenPipeError):
                traceback.print_exc()
            failure = as_ours(error, place.rank)
        flush_streams()
        desk.check_out(place.rank, failure)

    def _prepare(self, place: _Place) -> None:
        options = self.options
        if options.distributed_world_size not in (None, place.devices):
            raise InputError(
                f"--distributed-world-size is {options.distributed_world_size},"
                f" but the job has {place.devices} XLA devices.",
                "Leave the flag out.",
            )
        if options.spmd and 1 < place.workers == place.devices:
            raise InputError("--spmd needs several devices on each host.", "Leave it out.")
        runtime.configure(options.matmul_precision)
        if options.compilation_cache:
            runtime.keep_compilations(options.compilation_cache, options.matmul_precision)

    def _join(self, place: _Place, address: Address, desk: Desk) -> AbstractContextManager[Team]:
        if place.workers == 1:
            return nullcontext(Solo(desk.received_signal))
        timeout, stall = self.options.distributed_timeout, self.options.heartbeat_timeout
        store = connect(address, timeout, desk.received_signal)
        # A stuck replica may share its process with the leader, so it leaves the end to the watch.
        abandon = partial(desk.check_out, place.rank)
        signal = desk.received_signal
        return StoreTeam(store, place.rank, place.workers, timeout, signal, abandon, stall)


def _sum_over_replicas(values: Tensor) -> Tensor:
    total = values.to(torch_xla.device())
    if runtime.on_cpu_device():
        collectives.all_reduce_on_cpu_device([total], xr.world_size(), meet=lambda: None)
    else:
        collectives.all_reduce([total])
        torch_xla.sync()
    return total.cpu()
