"""Puts the simulated device behind torch.cuda, and forbids waiting for it in a training step."""

import os
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.simulated_gpu import attention, graphs, triton_kernels
from tests.simulated_gpu.device import GPU, Factories
from tests.simulated_gpu.memory import MEMORY


def install():
    _patch_cuda(int(os.environ.get("SIMULATED_GPUS", 1)))
    _patch_torch()
    _patch_nccl()
    triton_kernels.install()
    _watch_steps()
    _model_the_stopwatch()
    Factories().__enter__()


def _patch_cuda(count):
    def set_device(device):
        GPU.index = device if isinstance(device, int) else device.index or 0

    def properties(device=None):
        major, minor = GPU.capability
        return SimpleNamespace(
            name="simulated GPU", major=major, minor=minor, total_memory=80 << 30
        )

    def set_memory_fraction(fraction, device=None):
        MEMORY.limit = fraction * properties().total_memory

    replacements = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: count,
        "set_device": set_device,
        "current_device": lambda: GPU.index,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties().name,
        "get_device_capability": lambda device=None: GPU.capability,
        "is_bf16_supported": lambda *_, **__: True,
        "manual_seed_all": lambda seed: None,
        "manual_seed": lambda seed: None,
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
        "synchronize": lambda device=None: GPU.wait("synchronize"),
        "default_generators": (torch.default_generator,) * count,
        "set_per_process_memory_fraction": set_memory_fraction,
        "max_memory_reserved": lambda device=None: MEMORY.peak,
        "max_memory_allocated": lambda device=None: MEMORY.peak,
        "reset_peak_memory_stats": lambda device=None: None,
        "memory_summary": lambda *_, **__: "simulated GPU",
        "empty_cache": lambda: None,
        "_exchange_device": lambda index: GPU.index,
        "_maybe_exchange_device": lambda index: GPU.index,
        "Stream": type("Stream", (), {"__new__": lambda _: next(graphs.STREAMS)}),
        "current_stream": graphs.Stream,
        "stream": graphs.on_stream,
        "graph_pool_handle": graphs.PoolHandle,
        "CUDAGraph": graphs.Graph,
        "is_current_stream_capturing": lambda: GPU.capturing is not None,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False


def _patch_torch():
    def moved_after(make):
        """These copy to the device where no dispatch mode sees it."""

        def run(data, *args, device=None, **kwargs):
            made = make(data, *args, **kwargs)
            return made if device is None else made.to(device)

        return run

    @contextmanager
    def phase(name):
        before, GPU.phase = GPU.phase, name
        try:
            with record_function(name):
                yield
        finally:
            GPU.phase = before

    record_function = torch.profiler.record_function
    torch.profiler.record_function = phase
    torch.tensor, torch.as_tensor = moved_after(torch.tensor), moved_after(torch.as_tensor)
    torch.Tensor.new_tensor = lambda like, data: torch.tensor(
        data, dtype=like.dtype, device=like.device
    )
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.compile = lambda function, **_: function  # it cannot trace the simulated tensors
    F.scaled_dot_product_attention = attention.sdpa
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)


def _patch_nccl():
    """gloo carries the numbers."""
    init_process_group = dist.init_process_group

    def with_gloo(backend, device_id=None, **options):
        if interface := os.environ.get("NCCL_SOCKET_IFNAME"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        init_process_group("gloo", **options)

    dist.init_process_group = with_gloo


def _watch_steps():
    from seqtrain.train.trainer import Trainer

    train_step = Trainer.train_step

    @wraps(train_step)
    def watched(trainer, batches):
        cfg = vars(trainer.plan.settings)
        exchanges_rows = cfg["sparse_embed_grad"] and trainer.backend.world_size > 1
        may_wait = exchanges_rows or cfg["probe_layers"] is not None or not GPU.has_values
        with GPU.without_waits(None if may_wait else "a training step"):
            return train_step(trainer, batches)

    Trainer.train_step = watched


def _model_the_stopwatch():
    from tests.simulated_gpu import stopwatch  # It imports the Trainer, so torch is patched first.

    stopwatch.install()
