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


def _weights(query, key, bias):
    """Axes end in [L, Dh]."""
    return (query.float() @ key.float().mT / math.sqrt(query.shape[-1]) + bias).softmax(-1)


def _forward(query, key, value, bias):
    return (_weights(query, key, bias) @ value.float()).to(query.dtype)


def _backward(grad, query, key, value, bias):
    weights, pull = _weights(query, key, bias), grad.float() @ value.float().mT
    scores = weights * (pull - (pull * weights).sum(-1, keepdim=True)) / math.sqrt(query.shape[-1])
    grads = scores @ key.float(), scores.mT @ query.float(), weights.mT @ grad.float()
    return [each.to(query.dtype) for each in grads]


def _statistics_and_seeds(dropout):
    if dropout:
        raise BrokenRule("torch's attention would draw other dropout masks than the CPU's")
    return torch.zeros(0), torch.tensor(0), torch.tensor(0)


def _padded_forward(query, key, value, bias, keeps_statistics, dropout=0.0):
    out = _forward(query, key, value, bias).transpose(1, 2).contiguous().transpose(1, 2)
    return out, *_statistics_and_seeds(dropout)


def _padded_backward(grad, query, key, value, bias, *_):
    return *_backward(grad, query, key, value, bias), None


def _spans(query, query_starts, key_starts, longest_query, longest_key, is_causal):
    """Each span's slots on both sides, and its mask."""
    if {query_starts.dtype, key_starts.dtype} != {torch.int32} or query.stride(-1) != 1:
        raise BrokenRule("attention over spans needs int32 offsets and a contiguous last axis")
    for own, keys in zip(*(pairwise(s.tolist()) for s in (query_starts, key_starts)), strict=True):
        size = own[1] - own[0], keys[1] - keys[0]
        if size[0] > longest_query or size[1] > longest_key or (size[0] == 0) != (size[1] == 0):
            raise BrokenRule(f"a sentence of {size} slots, under {longest_query, longest_key}")
        if size[0]:
            bias = torch.full(size, -math.inf).triu(1) if is_causal else 0.0
            yield slice(*own), slice(*keys), bias


def _flat_forward(query, key, value, *layout):
    """[N, H, Dh]. Slots that no span covers stay unwritten."""
    out = torch.full(query.shape, math.nan, dtype=query.dtype)
    for own, keys, bias in _spans(query, *layout):
        operands = (x.transpose(0, 1) for x in (query[own], key[keys], value[keys]))
        out[own] = _forward(*operands, bias).transpose(0, 1)
    return out


def _flat_backward(grad, query, key, value, *layout):
    grads = [torch.full(x.shape, math.nan, dtype=x.dtype) for x in (query, key, value)]
    for own, keys, bias in _spans(query, *layout):
        operands = (x.transpose(0, 1) for x in (grad[own], query[own], key[keys], value[keys]))
        for whole, slots, part in zip(
            grads, (own, keys, keys), _backward(*operands, bias), strict=True
        ):
            whole[slots] = part.transpose(0, 1)
    return tuple(grads)


def _flash_forward(query, key, value, *rest, **_):
    if GPU.capability < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if query.element_size() != 2 or query.shape[-1] % 8 or query.shape[-1] > 256:
        raise RuntimeError(f"FlashAttention cannot take {query.dtype} heads of {query.shape[-1]}")
    *layout, dropout, is_causal, _ = rest
    out = _flat_forward(query, key, value, *layout, is_causal)
    return out, *_statistics_and_seeds(dropout), torch.zeros(0)


def _flash_backward(grad, query, key, value, out, statistics, *rest, **_):
    *layout, _, is_causal, _, _ = rest
    return _flat_backward(grad, query, key, value, *layout, is_causal)


def _efficient_forward(query, key, value, bias, *rest, **_):
    """[1, N, H, Dh]"""
    *layout, dropout, is_causal = rest[:6]
    if query.shape[-1] * query.element_size() % 16:
        raise RuntimeError("cutlassF: no kernel found to launch!")
    out = _flat_forward(query[0], key[0], value[0], *layout, is_causal)
    return out[None], *_statistics_and_seeds(dropout), *layout[2:]


def _efficient_backward(grad, query, key, value, bias, out, *rest, **_):
    *layout, _, _, _, _, is_causal, _ = rest
    if layout[2] > query.shape[1] or layout[3] > key.shape[1]:
        raise RuntimeError(f"Invalid max_seqlen: {layout[2:]}")
    grads = _flat_backward(grad[0], query[0], key[0], value[0], *layout, is_causal)
    return *(each[None] for each in grads), None


CUDA_ONLY |= {
    aten._scaled_dot_product_efficient_attention: _padded_forward,
    aten._scaled_dot_product_efficient_attention_backward: _padded_backward,
    aten._efficient_attention_forward: _efficient_forward,
    aten._efficient_attention_backward: _efficient_backward,
    aten._flash_attention_forward: _flash_forward,
    aten._flash_attention_backward: _flash_backward,
}
