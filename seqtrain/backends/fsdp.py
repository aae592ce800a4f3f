"""--ddp-backend fully_sharded: FSDP2 keeps a shard of every parameter's rows on each worker.

The fp32 shards are the master weights. A layer is gathered in the model's dtype just before it
runs. Its gradient is reduce-scattered in fp32 after every batch, so no worker keeps all of it.
--no-reshard-after-forward uses more memory, and sends the gradient only once per update.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from seqtrain.backends.data_parallel import all_gather_rows
from seqtrain.model.transformer import Transformer
from seqtrain.optim.master import MasterParameter, State
from seqtrain.optim.parameters import Parameters, cpu_copy
from seqtrain.optim.precision import Precision


class ShardedParameter(MasterParameter):
    """`weight` has the whole shape, while `master` and `grad` hold only this worker's rows."""

    def __init__(self, name: str, weight: Tensor) -> None:
        super().__init__(name, weight, _local_shard(weight))

    def refresh(self) -> None:
        # FSDP2 may move the shard in its first forward pass, and allocates each gradient again.
        self.master = _local_shard(self.weight)
        self.grad = self._zeros() if self.weight.grad is None else _local_shard(self.weight.grad)

    def zero_grad(self) -> None:
        self.grad = self.grad.new_zeros(0)

    def model_weight(self) -> Tensor:
        return _local_shard(self.weight)

    def set_weight(self, value: Tensor) -> None:
        self.model_weight().copy_(value)


class FullySharded(Parameters):
    exchanges_in_backward = exchanges_in_update = True

    def __init__(
        self,
        model: Transformer,
        precision: Precision,
        device: torch.device,
        num_sums: int,
        *,
        reshards: bool,
        sends_bf16: bool,
    ) -> None:
        self._reshards = reshards
        self._reduce_dtype = torch.bfloat16 if sends_bf16 else torch.float32
        self._rows = {name: len(parameter) for name, parameter in model.named_parameters()}
        # The copy shares the operations and the vocabulary, and its parameters are empty.
        memo: dict[int, object] = {id(part): part for part in (model.ops, model.vocabulary)}
        for parameter in model.parameters():
            memo[id(parameter)] = nn.Parameter(torch.empty(0), requires_grad=False)
        self._unsharded = copy.deepcopy(model, memo).to(device)
        super().__init__(model, precision, device, num_sums)

    def _move_to_device(self) -> list[MasterParameter]:
        model = self.model
        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(
            self.precision.dtype, reduce_dtype=self._reduce_dtype, cast_forward_inputs=False
        )
        # The root keeps the embeddings, which the backward pass needs first and last.
        for module in (*model.encoder.layers, *model.decoder.layers, model):
            reshards = self._reshards and module is not model
            unit = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
            unit.set_gradient_divide_factor(1.0)  # The trainer divides by the update's tokens.
            unit.set_force_sum_reduction_for_comms(True)
        self._shards = dict(model.named_parameters())
        return [ShardedParameter(name, p) for name, p in self._shards.items() if p.requires_grad]

    def _flatten(self, buffer_bytes: float) -> list[MasterParameter]:
        return self.trained  # FSDP2 lays out its own memory.

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        # The warm-up has no last batch, but it leaves only the gradient of padding, which is zero.
        cast(FSDPModule, self.model).set_requires_gradient_sync(is_last or self._reshards)
        super().backward(loss, is_last=is_last)

    def start_over(self) -> bool:
        return False

    def all_reduce(self) -> None:
        dist.all_reduce(self.sums)
        for parameter in self.trained:
            cast(ShardedParameter, parameter).refresh()

    def norms(self, tensors: Sequence[Tensor], order: int) -> Tensor:
        powers = super().norms(tensors, order) ** order
        dist.all_reduce(powers)
        return powers ** (1 / order)

    def _place(self, whole: Tensor) -> Tensor:
        rows = _shard_rows(len(whole))
        return super()._place(whole[dist.get_rank() * rows :][:rows])

    def gather(self, states: Mapping[str, State]) -> dict[str, State]:
        def gather_tensor(name: str, shard: Tensor) -> Tensor:
            whole = _join_rows(shard, self._rows[name])
            return cpu_copy(whole) if dist.get_rank() == 0 else torch.empty(0)

        return {
            name: {kind: gather_tensor(name, tensor) for kind, tensor in state.items()}
            for name, state in states.items()
        }

    @contextmanager
    def whole_model(self) -> Iterator[Transformer]:
        """Yield an unsharded copy, because workers run different numbers of batches through it."""
        try:
            for name, parameter in self._unsharded.named_parameters():
                shard = _local_shard(self._shards[name]).to(self.precision.dtype)
                parameter.data = _join_rows(shard, self._rows[name])
            yield self._unsharded
        finally:
            for parameter in self._unsharded.parameters():
                parameter.data = parameter.new_empty(0)


def _local_shard(sharded: Tensor) -> Tensor:
    assert isinstance(sharded, DTensor)
    with torch.no_grad():
        return sharded.to_local().detach()


def _shard_rows(rows: int) -> int:
    """Return the rows per worker, as torch.chunk splits them. The last may get fewer, or none."""
    return -(-rows // dist.get_world_size())


def _join_rows(shard: Tensor, rows: int) -> Tensor:
    return torch.cat(all_gather_rows(shard, _shard_rows(rows)))[:rows]
