"""Runs one worker on XLA, which finds its rank, joins the process group and does the work.

The runtime connects the devices, but does not say which host runs rank 0. So rank 0 opens a store
and broadcasts its address in one all-reduce, to which the other workers contribute zeros.
"""

import os
import socket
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
from seqtrain.backends.xla.runtime import CpuDeviceAllReduce, all_reduce
from seqtrain.backends.xla.spmd import Mesh, SpmdBackend
from seqtrain.config.devices import DistributedOptions
from seqtrain.errors import InputError
from seqtrain.launch.group import join_group
from seqtrain.launch.placement import requested_port
from seqtrain.launch.rendezvous import LOOPBACK, Address, serve
from seqtrain.launch.supervisor import SupervisorClient

_MAX_ADDRESS_LENGTH = 320  # A host name has at most 253 characters.


@dataclass(frozen=True)
class _Topology:
    """A worker's place in the job, according to the runtime."""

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
    supervisor_address: Address

    def run(self, rank: int) -> None:
        """Run the replica of one device. `xmp.spawn` calls this on a thread."""
        size = xr.world_size()
        topology = _Topology(
            rank=rank,
            workers=size,
            devices=size,
            spans_hosts=size > xr.local_device_count(),
            sum_over_workers=_sum_over_replicas,
            make_backend=ReplicaBackend,
        )
        self._run_supervised(topology)

    def run_spmd(self) -> None:
        """Run this host's part of an SPMD program."""
        if self.options.num_cores == 1:
            runtime.take_one_device()
        xr.use_spmd()
        mesh, hosts = Mesh(), xr.process_count()
        topology = _Topology(
            rank=xr.process_index(),
            workers=hosts,
            devices=mesh.size,
            spans_hosts=hosts > 1,
            sum_over_workers=mesh.sum_over_hosts,
            make_backend=partial(SpmdBackend, mesh=mesh),
        )
        self._run_supervised(topology)

    def _run_supervised(self, topology: _Topology) -> None:
        supervisor = SupervisorClient(self.supervisor_address, self.options.distributed_timeout)
        supervisor.run(partial(self._join_and_work, topology), topology.rank)

    def _join_and_work(self, topology: _Topology, supervisor: SupervisorClient) -> None:
        self._configure_runtime(topology)
        # The replicas of a single host use the supervisor's store, unless a port is given.
        address, port = supervisor.address, requested_port(self.options)
        if topology.spans_hosts or (port and topology.workers > 1):
            address, _server = agree_on_store(
                topology.rank, port, topology.sum_over_workers, spans_hosts=topology.spans_hosts
            )
        supervisor.clear_deadline()  # From here on, the process group notices a lost host.
        with self._join(topology, address, supervisor) as group:
            self.work(topology.make_backend(group))

    def _configure_runtime(self, topology: _Topology) -> None:
        options = self.options
        if options.distributed_world_size not in (None, topology.devices):
            raise InputError(
                f"--distributed-world-size is {options.distributed_world_size},"
                f" but the job has {topology.devices} XLA devices.",
                "Leave the flag out.",
            )
        if options.spmd and 1 < topology.workers == topology.devices:
            raise InputError("--spmd needs several devices on each host.", "Leave it out.")
        runtime.configure(options.matmul_precision)

    def _join(
        self, topology: _Topology, address: Address, supervisor: SupervisorClient
    ) -> AbstractContextManager[ProcessGroup]:
        if topology.workers == 1:
            return nullcontext(SingleProcess(supervisor.received_signal))
        rank, size = topology.rank, topology.workers
        # Rank 0 may be saving in the same process, so only the supervisor may end the process.
        abort = partial(supervisor.report_end, rank)
        return join_group(address, rank, size, self.options, supervisor.received_signal, abort)


def agree_on_store(
    rank: int, port: int, sum_over_workers: Callable[[Tensor], Tensor], *, spans_hosts: bool
) -> tuple[Address, TCPStore | None]:
    """Return the store's address and, on rank 0, its server, which the caller must keep alive."""
    server, text = None, b""
    if rank == 0:
        server = serve(Address(host_address() if spans_hosts else LOOPBACK, port))
        text = f"{server.host} {server.port}".encode()
    characters = torch.tensor(list(text.ljust(_MAX_ADDRESS_LENGTH, b"\0")), dtype=torch.float32)
    received = bytes(sum_over_workers(characters).int().tolist())
    host, number = received.rstrip(b"\0").decode().split()
    return Address(host, int(number)), server


def host_address() -> str:
    """Return the address at which the other hosts can reach this one."""
    if chosen := os.environ.get("SEQTRAIN_HOST_ADDRESS"):
        return chosen
    name = socket.gethostname()
    try:
        address = socket.gethostbyname(name)
    except OSError:
        address = LOOPBACK
    if Address(address).is_loopback:
        raise InputError(
            f"the name of this host, {name}, gives no address that other hosts can reach.",
            "On each host, set SEQTRAIN_HOST_ADDRESS to that host's address in the pod's network.",
        )
    return address


def _sum_over_replicas(values: Tensor) -> Tensor:
    total = values.to(torch_xla.device())
    if runtime.on_cpu_device():
        CpuDeviceAllReduce([total], xr.world_size(), barrier=lambda: None)()
    else:
        all_reduce([total])
        torch_xla.sync()
    return total.cpu()
