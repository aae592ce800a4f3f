"""The key-value store through which workers find each other and report failures."""

import ipaddress
import json
import logging
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, PrefixStore, Store, TCPStore

from seqtrain.errors import GateError, InputError, Interrupted, RunError, SeqtrainError

logger = logging.getLogger(__name__)

RESUME = "Start the job again: it resumes from its last checkpoint."


class WorkersLost(RunError):
    """Workers that are missing, dead or stuck, and so not worth waiting for."""

    def __init__(self, ranks: Sequence[int], what: str, remedy: str = RESUME) -> None:
        super().__init__(f"{name_workers(ranks)} {what}.", remedy)
        self.ranks, self.what = list(ranks), what

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ranks, self.what, self.remedy)


def name_workers(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"the worker of rank {ranks[0]}"
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"the workers of ranks {', '.join(map(str, ranks[:16]))}{more}"


def as_ours(error: BaseException, rank: int) -> SeqtrainError:
    """What the other workers raise for this worker's exception."""
    if isinstance(error, SeqtrainError):
        return error
    if isinstance(error, BrokenPipeError):
        return RunError(f"the reader of the output of {name_workers([rank])} has gone.")
    return SeqtrainError(f"{name_workers([rank])} failed with {type(error).__name__}: {error}")


@dataclass(frozen=True)
class Failure:
    """The error that ends a job. It travels as JSON, so that no peer can make us run code."""

    error: SeqtrainError
    reporter: int

    def encode(self) -> str:
        error = self.error
        fields: dict[str, list[object]]
        if isinstance(error, WorkersLost):
            fields = {"lost": [error.ranks, error.what, error.remedy]}
        else:
            path = None if error.path is None else str(error.path)
            fields = {"words": [error.problem, error.remedy, path, error.line]}
        return json.dumps({"reporter": self.reporter, "status": error.exit_status, **fields})

    @classmethod
    def decode(cls, text: bytes) -> "Failure":
        fields = json.loads(text)
        kinds = {kind.exit_status: kind for kind in (InputError, GateError, RunError)}
        error: SeqtrainError
        if "lost" in fields:
            error = WorkersLost(*fields["lost"])
        elif fields["status"] > 128:
            error = Interrupted(fields["status"] - 128, fields["words"][1])
        else:
            error = kinds.get(fields["status"], SeqtrainError)(*fields["words"])
        return cls(error, fields["reporter"])


LOOPBACK = "127.0.0.1"
FAILURE = "seqtrain/failure"


@dataclass(frozen=True)
class Address:
    host: str = LOOPBACK
    port: int = 0
    """0 takes any free port."""

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def serve(address: Address) -> TCPStore:
    """Open a store, which lasts as long as the result. At a loopback address no other host can
    reach it; left to itself, TCPStore would listen on every interface."""
    try:
        if not address.is_loopback:
            return TCPStore(address.host, address.port, is_master=True, wait_for_workers=False)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listener = socket.create_server((address.host, address.port), family=family)
        host, port = listener.getsockname()[:2]
        return TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    except (OSError, DistError) as error:
        raise RunError(
            f"the workers cannot meet at {address}: {str(error).splitlines()[0]}.",
            "Choose another port, with --distributed-port or in --distributed-init-method.",
        ) from error


# torch's type stubs lack these two methods.
def clone(store: Store) -> Store:
    return store.clone()  # type: ignore[attr-defined]


def append(store: Store, key: str, text: str) -> None:
    store.append(key, text)  # type: ignore[attr-defined]


class Vigil:
    """A wait for workers to join: it says what it awaits, and ends in time or at a signal."""

    def __init__(self, seconds: float, received_signal: Callable[[], int] = int) -> None:
        self._seconds, self._received_signal = seconds, received_signal
        self._began = time.monotonic()
        self._announced = False

    def pause(self, missing: Sequence[int], where: str = "") -> None:
        waited = time.monotonic() - self._began
        if waited >= self._seconds:
            raise self.absence(missing, where)
        if waited >= min(10, self._seconds / 2):
            if number := self._received_signal():
                raise Interrupted(number, "The job had not started.")
            if not self._announced:
                self._announced = True
                left = self._seconds - waited
                logger.warning(f"waiting {left:.0f} s more for {name_workers(missing)}{where}")
        time.sleep(min(0.5, 0.005 + waited / 20))

    def absence(self, missing: Sequence[int], where: str = "") -> WorkersLost:
        return WorkersLost(
            missing,
            f"did not join{where} within {time.monotonic() - self._began:.0f} s",
            "Check that every host runs the command with the same address and world size,"
            " or raise --distributed-timeout.",
        )


def connect(address: Address, seconds: float, received_signal: Callable[[], int] = int) -> Store:
    """A client of the store, once the host of worker 0 has opened it."""
    vigil = Vigil(seconds, received_signal)
    while True:
        try:
            # TCPStore would retry by itself, but deaf to signals and with pages of C++ frames.
            socket.create_connection((address.host, address.port), min(seconds, 5)).close()
            return TCPStore(address.host, address.port, timeout=timedelta(seconds=seconds))
        except (OSError, DistError):
            vigil.pause([0], f" at {address}")


def call_roll(store: Store, rank: int, size: int, vigil: Vigil) -> Store:
    """Wait for all workers, and return a part of the store that no earlier attempt has used.

    torchrun keeps its store over restarts, and its count of them differs between hosts. So each
    worker draws a ticket, and believes only a name that the leader gave out after that draw.
    """
    missing = [other for other in range(size) if other != rank]
    try:
        name = uuid.uuid4().hex if rank == 0 else _await_name(store, vigil)
        ours = PrefixStore(f"seqtrain/{name}", store)
        append(ours, "present", f"{rank} ")
        while True:
            if rank == 0:
                store.set("seqtrain/name", f"{store.add('seqtrain/tickets', 0)} {name}")
            _raise_announced(store)
            present = [int(word) for word in ours.get("present").split()]
            _refuse_twins(present, size)
            if not (missing := sorted(set(range(size)) - set(present))):
                return ours
            vigil.pause(missing)
    except DistError as error:  # the leader gave up first, and took the store along
        raise vigil.absence(missing) from error


def announce(store: Store, error: SeqtrainError) -> None:
    """End the job that meets in `store` from outside, as a supervisor that saw a child die."""
    failure = Failure(error, reporter=-1).encode()
    store.compare_set(FAILURE, "", failure)  # for workers that are still joining
    if store.check(["seqtrain/name"]):
        name = store.get("seqtrain/name").decode().split()[1]
        PrefixStore(f"seqtrain/{name}", store).compare_set(FAILURE, "", failure)


def _raise_announced(store: Store) -> None:
    if store.check([FAILURE]):
        raise Failure.decode(store.get(FAILURE)).error


def _await_name(store: Store, vigil: Vigil) -> str:
    ticket = store.add("seqtrain/tickets", 1)
    while True:
        if store.check(["seqtrain/name"]):
            last_ticket, name = store.get("seqtrain/name").decode().split()
            if int(last_ticket) >= ticket:
                return name
        _raise_announced(store)
        vigil.pause([0])


def _refuse_twins(present: list[int], size: int) -> None:
    if len(set(present)) < len(present) or max(present) >= size:
        raise RunError(
            f"workers joined a job of {size} with the ranks {sorted(present)}.",
            "Give every host the same world size and its own --distributed-rank.",
        )
