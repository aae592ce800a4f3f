"""What the CPU backend and the CUDA backend share: eager PyTorch and torch.distributed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from seqtrain.backends.base import ProcessGroup, SearchGraphs
from seqtrain.backends.data_parallel import DataParallel, ZeroDataParallel
from seqtrain.config.train import TrainConfig
from seqtrain.model.transformer import Transformer
from seqtrain.ops.cpu.hardware import keep_to_cpu_limit
from seqtrain.ops.reference import Ops
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import Precision


class EagerBackend(ABC):
    traces = False
    _cfg: TrainConfig

    def __init__(self, device: torch.device, group: ProcessGroup, ops: Ops, fastest: str) -> None:
        """`fastest` is this worker's fastest precision. Workers that differ in it all use fp32."""
        self.name, self.device, self.group, self.ops = device.type, device, group, ops
        self.world_size, self.ranks = group.size, range(group.rank, group.rank + 1)
        self._fastest = fastest if set(group.gather(fastest)) == {fastest} else "fp32"
        self._compilations: Callable[[], int | None] = lambda: None
        keep_to_cpu_limit()

    def fastest_precision(self) -> str:
        return self._fastest

    def configure(self, cfg: TrainConfig) -> None:
        self._cfg = cfg

    def search_graphs(self, owner: object) -> AbstractContextManager[SearchGraphs | None]:
        return nullcontext()

    def release_graphs(self) -> None:  # noqa: B027
        """Do nothing, unless a subclass has graphs."""

    def mark_step(self) -> None:  # noqa: B027
        """Do nothing, as eager operations have already started."""

    def compilations(self) -> int | None:
        return self._compilations()

    def _compile(self, model: Transformer) -> None:
        from seqtrain.ops.compiled import CompiledOps, compile_for_training  # a slow import

        self.ops = CompiledOps(self.ops)
        self._compilations = self.ops.compilations
        for layer in (*model.encoder.layers, *model.decoder.layers):
            compile_for_training(layer)

    @abstractmethod
    def _single_worker_parameters(
        self, model: Transformer, precision: Precision, num_sums: int
    ) -> Parameters: ...

    def _parameters(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        """Bind the model to this backend's operations, and choose the kind of data parallelism."""
        model.bind(self.ops)
        if self.group.size == 1:
            return self._single_worker_parameters(model, precision, num_sums)
        # Wait for slow workers here, because this barrier has no deadline and a collective has one.
        self.group.gather(None)
        options, common = self._cfg.distributed, (model, precision, self.device, num_sums)
        sends_bf16, bucket_bytes = options.bf16_gradient_exchange, options.bucket_cap_mb * 2**20
        if options.fully_sharded:
            from seqtrain.backends.fsdp import FullySharded  # a slow import

            reshards = not options.no_reshard_after_forward
            return FullySharded(*common, reshards=reshards, sends_bf16=sends_bf16)
        if options.zero_sharding == "os":
            return ZeroDataParallel(*common, bucket_bytes, self.group, sends_bf16=sends_bf16)
        return DataParallel(*common, bucket_bytes, sends_bf16=sends_bf16)
