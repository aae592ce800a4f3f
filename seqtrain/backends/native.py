"""Chooses between the two backends that run eager PyTorch."""

import torch

from seqtrain.backends.base import Backend, ProcessGroup
from seqtrain.backends.cpu import CpuBackend
from seqtrain.backends.cuda import CudaBackend
from seqtrain.config.devices import DeviceOptions


def native_backend(device: torch.device, group: ProcessGroup, options: DeviceOptions) -> Backend:
    """All workers of the group must call this together."""
    return (CudaBackend if device.type == "cuda" else CpuBackend)(device, group, options)
