"""The signals that ask a job to save and stop, and ending a process that cannot stop by itself."""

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
        """A handler waits until a blocked collective returns; the wake-up pipe does not."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._undo.callback(os.close, writer)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        threading.Thread(target=_exit_at_second_interrupt, args=(reader,), daemon=True).start()


def _exit_at_second_interrupt(reader: int) -> None:
    interrupts = 0
    with open(reader, "rb", buffering=0) as numbers:
        while arrived := numbers.read(64):
            interrupts += arrived.count(signal.SIGINT)
            if interrupts > 1:
                _exit_without_saving()


def _exit_without_saving() -> NoReturn:
    exit_at_once(Interrupted(signal.SIGINT, "The second one ended it without saving."))


def forward_blocked_signals(forward: Callable[[int], None]) -> None:
    """In place of StopSignals, for a process whose threads all have the stop signals blocked.

    No handler runs there, so it does not matter which ones a library installs, or when.
    """

    def receive() -> None:
        interrupts = 0
        while True:
            number = int(signal.sigwait(STOP_SIGNALS))
            interrupts += number == signal.SIGINT
            if interrupts > 1:
                _exit_without_saving()
            forward(number)

    threading.Thread(target=receive, daemon=True).start()


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A process started inside inherits the mask, so no signal reaches it unprepared."""
    resource_tracker.ensure_running()  # starting it later would unblock them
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
    """`os._exit` and SIGKILL do not."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
