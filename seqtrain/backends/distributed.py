"""One of several workers, on the CPU or on a GPU of its own."""

import torch

from seqtrain.backends.base import ProcessGroup
from seqtrain.backends.data_parallel import SummedWeights, ZeroWeights
from seqtrain.backends.native import NativeBackend
from seqtrain.config.devices import DistributedOptions
from seqtrain.model.transformer import Transformer
from seqtrain.optim.precision import Precision
from seqtrain.optim.weights import Weights


class DistributedBackend(NativeBackend):
    def __init__(
        self, device: torch.device, group: ProcessGroup, options: DistributedOptions
    ) -> None:
        super().__init__(device, group, options)
        self._options = options
        self._fastest = set(group.gather(super().fastest_precision()))

    def fastest_precision(self) -> str:
        """One format for all, also on unlike hardware."""
        return min(self._fastest) if len(self._fastest) == 1 else "fp32"

    def hold(self, model: Transformer, precision: Precision) -> Weights:
        options = self._options
        self.group.gather(None)  # a meeting has no deadline for a slow worker; a collective has
        if options.fully_sharded:
            # Importing FSDP2 takes a second or more.
            from seqtrain.backends.fsdp import ShardedWeights

            reshards = not options.no_reshard_after_forward
            return ShardedWeights(model, precision, self.device, reshards)
        bucket_bytes = options.bucket_cap_mb * 2**20
        if options.zero_sharding == "os":
            return ZeroWeights(model, precision, self.device, bucket_bytes, self.group)
        return SummedWeights(model, precision, self.device, bucket_bytes)
