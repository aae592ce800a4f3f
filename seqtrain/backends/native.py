"""The CPU and CUDA devices, in eager PyTorch."""

from collections.abc import Callable, Sequence
from typing import cast

import torch

from seqtrain.backends.base import ProcessGroup, Step
from seqtrain.backends.cuda_graphs import CudaGraphs
from seqtrain.backends.data_parallel import DataParallel, ZeroDataParallel
from seqtrain.config.devices import DeviceOptions, DistributedOptions, SpeedOptions
from seqtrain.data.batch import Batch
from seqtrain.errors import InputError
from seqtrain.model.transformer import Transformer
from seqtrain.ops.cpu.c_ops import COps
from seqtrain.ops.cpu.hardware import has_fast_bf16, keep_freed_memory
from seqtrain.ops.cpu.torch_ops import TorchCpuOps
from seqtrain.ops.eager import CudaOps
from seqtrain.ops.reference import Ops
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import Precision


class NativeBackend:
    traces = False

    def __init__(self, device: torch.device, group: ProcessGroup, options: DeviceOptions) -> None:
        self.name, self.device, self.group = device.type, device, group
        self.world_size, self.ranks = group.size, range(group.rank, group.rank + 1)
        self._speed = SpeedOptions()
        self._compilations: Callable[[], int | None] = lambda: None
        self.ops: Ops
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.set_float32_matmul_precision(options.matmul_precision)
            self.ops = CudaOps(options.portable_attention_dropout)
        else:
            self.ops = TorchCpuOps() if options.no_c_kernels else COps()

    def fastest_precision(self) -> str:
        if self.device.type == "cpu":
            return "bf16" if has_fast_bf16() else "fp32"
        generation = torch.cuda.get_device_capability(self.device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"

    def configure(self, options: SpeedOptions, *, recomputes: bool) -> None:
        if options.cuda_graphs and self.device.type != "cuda":
            raise InputError(
                "--cuda-graphs needs a GPU, but this job is on the CPU.", "Leave it out."
            )
        self._speed = options
        if self.device.type == "cpu":
            keep_freed_memory()
            if options.compile:
                self.ops = TorchCpuOps()
        if recomputes:  # a layer must drop the same elements the second time
            self.ops.portable_attention_dropout = True
        if options.compile:
            from seqtrain.ops.compiled import CompiledOps  # takes a second

            self.ops = CompiledOps(self.ops)
            self._compilations = self.ops.compilations

    def prepare(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        model.bind(self.ops)
        if self._speed.compile:
            from seqtrain.ops.compiled import compile_for_training

            for layer in (*model.encoder.layers, *model.decoder.layers):
                compile_for_training(layer)
        return self._parameters(model, precision, num_sums)

    def _parameters(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        return Parameters(model, precision, self.device, num_sums)

    def capture(self, step: Step) -> Step:
        return cast(Step, CudaGraphs(step)) if self._speed.cuda_graphs else step

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        (batch,) = batches
        if self.device.type == "cpu":
            return batch
        return batch.map(lambda tensor: tensor.pin_memory().to(self.device, non_blocking=True))

    def mark_step(self) -> None:
        """Eager operations have started already."""

    def compilations(self) -> int | None:
        return self._compilations()

    def debug_report(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.memory_summary(self.device, abbreviated=True)
        return torch.__config__.parallel_info()


class DistributedBackend(NativeBackend):
    """One of several workers, on the CPU or on a GPU of its own."""

    def __init__(
        self, device: torch.device, group: ProcessGroup, options: DistributedOptions
    ) -> None:
        super().__init__(device, group, options)
        self._options = options
        self._fastest = set(group.gather(super().fastest_precision()))

    def fastest_precision(self) -> str:
        """One format for all, also on unlike hardware."""
        return min(self._fastest) if len(self._fastest) == 1 else "fp32"

    def _parameters(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        options, device = self._options, self.device
        self.group.gather(None)  # this barrier has no deadline for a slow worker; a collective has
        if options.fully_sharded:
            from seqtrain.backends.fsdp import FullySharded  # takes a second or more

            reshards = not options.no_reshard_after_forward
            return FullySharded(model, precision, device, num_sums, reshards=reshards)
        bucket_bytes = options.bucket_cap_mb * 2**20
        if options.zero_sharding == "os":
            return ZeroDataParallel(model, precision, device, num_sums, bucket_bytes, self.group)
        return DataParallel(model, precision, device, num_sums, bucket_bytes)
