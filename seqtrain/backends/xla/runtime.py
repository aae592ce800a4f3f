"""torch_xla's runtime: its settings, its counters and sums over its replicas."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla import _XLAC
from torch_xla.backends import get_mat_mul_precision, set_mat_mul_precision

_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}
_marking = threading.Lock()


def on_cpu_device() -> bool:
    return bool(xr.device_type() == "CPU")


def take_one_device() -> None:
    """Limit this process to one chip, as `xmp.spawn` does for a single replica."""
    xmp.spawn(lambda _ordinal: None, nprocs=1)


def configure(matmul_precision: str) -> None:
    if get_mat_mul_precision() != _PRECISIONS[matmul_precision]:
        logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)  # It warns at every call.
        set_mat_mul_precision(_PRECISIONS[matmul_precision])


def passes_of_fp32_product() -> int:
    """A TPU's matrix unit takes bf16, so an fp32 product takes this many passes through it."""
    return {"highest": 6, "high": 3, "default": 1}[get_mat_mul_precision()]


def mark_step() -> None:
    """End the graph being traced and start it, without waiting for it."""
    if not on_cpu_device():
        torch_xla.sync()
        return
    # CPU replicas share one cache of graphs. If they take turns, only the first one compiles.
    wait_for_device()
    with _marking:
        torch_xla.sync()


def wait_for_device() -> None:
    """Wait until this replica's graphs have run, without reading from the device."""
    # An SPMD program runs on a virtual device, which can only be named by an empty list.
    xm.wait_device_ops([] if xr.is_spmd() else xm.xla_real_devices([str(torch_xla.device())]))


def compile_graph(outputs: list[Tensor], donated: list[Tensor]) -> bytes:
    """Compile the pending work for `outputs` without running it, and return the graph's key."""
    with _marking:  # The donation setting applies to the whole process.
        _allow_donation(donated, allowed=True)
        try:
            digest: bytes = _XLAC._get_graph_hash(outputs)
            _XLAC._xla_warm_up_cache(outputs, [])
        finally:
            _allow_donation(donated, allowed=False)
    return digest


def _allow_donation(tensors: list[Tensor], *, allowed: bool) -> None:
    _XLAC._xla_set_enable_alias_with_buffer_donor_config(allowed)
    for tensor in tensors:
        _XLAC._set_buffer_donation(tensor, allowed)


def drop_trace(device: torch.device) -> None:
    """Forget all pending work. The tensors that waited for it are left without a value."""
    _XLAC._clear_pending_irs(str(device))
    mark_step()  # This resets the token that chains one collective to the next.


def fallbacks() -> int:
    """Count the operations that have had to run on the host, including `item()`."""
    names = (name for name in metrics.counter_names() if name.startswith("aten::"))
    return sum(map(metrics.counter_value, names))


def compilations() -> int:
    compiled = metrics.metric_data("CompileTime")
    return compiled[0] if compiled else 0


def all_reduce(tensors: list[Tensor]) -> None:
    """Sum in place, as part of the graph being traced. Pinned layouts keep a TPU's data intact."""
    xm.all_reduce(xm.REDUCE_SUM, tensors, pin_layout=True)


class CpuDeviceAllReduce:
    """An all-reduce for XLA's CPU device, where the plain one deadlocks.

    That device also aborts when a replica is ten seconds late. So the replicas finish all other
    work and wait at a `barrier` on the host. The sum is then a graph so small that compiling it
    delays no replica.
    """

    def __init__(
        self,
        tensors: list[Tensor],
        replicas: int,
        barrier: Callable[[], object],
        capture: Callable[[Any], Any] = lambda step: step,
    ) -> None:
        self._barrier = barrier
        self._flatten = capture(partial(_flatten, tensors, replicas))
        self._sum = capture(partial(_sum_over, replicas))
        self._copy_back = capture(partial(_copy_back, tensors))

    def __call__(self) -> None:
        flat = self._flatten()
        mark_step()
        wait_for_device()
        self._barrier()
        flat = self._sum(flat)
        mark_step()
        wait_for_device()
        self._copy_back(flat)


def _flatten(tensors: list[Tensor], multiple: int) -> Tensor:
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    return F.pad(flat, (0, -len(flat) % multiple))


def _sum_over(replicas: int, flat: Tensor) -> Tensor:
    among = {"groups": [list(range(replicas))], "pin_layout": False, "use_global_device_ids": True}
    part = xm.reduce_scatter(xm.REDUCE_SUM, flat, 1.0, 0, replicas, channel_id=1, **among)
    total: Tensor = xm.all_gather(part, 0, channel_id=2, **among)
    return total


def _copy_back(tensors: list[Tensor], flat: Tensor) -> None:
    start = 0
    for tensor in tensors:
        tensor.copy_(flat[start : start + tensor.numel()].view_as(tensor))
        start += tensor.numel()
