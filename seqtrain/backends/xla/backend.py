"""The backend of one XLA replica."""

from collections.abc import Sequence

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch import Tensor

from seqtrain.backends.base import Pass, ProcessGroup
from seqtrain.backends.xla import runtime
from seqtrain.backends.xla.weights import ReplicaWeights
from seqtrain.config.devices import SpeedOptions
from seqtrain.data.batch import Batch, Side
from seqtrain.model.transformer import Transformer
from seqtrain.ops.reference import Ops
from seqtrain.ops.xla import XlaOps
from seqtrain.optim.precision import Precision
from seqtrain.optim.weights import Weights


class ReplicaBackend:
    name = "xla"
    traces = True

    def __init__(self, group: ProcessGroup) -> None:
        self.device, self.group = torch_xla.device(), group
        self.world_size, self.ranks = group.size, range(group.rank, group.rank + 1)
        self.ops: Ops = XlaOps()

    def fastest_precision(self) -> str:
        return "fp32" if runtime.on_cpu_device() else "bf16"

    def hold(self, model: Transformer, precision: Precision) -> Weights:
        return ReplicaWeights(model, precision, self.device, self.group)

    def speed_up(self, options: SpeedOptions) -> None:
        """The settings have refused all of it already."""

    def repeated(self, add_gradient: Pass) -> Pass:
        return add_gradient

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        (batch,) = batches
        return self._send(batch)

    def _send(self, batch: Batch, sharding: object = None) -> Batch:
        """One call, which does not wait for the device: the batch travels while the last runs."""
        tensors: list[Tensor] = xm.send_cpu_data_to_device(
            [*batch.source, *batch.target, batch.labels], self.device, sharding
        )
        fields = len(Side._fields)
        return Batch(Side(*tensors[:fields]), Side(*tensors[fields:-1]), tensors[-1])

    def launch(self) -> None:
        runtime.launch()

    def compilations(self) -> int | None:
        return runtime.compilations()

    def debug_report(self) -> str:
        return str(metrics.metrics_report())
