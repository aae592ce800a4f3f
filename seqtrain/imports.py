"""Imports large packages quickly, in a command and in the workers that it starts."""

import gc
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def importing(package: str) -> Iterator[None]:
    """Hide the block's imports from the garbage collector, unless `package` is already loaded.

    torch's modules live as long as the process. Searching them for garbage, while they load and
    again at the exit, takes nearly half as long as the import itself.
    """
    if package in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def call_pickled(function: bytes) -> None:
    """Unpickle a function and call it. In a new process, the unpickling imports torch."""
    with importing("torch"):
        loaded = pickle.loads(function)
    loaded()


def modules_in(package: str) -> list[str]:
    """List the modules in one of our packages, such as "data/tasks", without importing them."""
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / package)])]
