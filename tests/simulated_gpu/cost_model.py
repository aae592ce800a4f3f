"""What CUDA would launch for an operator, and what that would take on an H100 SXM, to about 25%.

fairseq's Python imports this too, so it needs nothing but torch.
"""

import math
from dataclasses import astuple, dataclass
from itertools import pairwise

import torch
from torch.utils._pytree import tree_leaves

MATMUL_FLOPS, FP32_MATMUL_FLOPS = 620e12, 48e12
ATTENTION_FLOPS = {"forward": 170e12, "backward": 120e12}
ATTENTION_TILE = 64
BANDWIDTH = 2.7e12
REDUCING_BANDWIDTH = 2e12
STRIDED_BANDWIDTH = 1.5e12
"""Also for operands of several formats or shapes."""
KERNEL_SECONDS = 2e-6
LAUNCH_SECONDS = 4e-6
PYTHON_SECONDS = 13.5e-3
"""On the host, for a pass through Transformer big."""

_FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"),
    *("lift_fresh", "set_", "resize_", "record_stream", "_local_scalar_dense", "is_same_size"),
}
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_addmm_activation"}
_REDUCING = {
    *("sum", "cat", "native_layer_norm", "native_dropout", "native_dropout_backward"),
    *("_softmax", "_log_softmax", "_log_softmax_backward_data"),
}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_full"}


@dataclass(frozen=True)
class Cost:
    kernels: int = 0
    bytes: int = 0
    seconds: float = 0.0

    def __add__(self, other):
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))


def size_of(*values):
    """In bytes. An element that a stride of 0 repeats counts once."""
    total = 0
    for tensor in _tensors(values):
        axes = list(zip(tensor.shape, tensor.stride(), strict=True))
        distinct = math.prod(size for size, stride in axes if stride)
        span = 1 + sum((size - 1) * stride for size, stride in axes)
        total += min(distinct, span) * tensor.element_size() if distinct else 0
    return total


def moving(size, bandwidth=BANDWIDTH, kernels=1, at_least=0.0):
    return Cost(kernels, size, max(size / bandwidth, at_least) + kernels * KERNEL_SECONDS)


def price(name, args, kwargs, result):
    operands = _tensors((args, kwargs))
    size = size_of(operands, result)
    if name in _FREE:
        return Cost()
    if name == "memcpy":
        return moving(0)
    if name in _MATMULS:
        left, right = _tensors(args)[-2:]
        speed = FP32_MATMUL_FLOPS if left.dtype == torch.float32 else MATMUL_FLOPS
        return moving(size, at_least=2 * left.numel() * right.shape[-1] / speed)
    if "attention" in name:
        return _attention(name, args, size)
    if name.startswith("_foreach_") or name == "_fused_adamw_":
        return _foreach(name, args)
    if name in _FILLS:
        return moving(size_of(result))
    if name in ("embedding", "gather"):
        return moving(2 * size_of(result))
    if name == "index_select":
        return moving(size_of(result), STRIDED_BANDWIDTH / 2)
    if name == "embedding_dense_backward":
        return moving(size_of(result) + 2 * size_of(args[0]), kernels=10)
    if name == "native_layer_norm_backward":
        return moving(size + 2 * size_of(args[0]), REDUCING_BANDWIDTH, kernels=2)
    if name in _REDUCING:
        return moving(size, REDUCING_BANDWIDTH)

    if name in ("copy_", "zero_", "fill_"):
        size -= size_of(args[0])
    elif "out" in kwargs:
        size -= size_of(kwargs["out"])
    elif name in ("scatter_add_", "scatter_", "index_add_"):
        size = 3 * size_of(args[3 if name == "index_add_" else 2])
    arrays = [tensor for tensor in _tensors((operands, result)) if tensor.dim()]
    is_plain = len({(t.dtype, t.shape) for t in arrays}) <= 1 and all(
        t.is_contiguous() for t in arrays
    )
    kernels = -(-len(args[0]) // 128) if name == "stack" else 1
    return moving(size, BANDWIDTH if is_plain else STRIDED_BANDWIDTH, kernels)


def _attention(name, args, size):
    direction = "backward" if "backward" in name else "forward"
    query, key = args[1:3] if direction == "backward" else args[:2]
    if "flash" in name:  # [N, H, Dh], with each sentence's start on both sides
        starts = [tensor.tolist() for tensor in _tensors(args) if tensor.dtype == torch.int32]
        lengths = [[stop - start for start, stop in pairwise(side)] for side in starts]
    else:  # [B, H, L, Dh]
        lengths = [[x.shape[2]] * len(x) for x in (query, key)]
    tiles = sum(
        -(-t // ATTENTION_TILE) * -(-s // ATTENTION_TILE) for t, s in zip(*lengths, strict=True)
    )
    products, kernels = (10, 3) if direction == "backward" else (4, 1)
    flop = products * tiles * ATTENTION_TILE**2 * query.shape[1] * query.shape[-1]
    return moving(size, STRIDED_BANDWIDTH, kernels, flop / ATTENTION_FLOPS[direction])


def _foreach(name, args):
    """One kernel takes many tensors, but only if the lists agree in formats and shapes."""
    lists = [each for each in args if isinstance(each, list | tuple) and _tensors(each)]
    if name == "_fused_adamw_":
        return moving(7 * size_of(args[0]), kernels=_foreach_kernels(args[0], 4))
    size = size_of(lists) + (0 if name in ("_foreach_norm", "_foreach_copy_") else size_of(args[0]))
    agree = len({tensor.dtype for tensor in _tensors(lists)}) == 1 and all(
        len({(tensor.shape, tensor.stride()) for tensor in group}) == 1
        for group in zip(*lists, strict=True)
    )
    if not agree:
        return moving(size, STRIDED_BANDWIDTH, kernels=len(args[0]))
    return moving(size, kernels=_foreach_kernels(args[0], len(lists)) + 2 * ("norm" in name))


def _foreach_kernels(tensors, lists):
    """A kernel's arguments have room for so many tensors, and for 320 blocks of 65,536 elements."""
    most_tensors, kernels, held, blocks = (110, 64, 48, 36, 30)[lists - 1], 0, 0, 0
    for tensor in tensors:
        held, left = held + 1, -(-tensor.numel() // 65536)
        while left:
            taken = min(left, 320 - blocks)
            blocks, left = blocks + taken, left - taken
            if blocks == 320 or (not left and held == most_tensors):
                kernels, blocks, held = kernels + 1, 0, int(left > 0)
    return kernels + (blocks > 0)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
