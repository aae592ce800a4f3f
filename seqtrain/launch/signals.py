"""Handles the signals that ask a job to save and stop, and ends a process that is blocked."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from typing import NoReturn

from seqtrain.errors import Interrupted, SeqtrainError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopSignals:
    """While entered, records the first stop signal and passes it to `forward`.

    A second SIGINT ends the process at once. Python lets only the main thread handle signals, so
    on any other thread this does nothing.
    """

    def __init__(self, forward: Callable[[int], None] = lambda number: None) -> None:
        self._forward = forward
        self._first = 0
        self._undo = ExitStack()

    def received(self) -> int:
        return self._first

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            self._count_interrupts()
            for number in STOP_SIGNALS:
                previous = signal.signal(number, self._handle)
                self._undo.callback(signal.signal, number, previous or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _handle(self, number: int, _frame: object) -> None:
        if not self._first:
            self._first = int(number)
            self._forward(self._first)

    def _count_interrupts(self) -> None:
        """Use the wake-up pipe, since a handler would not run while a collective blocks."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._undo.callback(os.close, writer)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        _watch_signals(_read_signals(reader), forward=lambda number: None)


def _read_signals(pipe: int) -> Iterator[int]:
    with open(pipe, "rb", buffering=0) as numbers:
        while arrived := numbers.read(64):
            yield from arrived


def _watch_signals(numbers: Iterator[int], forward: Callable[[int], None]) -> None:
    """Start a thread that forwards each signal, but ends the process at the second SIGINT."""

    def watch() -> None:
        interrupts = 0
        for number in numbers:
            interrupts += number == signal.SIGINT
            if interrupts > 1:
                exit_at_once(Interrupted(number, "A second SIGINT ended the job without saving."))
            forward(int(number))

    threading.Thread(target=watch, daemon=True).start()


def forward_blocked_signals(forward: Callable[[int], None]) -> None:
    """Do the work of StopSignals in a process whose threads all block the stop signals.

    No handler runs there, so it does not matter which ones a library installs, or when.
    """
    _watch_signals(iter(lambda: signal.sigwait(STOP_SIGNALS), 0), forward)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A process started in this block gets no stop signal until it is ready and unblocks them."""
    resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_at_once(error: SeqtrainError) -> NoReturn:
    """End the process from any thread, whatever its main thread is blocked in."""
    prefix = "" if isinstance(error, Interrupted) else "error: "
    with suppress(OSError):
        os.write(2, f"{prefix}{error}\n".encode(errors="replace"))
    os._exit(error.exit_status)


def flush_streams() -> None:
    """Call this before `os._exit` or SIGKILL, which would lose buffered output."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
