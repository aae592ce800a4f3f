"""The CPU and CUDA devices, in eager PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch

from seqtrain.backends import cuda
from seqtrain.backends.base import ProcessGroup, Step
from seqtrain.backends.cuda_graphs import CudaGraphs, check_graphs
from seqtrain.backends.data_parallel import DataParallel, ZeroDataParallel
from seqtrain.backends.threads import ThreadParallel, suits_two_threads
from seqtrain.config.devices import DeviceOptions, DistributedOptions
from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch
from seqtrain.data.flat import flatten
from seqtrain.errors import InputError
from seqtrain.model.transformer import Transformer
from seqtrain.ops.cpu.c_ops import COps
from seqtrain.ops.cpu.hardware import has_fast_bf16, keep_freed_memory, keep_to_cpu_limit
from seqtrain.ops.cpu.torch_ops import TorchCpuOps
from seqtrain.ops.cuda.torch_ops import CudaOps
from seqtrain.ops.fast_forms import FastForms
from seqtrain.ops.reference import Ops
from seqtrain.optim.parameters import GPU_BUFFER_BYTES, Parameters
from seqtrain.optim.precision import Precision


class NativeBackend:
    traces = False

    def __init__(self, device: torch.device, group: ProcessGroup, options: DeviceOptions) -> None:
        self.name, self.device, self.group = device.type, device, group
        self.world_size, self.ranks = group.size, range(group.rank, group.rank + 1)
        self._cfg: TrainConfig | None = None
        self._compilations: Callable[[], int | None] = lambda: None
        self._captures = False
        keep_to_cpu_limit()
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
        generation = cuda.generation(self.device)
        return "bf16" if generation >= cuda.AMPERE else "fp16" if generation == 7 else "fp32"

    def configure(self, cfg: TrainConfig) -> None:
        if cfg.speed.cuda_graphs and self.device.type != "cuda":
            raise InputError(
                "--cuda-graphs needs a GPU, but this job is on the CPU.", "Leave it out."
            )
        self._cfg = cfg
        if self.device.type == "cpu":
            keep_freed_memory()
            if cfg.speed.compile:
                self.ops = TorchCpuOps()
        if cfg.model.checkpoint_activations:  # a layer must drop the same elements the second time
            self.ops.portable_attention_dropout = True

    def prepare(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        cfg = self._cfg
        assert cfg is not None
        if cfg.speed.compile:
            from seqtrain.ops.compiled import CompiledOps, compile_for_training  # takes a second

            self.ops = CompiledOps(self.ops)
            self._compilations = self.ops.compilations
            for layer in (*model.encoder.layers, *model.decoder.layers):
                compile_for_training(layer)
        if self.device.type == "cuda":
            self._prepare_gpu(cfg, model, precision)
        params = self._parameters(model.bind(self.ops), precision, num_sums)
        if self._captures and cfg.speed.cuda_graphs:
            params.exchanges_in_backward = False
        return params

    def _prepare_gpu(self, cfg: TrainConfig, model: Transformer, precision: Precision) -> None:
        cuda.warn_of_slow_precision(self.device, precision)
        forms = FastForms(self.group.gather)
        if not (cfg.speed.compile or cfg.speed.no_gpu_kernels):
            self.ops = cuda.checked_ops(
                model,
                precision,
                self.device,
                forms,
                portable_attention_dropout=self.ops.portable_attention_dropout,
                rdrop=bool(cfg.criterion.rdrop_alpha),
            )
        self.ops.fast_forms = forms
        if cuda.wants_graphs(cfg):
            self._captures = forms.admit("graphs", partial(check_graphs, self.device))
        cuda.require_sound_context(self.device)

    def _parameters(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        if self.device.type == "cuda":
            return Parameters(model, precision, self.device, num_sums, GPU_BUFFER_BYTES)
        assert self._cfg is not None
        if not suits_two_threads(self._cfg, model):
            return Parameters(model, precision, self.device, num_sums)
        decodes = self._cfg.validation.eval_bleu
        return ThreadParallel(model, precision, self.device, num_sums, validation_decodes=decodes)

    def capture(self, step: Step) -> Step:
        if not self._captures:
            return step
        return cast(Step, CudaGraphs(step, compiles_shapes=self.compilations() is not None))

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        (batch,) = batches
        if self.device.type == "cpu":
            return batch
        if "attention" in self.ops.fast_forms:
            batch = flatten(batch, few_sizes=self._captures)
        return cuda.to_device(batch, self.device)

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
        sends_bf16 = options.bf16_gradient_exchange
        if options.fully_sharded:
            from seqtrain.backends.fsdp import FullySharded  # takes a second or more

            reshards = not options.no_reshard_after_forward
            return FullySharded(
                model, precision, device, num_sums, reshards=reshards, sends_bf16=sends_bf16
            )
        bucket_bytes = options.bucket_cap_mb * 2**20
        if options.zero_sharding == "os":
            return ZeroDataParallel(
                model, precision, device, num_sums, bucket_bytes, self.group, sends_bf16=sends_bf16
            )
        return DataParallel(model, precision, device, num_sums, bucket_bytes, sends_bf16=sends_bf16)
