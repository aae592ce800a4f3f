"""What this CPU is good at, and how its threads and memory are best used."""

import ctypes
import os
import platform
from functools import cache
from itertools import takewhile

import loky
import torch

_IDENTIFYING = ("vendor_id", "model name", "flags", "Features", "CPU part")


@cache
def description() -> str:
    """The processor's maker, model and instructions; empty where the system does not tell."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as lines:
            first_core = takewhile(str.strip, lines)
            return "".join(line for line in first_core if line.startswith(_IDENTIFYING))
    except OSError:
        return ""


def has_fast_bf16() -> bool:
    """Without these instructions, bf16 saves memory but no time."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def prefers_onednn() -> bool:
    """Whether oneDNN multiplies fp32 matrices faster than torch's default, MKL.

    MKL leaves AVX-512 unused on AMD's processors, which halves its speed there.
    """
    wide = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_supported()
    return wide and "AuthenticAMD" in description()


def keep_to_cpu_limit() -> None:
    """torch starts a thread for each of the host's cores, also in a container that gets few."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > loky.cpu_count():
        torch.set_num_threads(loky.cpu_count())


def use_threads(count: int) -> None:
    """For the calling thread's operations, and those of threads that have yet to start."""
    torch.get_num_threads()  # A thread's first call would undo the next line.
    torch.set_num_threads(count)


_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Or glibc hands activations back to the system, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_TOP_PAD, 64 << 20)  # other threads' heaps have this size, and would go whole
