"""The CPU or one CUDA device, in eager PyTorch."""

from collections.abc import Sequence

import torch

from seqtrain.backends.base import Pass, ProcessGroup
from seqtrain.backends.cuda_graphs import Replayed
from seqtrain.config.devices import DeviceOptions, SpeedOptions
from seqtrain.data.batch import Batch
from seqtrain.errors import InputError
from seqtrain.model.transformer import Transformer
from seqtrain.ops.cpu.c_ops import COps
from seqtrain.ops.cpu.hardware import has_fast_bf16, keep_freed_memory
from seqtrain.ops.cpu.torch_ops import TorchCpuOps
from seqtrain.ops.eager import CudaOps
from seqtrain.ops.reference import Ops
from seqtrain.optim.precision import Precision
from seqtrain.optim.weights import Weights


class NativeBackend:
    traces = False

    def __init__(self, device: torch.device, group: ProcessGroup, options: DeviceOptions) -> None:
        self.name, self.device, self.group = device.type, device, group
        self.world_size, self.ranks = group.size, range(group.rank, group.rank + 1)
        self._replays = False
        self.ops: Ops
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.set_float32_matmul_precision(options.matmul_precision)
            self.ops = CudaOps(options.portable_attention_dropout)
        else:
            self.ops = COps()

    def fastest_precision(self) -> str:
        if self.device.type == "cpu":
            return "bf16" if has_fast_bf16() else "fp32"
        generation = torch.cuda.get_device_capability(self.device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"

    def hold(self, model: Transformer, precision: Precision) -> Weights:
        return Weights(model, precision, self.device)

    def speed_up(self, options: SpeedOptions) -> None:
        if options.cuda_graphs and self.device.type != "cuda":
            raise InputError(
                "--cuda-graphs needs a GPU, but this job is on the CPU.", "Leave it out."
            )
        if self.device.type == "cpu":
            keep_freed_memory()
            if options.no_c_kernels or options.compile:
                self.ops = TorchCpuOps()
        if options.compile:
            from seqtrain.ops.compiled import CompiledOps  # takes a second

            self.ops = CompiledOps(self.ops)
        self._replays = options.cuda_graphs

    def repeated(self, add_gradient: Pass) -> Pass:
        return Replayed(add_gradient) if self._replays else add_gradient

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        (batch,) = batches
        if self.device.type == "cpu":
            return batch
        return batch.map(lambda tensor: tensor.pin_memory().to(self.device, non_blocking=True))

    def launch(self) -> None:
        """Eager operations have started already."""

    def compilations(self) -> int | None:
        return self.ops.compilations()

    def debug_report(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.memory_summary(self.device, abbreviated=True)
        return torch.__config__.parallel_info()
