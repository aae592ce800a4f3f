"""Stop signals, and workers as child processes that end together."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

from tqdm import tqdm

from seqtrain.errors import Interrupted, RunError, SeqtrainError
from seqtrain.launch.store import RESUME, WorkersLost, as_ours

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopSignals:
    """While entered, notes the first stop signal; a second SIGINT ends the process at once.

    Python lets only the main thread handle signals, so on any other this notes nothing.
    """

    def __init__(self) -> None:
        self._first = 0
        self._undo = ExitStack()

    def received(self) -> int:
        return self._first

    def note(self, number: int, _frame: object = None) -> None:
        self._first = self._first or int(number)

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            self._count_interrupts()
            for number in STOP_SIGNALS:
                previous = signal.signal(number, self.note)
                self._undo.callback(signal.signal, number, previous or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _count_interrupts(self) -> None:
        """A handler waits until a blocked collective returns; the wake-up pipe does not."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._undo.callback(os.close, writer)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        threading.Thread(target=_end_at_second_interrupt, args=(reader,), daemon=True).start()


def _end_at_second_interrupt(reader: int) -> None:
    interrupts = 0
    with open(reader, "rb", buffering=0) as numbers:
        while arrived := numbers.read(64):
            interrupts += arrived.count(signal.SIGINT)
            if interrupts > 1:
                exit_at_once(Interrupted(signal.SIGINT, "The second one ended it without saving."))


def exit_at_once(error: SeqtrainError) -> NoReturn:
    """End the process from any thread, whatever its main thread is blocked in."""
    prefix = "" if isinstance(error, Interrupted) else "error: "
    with suppress(OSError):
        os.write(2, f"{prefix}{error}\n".encode(errors="replace"))
    os._exit(error.exit_status)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


class Lifeline:
    """A child's tie to its supervisor."""

    def __init__(self, pipe: Connection, signals: StopSignals) -> None:
        self.received_signal = signals.received
        self._pipe, self._signals = pipe, signals
        self._reporting = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        # Signals are passed on as messages: a terminal's Ctrl-C reaches the children too, and
        # one that came twice would count as the second.
        with suppress(EOFError, OSError):
            while True:
                self._signals.note(self._pipe.recv())
        os._exit(RunError.exit_status)  # the supervisor is gone

    def report(self, error: SeqtrainError) -> None:
        with self._reporting, suppress(OSError):
            self._pipe.send(error)

    def abandon(self, error: SeqtrainError) -> NoReturn:
        """End this process at once, from any thread; the supervisor raises `error`."""
        self.report(error)
        os._exit(error.exit_status)


Task = Callable[[int, Lifeline], None]


def supervise(
    task: Task,
    ranks: Sequence[int],
    patience: float,
    on_death: Callable[[SeqtrainError], None] | None = None,
) -> None:
    """Run the picklable `task(rank, lifeline)` in a new process for each rank.

    Raises the first error of any. The others then have `patience` seconds to end by themselves.
    `on_death` hears of that error at once, and can pass it to workers that would wait for it.
    """
    children: list[_Child] = []
    with StopSignals() as signals:
        try:
            with _signals_held():
                children.extend(_start(pickle.dumps(task), rank) for rank in ranks)
            error = _watch(children, signals, patience, on_death)
        finally:
            for child in children:
                child.process.kill()
            for child in children:
                child.process.join()
                child.pipe.close()
    if error is not None:
        raise error


@dataclass
class _Child:
    rank: int
    process: BaseProcess
    pipe: Connection

    def last_word(self) -> SeqtrainError | None:
        with suppress(EOFError, OSError):
            return self.pipe.recv() if self.pipe.poll() else None
        return None

    def silent_end(self) -> SeqtrainError | None:
        code = self.process.exitcode
        if not code:
            return None
        if code == 128 + signal.SIGINT:  # it got a second one
            return Interrupted(signal.SIGINT)
        if code > 0:
            return WorkersLost([self.rank], f"ended with status {code}")
        hint = "The system may have run out of memory. " if code == -signal.SIGKILL else ""
        cause = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return WorkersLost([self.rank], f"was killed by {cause}", hint + RESUME)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Children inherit the mask, so a signal waits until they can handle it."""
    resource_tracker.ensure_running()  # starting it later would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start(task: bytes, rank: int) -> _Child:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_child_main, args=(task, rank, theirs), name=f"worker-{rank}")
    process.start()
    theirs.close()
    return _Child(rank, process, ours)


def _child_main(task: bytes, rank: int, pipe: Connection) -> None:
    # tqdm's own lock is a named semaphore, which os._exit would leak, with a warning.
    tqdm.set_lock(threading.RLock())
    with StopSignals() as signals:
        lifeline = Lifeline(pipe, signals)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            pickle.loads(task)(rank, lifeline)  # unpickled only now, as that imports torch
        except BaseException as error:
            if not isinstance(error, SeqtrainError | BrokenPipeError):
                traceback.print_exc()
            flush_streams()
            lifeline.abandon(as_ours(error, rank))
        flush_streams()
        os._exit(0)  # a late signal must not kill a worker that has finished


def _watch(
    children: list[_Child],
    signals: StopSignals,
    patience: float,
    on_death: Callable[[SeqtrainError], None] | None,
) -> SeqtrainError | None:
    running, errors = list(children), list[SeqtrainError]()
    forwarded, deadline = False, float("inf")
    while running and time.monotonic() < deadline:
        wait([child.process.sentinel for child in running], timeout=0.05)
        if signals.received() and not forwarded:
            forwarded = True
            for child in running:
                with suppress(OSError):
                    child.pipe.send(signals.received())
        for child in list(running):
            ended = not child.process.is_alive()
            error = child.last_word()
            if error is None and not ended:
                continue
            running.remove(child)
            if error is None and isinstance(error := child.silent_end(), Interrupted):
                return error
            if error is not None:
                if on_death and not errors:
                    on_death(error)
                errors.append(error)
                deadline = min(deadline, time.monotonic() + patience)
        lost = {rank for e in errors if isinstance(e, WorkersLost) for rank in e.ranks}
        running = [child for child in running if child.rank not in lost]
    # A save that failed matters more than the signal that asked for it.
    return min(errors, key=lambda error: isinstance(error, Interrupted), default=None)
