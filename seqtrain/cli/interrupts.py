"""Makes Ctrl-C end a command cleanly, even while it is still importing.

Every entry point loads this module first, so it imports as little as it can.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

INTERRUPTED_STATUS = 128 + signal.SIGINT


@contextmanager
def exiting_at_ctrl_c() -> Iterator[None]:
    try:
        with finishing_imports():
            yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)


@contextmanager
def finishing_imports() -> Iterator[None]:
    """In this block, a first Ctrl-C that arrives during an import is raised at that import's end.

    Inside an import, KeyboardInterrupt can become an ImportError or a RuntimeError, be printed and
    ignored, or abort the process in torch's C++ code.
    """
    with ExitStack() as undo:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            with suppress(ValueError):  # Only the main thread handles signals.
                signal.signal(signal.SIGINT, _interrupt)
                undo.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
        yield


def _interrupt(_number: int, frame: FrameType | None) -> None:
    outermost_import = None
    while frame:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            outermost_import = frame
        frame = frame.f_back
    if outermost_import is None or sys.getprofile():
        raise KeyboardInterrupt

    def raise_at_return(frame: FrameType, event: str, _argument: object) -> None:
        if frame is outermost_import and event == "return":
            raise KeyboardInterrupt  # Python removes a profile function that raises.

    sys.setprofile(raise_at_return)
