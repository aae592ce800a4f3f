"""Keeps watch over the replicas of one host.

`xmp.spawn` passes on no signal, and waits for ever for a replica that is stuck in a collective.
So the replicas report to a desk, a store on loopback, and the process that spawned them reads it.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess

from seqtrain.errors import Interrupted, RunError, SeqtrainError
from seqtrain.launch.store import RESUME, Address, Failure, WorkersLost, announce, append, connect

_PR_SET_PDEATHSIG = 1


class Desk:
    """One client of the desk. None of its calls waits for another."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.store = connect(address, timeout)

    def post_signal(self, number: int) -> None:
        self.store.set("desk/signal", str(number))

    def received_signal(self) -> int:
        return int(self.store.add("desk/signal", 0))

    def check_in(self, rank: int) -> None:
        self._note("desk/present", [rank, os.getpid()])

    def note_connection(self, rank: int) -> None:
        """From here on the team's heartbeat notices a lost host."""
        self._note("desk/connected", [rank])

    def is_connected(self) -> bool:
        return bool(self._notes("desk/connected"))

    def check_out(self, rank: int, error: SeqtrainError | None) -> None:
        self._note("desk/ended", [rank, error and Failure(error, rank).encode()])

    def present(self) -> dict[int, int]:
        """The process id of each rank whose device has come up."""
        return dict(self._notes("desk/present"))

    def ended(self) -> dict[int, SeqtrainError | None]:
        """How each rank has ended, the earliest first."""
        notes = self._notes("desk/ended")
        return {rank: text and Failure.decode(text).error for rank, text in notes}

    def _note(self, key: str, note: list[object]) -> None:
        append(self.store, key, json.dumps(note) + "\n")

    def _notes(self, key: str) -> list[list]:
        lines = self.store.get(key).splitlines() if self.store.check([key]) else []
        return [json.loads(line) for line in lines]


class Watch:
    def __init__(self, desk: Desk, patience: float, received_signal: Callable[[], int]) -> None:
        self._desk, self._patience, self._received_signal = desk, patience, received_signal
        self._processes: set[BaseProcess] = set()
        self._mourned: set[BaseProcess] = set()
        self._returned = False
        self._spawn_error: SeqtrainError | None = None

    def spawn_returned(self, error: SeqtrainError | None) -> None:
        self._spawn_error, self._returned = error, True

    def verdict(self) -> SeqtrainError | None:
        """Wait until the replicas have ended, or have failed to in time; then end what is left."""
        error = self._wait()
        for process in multiprocessing.active_children():
            process.kill()
            process.join(self._patience)
        return error

    def _wait(self) -> SeqtrainError | None:
        deadline, failed = time.monotonic() + self._patience, False
        while True:
            returned = self._returned
            if number := self._received_signal():
                self._desk.post_signal(number)
            present = self._desk.present()
            self._mourn(present)
            ended = self._desk.ended()
            errors = [error for error in ended.values() if error is not None]
            if errors and not failed:
                # The leader may be writing a checkpoint, and gets the time to finish it.
                deadline, failed = time.monotonic() + self._patience, True
            late = time.monotonic() > deadline
            if returned or (failed and (late or ended.keys() >= present.keys())):
                # A save that failed matters more than the signal that asked for it.
                errors.sort(key=lambda error: isinstance(error, Interrupted))
                return errors[0] if errors else self._spawn_error
            if late and not failed and not self._desk.is_connected():
                return RunError(
                    f"the XLA devices did not come up within {self._patience:g} s.",
                    "Check that every host of the pod runs the command, that none has failed and"
                    " that no other process holds the TPU, or raise --distributed-timeout.",
                )
            time.sleep(0.05)

    def _mourn(self, present: dict[int, int]) -> None:
        """Speak for the replicas of a process that died without a word."""
        self._processes.update(multiprocessing.active_children())
        for process in self._processes - self._mourned:
            if not (code := process.exitcode):
                continue
            self._mourned.add(process)
            ranks = sorted(rank for rank, pid in present.items() if pid == process.pid)
            error = _death(ranks, code)
            announce(self._desk.store, error)
            for rank in ranks or [-1]:
                self._desk.check_out(rank, error)


def _death(ranks: list[int], code: int) -> RunError:
    cause = f"status {code}"
    with suppress(ValueError):
        cause = signal.Signals(-code).name
    hint = "The system may have run out of memory. " if code == -signal.SIGKILL else ""
    if not ranks:
        return RunError(f"a process ended with {cause} as its XLA device started.", hint.strip())
    return WorkersLost(ranks, f"ended with {cause}", hint + RESUME)


def tie_forks_to_this_process() -> None:
    """A process forked from now on dies with this one, and hands it the signals that it gets."""
    parent = os.getpid()

    def tie() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # A terminal's Ctrl-C reaches the parent by itself, and must not count twice there.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: os.kill(parent, number))

    os.register_at_fork(after_in_child=tie)
