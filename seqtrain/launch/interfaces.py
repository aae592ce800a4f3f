"""Chooses the network interface on which gloo or NCCL listens for the other workers."""

import ipaddress
import socket

import ifaddr

from seqtrain.launch.placement import Placement
from seqtrain.launch.rendezvous import LOOPBACK


def interface_for(placement: Placement, transport: str) -> str | None:
    """Return None where the transport must choose for itself."""
    if placement.local_size == placement.size:
        return _interface_with(LOOPBACK)
    family, store = placement.address.resolve()
    store_ip = ipaddress.ip_address(store[0])
    if store_ip.is_loopback:
        return None if placement.address.spans_hosts else _interface_with(LOOPBACK)
    # NCCL looks for the fastest network, which need not be the store's.
    if transport == "nccl" or store_ip.is_unspecified:
        return None
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(store)  # This sends nothing, and only looks up the route.
        return _interface_with(probe.getsockname()[0])


def _interface_with(address: str) -> str | None:
    for adapter in ifaddr.get_adapters():
        if any(address == (entry.ip if entry.is_IPv4 else entry.ip[0]) for entry in adapter.ips):
            return str(adapter.name)
    return None
