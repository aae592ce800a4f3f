"""Shortens the start and the exit of commands that need torch."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Hides what the block imports from the garbage collector.

    torch's modules live as long as the process. Searching them for garbage, while they load and
    again at the exit, takes nearly half as long as the import itself.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
