"""Turns the signals that ask a job to stop into a number that the training loop reads."""

import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from typing import NoReturn

from seqtrain.errors import Interrupted, SeqtrainError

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
