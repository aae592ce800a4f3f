"""CUDA's attention operators, which have no CPU kernel: their limits, and plain formulas."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.simulated_gpu.device import CUDA_ONLY, GPU, BrokenRule, OnDevice, aten

_torch_sdpa = F.scaled_dot_product_attention


def sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False):
    """torch's choice of a kernel under a mask, given that cuDNN's must not be one."""
    if not isinstance(query, OnDevice):
        return _torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal)
    if is_causal:
        raise NotImplementedError("the simulated GPU takes causality only as a mask")
    if attn_mask is None:
        attn_mask = query.new_zeros(1, 1, 1, key.shape[2])
    if torch.backends.cuda.cudnn_sdp_enabled():
        raise BrokenRule("attention may go to cuDNN, which builds a plan for every shape")
    return memory_efficient_sdpa(query, key, value, attn_mask, dropout_p)


def memory_efficient_sdpa(query, key, value, mask, dropout_p):
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value, mask = (tensor.to(dtype) for tensor in (query, key, value, mask))
    if mask.dtype != query.dtype:
        raise BrokenRule(f"a {mask.dtype} mask for {query.dtype} attention")
    if any(stride % 8 for stride in mask.stride()[:-1]):
        mask = F.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
    mask = mask.expand(*query.shape[:3], key.shape[2])
    operator = aten._scaled_dot_product_efficient_attention
    return operator(query, key, value, mask, query.requires_grad, dropout_p)[0]


def _seed(dropout):
    return torch.randint(2**62, ()) if dropout else torch.tensor(0)


def _weights(query, key, bias, dropout, seed):
    """Before dropout, and what dropout multiplies them by. Axes end in [L, Dh]."""
    weights = (query.float() @ key.float().mT / math.sqrt(query.shape[-1]) + bias).softmax(-1)
    if not dropout:
        return weights, 1.0
    draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
    return weights, (draws >= dropout) / (1 - dropout)


def _forward(query, key, value, *how):
    weights, kept = _weights(query, key, *how)
    return ((weights * kept) @ value.float()).to(query.dtype)


def _backward(grad, query, key, value, *how):
    weights, kept = _weights(query, key, *how)
    pull = grad.float() @ value.float().mT * kept
    scores = weights * (pull - (pull * weights).sum(-1, keepdim=True)) / math.sqrt(query.shape[-1])
    grads = scores @ key.float(), scores.mT @ query.float(), (weights * kept).mT @ grad.float()
    return [each.to(query.dtype) for each in grads]


def _efficient_forward(query, key, value, bias, keeps_statistics, dropout=0.0):
    seed = _seed(dropout)
    out = _forward(query, key, value, bias, dropout, seed)
    return out.transpose(1, 2).contiguous().transpose(1, 2), torch.zeros(0), seed, torch.tensor(0)


def _efficient_backward(grad, query, key, value, bias, out, statistics, seed, offset, dropout, *_):
    return *_backward(grad, query, key, value, bias, dropout, seed), None


def _sentences(query, key, query_starts, key_starts, longest_query, longest_key, is_causal):
    """Each sentence's slots on both sides, and its mask."""
    if GPU.capability < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if query.element_size() != 2 or query.shape[-1] % 8 or query.shape[-1] > 256:
        raise RuntimeError(f"FlashAttention cannot take {query.dtype} heads of {query.shape[-1]}")
    if {query_starts.dtype, key_starts.dtype} != {torch.int32} or query.stride(-1) != 1:
        raise BrokenRule("FlashAttention needs int32 offsets and a contiguous last axis")
    for own, keys in zip(*(pairwise(s.tolist()) for s in (query_starts, key_starts)), strict=True):
        size = own[1] - own[0], keys[1] - keys[0]
        if size[0] > longest_query or size[1] > longest_key or (size[0] == 0) != (size[1] == 0):
            raise BrokenRule(f"a sentence of {size} slots, under {longest_query, longest_key}")
        if size[0]:
            bias = torch.full(size, -math.inf).triu(1) if is_causal else 0.0
            yield slice(*own), slice(*keys), bias


def _flash_forward(query, key, value, *rest, **_):
    """[N, H, Dh]. Slots that no sentence covers stay unwritten."""
    *layout, dropout, is_causal, _ = rest
    out, seed = torch.full(query.shape, math.nan, dtype=query.dtype), _seed(dropout)
    for own, keys, bias in _sentences(query, key, *layout, is_causal):
        operands = (x.transpose(0, 1) for x in (query[own], key[keys], value[keys]))
        out[own] = _forward(*operands, bias, dropout, seed + own.start).transpose(0, 1)
    return out, torch.zeros(0), seed, torch.tensor(0), torch.zeros(0)


def _flash_backward(grad, query, key, value, out, statistics, *rest, **_):
    *layout, dropout, is_causal, seed, _ = rest
    grads = [torch.full(x.shape, math.nan, dtype=x.dtype) for x in (query, key, value)]
    for own, keys, bias in _sentences(query, key, *layout, is_causal):
        operands = (x.transpose(0, 1) for x in (grad[own], query[own], key[keys], value[keys]))
        parts = _backward(*operands, bias, dropout, seed + own.start)
        for whole, slots, part in zip(grads, (own, keys, keys), parts, strict=True):
            whole[slots] = part.transpose(0, 1)
    return tuple(grads)


CUDA_ONLY |= {
    aten._scaled_dot_product_efficient_attention: _efficient_forward,
    aten._scaled_dot_product_efficient_attention_backward: _efficient_backward,
    aten._flash_attention_forward: _flash_forward,
    aten._flash_attention_backward: _flash_backward,
}
