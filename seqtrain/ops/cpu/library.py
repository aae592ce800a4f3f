"""Builds the C kernels for this processor at first use, and calls them."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from seqtrain.errors import RunError
from seqtrain.io import files
from seqtrain.io.cache import built_folder
from seqtrain.io.outputs import temporary_directory
from seqtrain.ops.cpu.hardware import description

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("c")
_LIBRARY = "kernels.so"
_FLAGS = ("-O2", "-fPIC", "-fopenmp", "-fno-math-errno", "-Wno-psabi")
_FORMATS = {torch.float32: (), torch.bfloat16: ("-DBF16",)}

Argument = Tensor | ctypes.Structure | float | None


class Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))

    def call(self, name: str, *arguments: Argument) -> None:
        """Tensors, structures and None are passed as pointers, ints as int64, floats as double."""
        function = getattr(self._functions, name)
        function.restype = None
        function(*map(_to_c, arguments))

    def launch(self, name: str, *arguments: Argument) -> None:
        """Call a kernel whose last argument is its number of threads."""
        self.call(name, *arguments, torch.get_num_threads())


def _to_c(argument: Argument) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return None if argument is None else ctypes.byref(argument)


def floats(*size: int) -> Tensor:
    """Allocate fp32 CPU memory for a kernel, whatever torch's default dtype and device are."""
    return torch.empty(size, dtype=torch.float32, device="cpu")


def whole_vectors(length: int) -> int:
    """Round `length` up to a multiple of the widest vector that the kernels may be built with."""
    return -(-length // 16) * 16


@cache
def library_for(dtype: torch.dtype) -> Library | None:
    """Return None if the kernels cannot be built. torch's slower operations then do the work."""
    if dtype not in _FORMATS:
        return None
    try:
        return build(dtype)
    except (OSError, RunError, ValueError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", None) or str(error)).strip().splitlines()
        cause = next((line for line in lines if "error" in line), lines[0])
        logger.info("the CPU runs without the C kernels, which need gcc on Linux: %s", cause)
        return None


def build(dtype: torch.dtype, target: Sequence[str] = ("-march=native",)) -> Library:
    flags = [*_FLAGS, *_FORMATS[dtype], *target]
    # Hosts with different processors may share a home directory.
    digest = hashlib.sha256(repr((flags, platform.platform(), description())).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    kept = files.cache_home() / "kernels" / digest.hexdigest()[:20]
    try:
        kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Library(built_folder(kept, partial(_compile, flags)) / _LIBRARY)
    except (OSError, RunError):  # Without a writable cache, each process compiles again.
        with temporary_directory() as folder:
            _compile(flags, folder)
            return Library(folder / _LIBRARY)


def _compile(flags: Sequence[str], folder: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    whole = folder / "kernels.c"
    whole.write_text("".join(f'#include "{c.name}"\n' for c in sorted(_SOURCES.glob("*.c"))))
    for step in (
        [*flags, "-I", str(_SOURCES), "-c", whole.name],
        # No OpenMP runtime is linked, because its threads would compete with those of torch's.
        ["-shared", "kernels.o", "-lm", "-o", _LIBRARY],
    ):
        subprocess.run([*compiler, *step], cwd=folder, check=True, capture_output=True, text=True)
    whole.unlink()
    (folder / "kernels.o").unlink()
