"""torch_xla's runtime: its settings, its counters and sums over its replicas."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.backends import get_mat_mul_precision, set_mat_mul_precision

from seqtrain.errors import InputError

_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}
_marking = threading.Lock()


def on_cpu_device() -> bool:
    return bool(xr.device_type() == "CPU")


def take_one_device() -> None:
    """Limit this process to one chip, as `xmp.spawn` does for a single replica."""
    xmp.spawn(lambda _ordinal: None, nprocs=1)


def configure(matmul_precision: str) -> None:
    if get_mat_mul_precision() != _PRECISIONS[matmul_precision]:
        logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)  # it warns at every call
        set_mat_mul_precision(_PRECISIONS[matmul_precision])


def keep_compilations(directory: str, matmul_precision: str) -> None:
    """Call this before the first graph of the process."""
    if "://" in directory:
        raise InputError("--compilation-cache must be a local directory.", path=directory)
    # Processes must not write the same file, and a graph's key leaves out the precision.
    own = Path(directory) / f"{matmul_precision}-{xr.process_index()}"
    try:
        own.mkdir(parents=True, exist_ok=True)
        if not os.access(own, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        problem = f"cannot keep compiled graphs here: {error.strerror}."
        raise InputError(problem, "Choose another --compilation-cache.", directory) from None
    if os.environ.get("XLA_PERSISTENT_CACHE_PATH") != str(own):  # a sibling thread came first
        xr.initialize_cache(str(own))


def mark_step() -> None:
    """End the graph being traced and start it, without waiting for it."""
    if not on_cpu_device():
        torch_xla.sync()
        return
    # Here the replicas share one cache of graphs. Taking turns, only the first of them compiles.
    wait_for_device()
    with _marking:
        torch_xla.sync()


def wait_for_device() -> None:
    """Wait until this replica's graphs have run, without reading from the device."""
    xm.wait_device_ops(xm.xla_real_devices([str(torch_xla.device())]))


def compilations() -> int:
    compiled = metrics.metric_data("CompileTime")
    return compiled[0] if compiled else 0


def all_reduce(tensors: list[Tensor]) -> None:
    """Sum in place, as part of the graph being traced. Pinned layouts keep a TPU's data intact."""
    xm.all_reduce(xm.REDUCE_SUM, tensors, pin_layout=True)


def all_reduce_on_cpu_device(
    tensors: list[Tensor], replicas: int, barrier: Callable[[], object]
) -> None:
    """The same for XLA's CPU device, where the plain all-reduce deadlocks.

    That device also aborts when a replica comes ten seconds late. So the replicas finish all other
    work and wait at a `barrier` on the host, and the sum is a graph too small to set them apart as
    it compiles.
    """
    sizes = [tensor.numel() for tensor in tensors]
    flat = F.pad(torch.cat([tensor.flatten() for tensor in tensors]), (0, -sum(sizes) % replicas))
    mark_step()
    wait_for_device()
    barrier()
    among = {"groups": [list(range(replicas))], "pin_layout": False, "use_global_device_ids": True}
    flat = xm.reduce_scatter(xm.REDUCE_SUM, flat, 1.0, 0, replicas, channel_id=1, **among)
    flat = xm.all_gather(flat, 0, channel_id=2, **among)
    mark_step()
    wait_for_device()
    start = 0
    for tensor, size in zip(tensors, sizes, strict=True):
        tensor.copy_(flat[start : start + size].view_as(tensor))
        start += size
