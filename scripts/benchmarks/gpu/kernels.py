"""Times attention and the loss, forward and backward. The arguments are sentences and types."""

import sys
import time
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from seqtrain.backends.cuda_graphs import CudaGraphs
from seqtrain.data.batch import Batch, Side, source_side
from seqtrain.data.flat import flatten
from seqtrain.ops.cuda.torch_ops import AMPERE, FLASH, MEMORY_EFFICIENT, SENTENCES
from seqtrain.ops.cuda.triton_ops import TritonOps
from seqtrain.ops.dropout import PATTERN_SIZE, DropoutMask
from seqtrain.ops.fused_kernels import FusedKernels
from seqtrain.ops.loss import linear_cross_entropy
from seqtrain.ops.mask import AttentionMask
from seqtrain.parity.generated import wmt_like_lengths

_GPU = torch.device("cuda", 0)
_HEADS, _WIDTH, _MEAN_LENGTH = 16, 1024, 29
_WARM_UP_CALLS, _TIMED_SECONDS = 3, 0.2


def _report(name: str, function: Callable[[], Tensor], *variables: Tensor) -> None:
    """The calls are replays of a graph, so the host's time does not count."""

    def step(_: Tensor) -> None:
        out = function()
        torch.autograd.grad(out, variables, out.detach())

    replay, unused = CudaGraphs(step), torch.zeros(1, device=_GPU)
    for _ in range(_WARM_UP_CALLS):
        replay(unused)
    calls, seconds = 1, 0.0
    while seconds < _TIMED_SECONDS:
        torch.cuda.synchronize()
        calls, began = 2 * calls, time.perf_counter()
        for _ in range(calls):
            replay(unused)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
    print(f"{name}: {seconds / calls * 1e3:.3f} ms")


def _variable(*shape: int) -> Tensor:
    return (torch.randn(shape, device=_GPU) / 8).half().requires_grad_()


def _attention(ops: TritonOps, name: str, side: Side, rate: float = 0.0) -> None:
    side = tree_map_only(Tensor, lambda tensor: tensor.to(_GPU), side)
    x, mask = _variable(*side.tokens.shape, 3 * _WIDTH), AttentionMask.same_sentence(side, side)
    offsets = torch.randint(PATTERN_SIZE, side.tokens.shape).int().to(_GPU)
    dropout = DropoutMask(offsets, rate) if rate else None
    _report(name, lambda: ops.attention([x], _HEADS, mask, dropout), x)


def _loss(ops: TritonOps, name: str, tokens: int, types: int) -> None:
    hidden, weight = _variable(tokens, _WIDTH), _variable(types, _WIDTH)
    labels, mask = torch.randint(types, (tokens,)).to(_GPU), torch.ones(tokens, device=_GPU)
    _report(
        name, lambda: linear_cross_entropy(hidden, weight, labels, mask, ops)[0], hidden, weight
    )


def main(sentences: int, types: int) -> None:
    is_ampere = torch.cuda.get_device_capability(_GPU)[0] >= AMPERE
    ops = TritonOps(torch.float16, has_tensor_cores=is_ampere)
    ops.fused_kernels = FusedKernels()
    ops.fused_kernels.outcomes |= {"loss": True, "linear": True}
    tokens = sentences * _MEAN_LENGTH
    _loss(ops, f"loss of {tokens} tokens and {types} types", tokens, types)
    with mock.patch.object(ops, "vocabulary_padding", return_value=0):
        _loss(ops, "the same without padding the vocabulary", tokens, types)

    batches = {"equal": [_MEAN_LENGTH] * sentences, "mixed": wmt_like_lengths(sentences)[0]}
    for kind, lengths in batches.items():
        side = source_side([[4] * length for length in lengths], pad=1)
        flat = flatten(Batch(side, side, side.tokens), few_sizes=False).source
        batch = f"{sentences} {kind} lengths"
        _attention(ops, f"padded attention, as in fairseq, {batch}", side)
        for kernel in (MEMORY_EFFICIENT, *[FLASH] * is_ampere, SENTENCES):
            ops.fused_kernels.chosen["attention"] = kernel
            _attention(ops, f"{kernel} attention, {batch}", flat)
        _attention(ops, f"{SENTENCES} attention with dropout, {batch}", flat, rate=0.1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
