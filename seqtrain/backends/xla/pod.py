"""Where the workers of a pod meet on the host.

The runtime connects the devices but tells nobody where rank 0 runs, which may be on any host. So
rank 0 opens a store, and its address travels once over the devices, as a sum with zeros.
"""

import os
import socket
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import TCPStore

from seqtrain.backends.store import Address, serve
from seqtrain.errors import InputError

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
