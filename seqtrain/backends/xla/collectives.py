"""Sums over the replicas."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_xla.core.xla_model as xm
from torch import Tensor

from seqtrain.backends.xla import runtime


def all_reduce(tensors: list[Tensor]) -> None:
    """Sum in place, as part of the graph being traced. Pinned layouts keep a TPU's data intact."""
    xm.all_reduce(xm.REDUCE_SUM, tensors, pin_layout=True)


def all_reduce_on_cpu_device(
    tensors: list[Tensor], replicas: int, meet: Callable[[], object]
) -> None:
    """The same for XLA's CPU device, where the plain all-reduce deadlocks.

    That device also aborts when a replica comes ten seconds late. So the replicas finish all other
    work and `meet` on the host, and the sum is a graph too small to set them apart as it compiles.
    """
    sizes = [tensor.numel() for tensor in tensors]
    flat = F.pad(torch.cat([tensor.flatten() for tensor in tensors]), (0, -sum(sizes) % replicas))
    runtime.launch()
    runtime.wait_for_device()
    meet()
    among = {"groups": [list(range(replicas))], "pin_layout": False, "use_global_device_ids": True}
    flat = xm.reduce_scatter(xm.REDUCE_SUM, flat, 1.0, 0, replicas, channel_id=1, **among)
    flat = xm.all_gather(flat, 0, channel_id=2, **among)
    runtime.launch()
    runtime.wait_for_device()
    start = 0
    for tensor, size in zip(tensors, sizes, strict=True):
        tensor.copy_(flat[start : start + size].view_as(tensor))
        start += size
