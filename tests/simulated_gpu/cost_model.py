"""What CUDA would launch for an operator, and what that would take on an H100 SXM, to about 25%.

fairseq's Python imports this too, so it needs nothing but torch.
"""

import math
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu import attention_tiles

MATMUL_FLOPS, FP32_MATMUL_FLOPS = 620e12, 48e12
ATTENTION_FLOPS = {"forward": 170e12, "backward": 120e12}
TORCHS_FP32_ATTENTION_SHARE = 1 / 6
"""It makes three products in TF32, each at half the speed. Our kernel uses no tensor cores."""
BANDWIDTH = 2.7e12
REDUCING_BANDWIDTH = 2e12
STRIDED_BANDWIDTH = 1.5e12
"""Also for operands of several formats or shapes."""
KERNEL_SECONDS = 2e-6
ROUND_TRIP_SECONDS = 1e-6
"""For a step of a loop that must wait for memory."""
SORTED_KEY_SECONDS = 5e-9

# The host's times are for a fast core.
LAUNCH_SECONDS = 4e-6
REPLAYED_KERNEL_SECONDS = 1e-6
OUR_LAYER_SECONDS = 13.5e-3 / 12
"""Python's time for a pass through one of our layers, unless it is replayed."""
OUR_BATCH_SECONDS = 0.7e-3
"""Python's time in any case. Flattening a batch takes 0.2 ms, and the rest is a guess."""
FAIRSEQS_KERNEL_SECONDS = {"pass": 6e-6, "update": 1.6e-6}
"""Python's time for each kernel. These are the least times of a tiny model on a CPU."""
CAPTURE_SECONDS, CAPTURED_KERNEL_SECONDS = 20e-3, 20e-6
"""These are guesses, for emptying the allocator's cache and for building the graph."""

_FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"),
    *("lift_fresh", "set_", "resize_", "record_stream", "_local_scalar_dense", "is_same_size"),
}
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_addmm_activation"}
_REDUCING = {
    *("sum", "cat", "native_layer_norm", "native_dropout", "native_dropout_backward"),
    *("_softmax", "_log_softmax", "_log_softmax_backward_data"),
    *("norm_forward", "norm_backward", "softmax_loss"),
}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_full"}


@dataclass(frozen=True)
class Cost:
    kernels: int = 0
    bytes: int = 0
    seconds: float = 0.0
    host_waits: int = 0
    useful_scores: int = 0
    scores: int = 0
    workspace: int = 0
    """These three are attention's."""

    def __add__(self, other):
        return Cost(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))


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


def our_host_seconds(batches, layers_in_python, counter):
    python = batches * (OUR_BATCH_SECONDS + layers_in_python * OUR_LAYER_SECONDS)
    return python + counter.launches * LAUNCH_SECONDS + counter.replayed * REPLAYED_KERNEL_SECONDS


def fairseqs_host_seconds(passes, update):
    python = FAIRSEQS_KERNEL_SECONDS
    launches = (passes.kernels + update.kernels) * LAUNCH_SECONDS
    return launches + passes.kernels * python["pass"] + update.kernels * python["update"]


def capture_seconds(layers, kernels):
    """The device is idle while Python runs a pass, and while the graph is built from it."""
    per_kernel = LAUNCH_SECONDS + CAPTURED_KERNEL_SECONDS
    return CAPTURE_SECONDS + layers * OUR_LAYER_SECONDS + kernels * per_kernel


def price_launch(launch, result):
    """Price an operator or a Triton kernel on the simulated GPU."""
    if launch.read is None:
        return price(launch.name, launch.args, launch.kwargs, result)
    size, given = size_of(launch.read) + size_of(launch.written), launch.kwargs
    if "attention" in launch.name:
        share = FP32_MATMUL_FLOPS / MATMUL_FLOPS if given["out"].dtype == torch.float32 else 1
        return _attention(
            launch.name, attention_tiles.of_our_kernel(launch.name, given), size, share
        )
    if launch.name == "add_rows":  # One program sums all occurrences of an id.
        counts = given["ids"].unique(return_counts=True)[1]
        size = size_of(given["grads"]) + 2 * len(counts) * size_of(given["sums"][0])
        steps = -(-int(counts.max()) // given["ROWS"])
        return moving(size, STRIDED_BANDWIDTH, at_least=2 * steps * ROUND_TRIP_SECONDS)
    return moving(size, REDUCING_BANDWIDTH if launch.name in _REDUCING else BANDWIDTH)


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
        names = [
            argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments
        ]
        work = attention_tiles.of_torchs_kernel(name, dict(zip(names, args, strict=False)) | kwargs)
        share = TORCHS_FP32_ATTENTION_SHARE if args[0].dtype == torch.float32 else 1
        return _attention(name, work, size, share)
    if name == "sort" and args[0].shape[-1] <= 4096:  # One block sorts these, after two copies.
        return moving(size, kernels=3, at_least=args[0].shape[-1] * SORTED_KEY_SECONDS)
    if name == "sort":  # Each pass of a radix sort takes eight bits of the keys.
        return moving(4 * size, kernels=2 + 2 * args[0].element_size())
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


def _attention(name, work, size, share_of_speed):
    speed = share_of_speed * ATTENTION_FLOPS["backward" if "backward" in name else "forward"]
    cost = moving(size + work.workspace, STRIDED_BANDWIDTH, work.kernels, work.flop / speed)
    return cost + Cost(
        useful_scores=work.useful_scores, scores=work.scores, workspace=work.workspace
    )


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
