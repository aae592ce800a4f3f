"""Opens the job's TCPStore, connects to it, and waits until all workers have joined."""

import errno
import ipaddress
import logging
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, PrefixStore, Store, TCPStore

from seqtrain.errors import Interrupted, RunError, SeqtrainError
from seqtrain.launch.failures import Failure, WorkersLost, name_workers

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
FOREVER = timedelta(days=20)
FAILURE_KEY = "seqtrain/failure"
_TICKETS_KEY = "seqtrain/tickets"
_ATTEMPT_KEY = "seqtrain/attempt"
"""This key holds the number of tickets drawn so far, and the id of the job's current attempt."""


@dataclass(frozen=True)
class Address:
    host: str = LOOPBACK
    port: int = 0
    """Port 0 means any free port."""
    spans_hosts: bool = field(default=False, compare=False)
    """Whether the scheduler says that other hosts connect to it."""

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def resolve(self) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
        """Return the one socket address that this stands for, in IPv4 if the host has that."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        family, *_, socket_address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, socket_address


def serve(address: Address) -> TCPStore:
    """Open a store that listens on this address alone. It closes when the caller drops it."""
    try:
        # TCPStore's own socket would listen on every interface.
        family, socket_address = address.resolve()
        if address.spans_hosts and ipaddress.ip_address(socket_address[0]).is_loopback:
            # Debian maps a host's own name to loopback, which hides the address that others use.
            socket_address = ("", address.port)
        listener = socket.create_server(socket_address, family=family)
        host, port = listener.getsockname()[:2]
        return TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    except (OSError, UnicodeError, DistError) as error:
        remedy = "Choose another port, with --distributed-port or in --distributed-init-method."
        is_foreign = isinstance(error, OSError) and error.errno == errno.EADDRNOTAVAIL
        if is_foreign or isinstance(error, socket.gaierror | UnicodeError):
            remedy = "Name an address that the host of rank 0 has on one of its own interfaces."
        problem = f"the workers cannot meet at {address}: {str(error).splitlines()[0]}."
        raise RunError(problem, remedy) from error


def connect(
    address: Address, timeout: float, received_signal: Callable[[], int] = lambda: 0
) -> Store:
    """Wait until the host of rank 0 has opened the store, and return a client."""
    timer = _JoinTimer(timeout, received_signal)
    while True:
        try:
            # TCPStore would retry by itself, but it ignores signals and logs C++ stack traces.
            socket.create_connection((address.host, address.port), min(timeout, 5)).close()
            return TCPStore(address.host, address.port, timeout=timedelta(seconds=timeout))
        except (OSError, DistError):
            timer.wait_for([0], where=f" at {address}")


def rendezvous(
    store: Store, rank: int, size: int, timeout: float, received_signal: Callable[[], int]
) -> Store:
    """Wait for all workers, and return a part of the store that no earlier attempt has used.

    torchrun keeps its store over restarts, and its count of them differs between hosts. So each
    worker draws a ticket, and accepts only an attempt's id that rank 0 published after that draw.
    """
    timer = _JoinTimer(timeout, received_signal)
    missing = [other for other in range(size) if other != rank]
    try:
        attempt = uuid.uuid4().hex if rank == 0 else _wait_for_attempt(store, timer)
        attempt_store = _attempt_store(store, attempt)
        append(attempt_store, "joined", f"{rank} ")
        while True:
            if rank == 0:
                store.set(_ATTEMPT_KEY, f"{store.add(_TICKETS_KEY, 0)} {attempt}")
            _raise_if_failed(store)
            joined = [int(word) for word in attempt_store.get("joined").split()]
            _check_ranks(joined, size)
            missing = sorted(set(range(size)) - set(joined))
            if not missing:
                return attempt_store
            timer.wait_for(missing)
    except DistError as error:  # Rank 0 timed out first, and its store has closed.
        raise timer.error(missing) from error


def announce_failure(address: Address, error: SeqtrainError) -> None:
    """End a job from outside its process group, if its store still answers."""
    failure = Failure(error).encode()
    with suppress(WorkersLost, DistError):
        store = connect(address, timeout=1)
        store.compare_set(FAILURE_KEY, "", failure)  # Workers that are still joining read this key.
        if store.check([_ATTEMPT_KEY]):
            _, attempt = store.get(_ATTEMPT_KEY).decode().split()
            _attempt_store(store, attempt).compare_set(FAILURE_KEY, "", failure)


def read_failure(store: Store) -> Failure:
    return Failure.decode(store.get(FAILURE_KEY))


# torch's type stubs lack these two methods.
def clone(store: Store) -> Store:
    return store.clone()  # type: ignore[attr-defined]


def append(store: Store, key: str, text: str) -> None:
    store.append(key, text)  # type: ignore[attr-defined]


class _JoinTimer:
    """Paces a polling loop, logs the missing ranks, and raises at the timeout or on a signal."""

    def __init__(self, timeout: float, received_signal: Callable[[], int]) -> None:
        self._timeout, self._received_signal = timeout, received_signal
        self._began = time.monotonic()
        self._warned = False

    def wait_for(self, missing: Sequence[int], where: str = "") -> None:
        waited = time.monotonic() - self._began
        if waited >= self._timeout:
            raise self.error(missing, where)
        if waited >= min(10, self._timeout / 2):
            if number := self._received_signal():
                raise Interrupted(number, "The job had not started.")
            if not self._warned:
                self._warned = True
                left = self._timeout - waited
                logger.warning(f"waiting {left:.0f} s more for {name_workers(missing)}{where}")
        time.sleep(min(0.5, 0.005 + waited / 20))

    def error(self, missing: Sequence[int], where: str = "") -> WorkersLost:
        return WorkersLost(
            missing,
            f"did not join{where} within {time.monotonic() - self._began:.0f} s",
            "Check that every host runs the command with the same address and world size,"
            " or raise --distributed-timeout.",
        )


def _attempt_store(store: Store, attempt: str) -> Store:
    return PrefixStore(f"seqtrain/{attempt}", store)


def _wait_for_attempt(store: Store, timer: _JoinTimer) -> str:
    ticket = store.add(_TICKETS_KEY, 1)
    while True:
        if store.check([_ATTEMPT_KEY]):
            last_ticket, attempt = store.get(_ATTEMPT_KEY).decode().split()
            if int(last_ticket) >= ticket:
                return attempt
        _raise_if_failed(store)
        timer.wait_for([0])


def _raise_if_failed(store: Store) -> None:
    if store.check([FAILURE_KEY]):
        raise read_failure(store).error


def _check_ranks(joined: list[int], size: int) -> None:
    if len(set(joined)) < len(joined) or max(joined) >= size:
        raise RunError(
            f"workers joined a job of {size} with the ranks {sorted(joined)}.",
            "Give every host the same world size and its own --distributed-rank.",
        )
