"""One worker on XLA: finds its rank, joins the others, works and reports.

The runtime connects the devices but tells nobody where rank 0 runs, which may be on any host. So
rank 0 opens a store, and its address travels once over the devices, as a sum with zeros.
"""

import os
import socket
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch_xla
import torch_xla.runtime as xr
from torch import Tensor
from torch.distributed import TCPStore

from seqtrain.backends.base import Backend, ProcessGroup, SingleProcess
from seqtrain.backends.xla import runtime
from seqtrain.backends.xla.backend import ReplicaBackend
from seqtrain.backends.xla.runtime import all_reduce, all_reduce_on_cpu_device
from seqtrain.backends.xla.spmd import Mesh, SpmdBackend
from seqtrain.config.devices import DistributedOptions
from seqtrain.errors import InputError, SeqtrainError
from seqtrain.launch.group import StoreGroup
from seqtrain.launch.store import Address, as_ours, connect, serve
from seqtrain.launch.supervisor import flush_streams
from seqtrain.launch.xla_monitor import Desk

_LONGEST_ADDRESS = 320  # a host name has at most 253 characters


def agree_on_store(
    rank: int, port: int, spans_hosts: bool, sum_over_workers: Callable[[Tensor], Tensor]
) -> tuple[Address, TCPStore | None]:
    """The store's address and, for rank 0, the server, which lasts as long as it is held."""
    server, text = None, b""
    if rank == 0:
        server = serve(Address(own_address() if spans_hosts else Address().host, port))
        text = f"{server.host} {server.port}".encode()
    characters = torch.tensor(list(text.ljust(_LONGEST_ADDRESS, b"\0")), dtype=torch.float32)
    received = bytes(sum_over_workers(characters).int().tolist())
    host, number = received.rstrip(b"\0").decode().split()
    return Address(host, int(number)), server


def own_address() -> str:
    """How the other hosts reach this one."""
    if chosen := os.environ.get("SEQTRAIN_HOST_ADDRESS"):
        return chosen
    name = socket.gethostname()
    try:
        address = socket.gethostbyname(name)
    except OSError:
        address = Address().host
    if Address(address).is_loopback:
        raise InputError(
            f"the name of this host, {name}, gives no address that other hosts can reach.",
            "On each host, set SEQTRAIN_HOST_ADDRESS to that host's address in the pod's network.",
        )
    return address


@dataclass(frozen=True)
class _Place:
    """What the runtime says of a worker."""

    rank: int
    workers: int
    devices: int
    spans_hosts: bool
    sum_over_workers: Callable[[Tensor], Tensor]
    make_backend: Callable[[ProcessGroup], Backend]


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
            with self._join(place, address, desk) as group:
                self.work(place.make_backend(group))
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

    def _join(
        self, place: _Place, address: Address, desk: Desk
    ) -> AbstractContextManager[ProcessGroup]:
        if place.workers == 1:
            return nullcontext(SingleProcess(desk.received_signal))
        timeout, stall = self.options.distributed_timeout, self.options.heartbeat_timeout
        store = connect(address, timeout, desk.received_signal)
        # A stuck replica may share its process with the leader, so it leaves the end to the watch.
        abandon = partial(desk.check_out, place.rank)
        signal = desk.received_signal
        return StoreGroup(store, place.rank, place.workers, timeout, signal, abandon, stall)


def _sum_over_replicas(values: Tensor) -> Tensor:
    total = values.to(torch_xla.device())
    if runtime.on_cpu_device():
        all_reduce_on_cpu_device([total], xr.world_size(), barrier=lambda: None)
    else:
        all_reduce([total])
        torch_xla.sync()
    return total.cpu()
