"""The Triton kernels of attention within the sentences of a flat batch.

A program takes one head and TILE consecutive tokens, wherever their sentences begin and end, and
visits only the tokens of the same sentences on the other side. So the grid depends only on the
padded sizes, and long sentences spread over as many programs as short ones. Every result has one
writer, which needs no workspace and gives the same bits each time. Padding sees nothing and gets 0.

The queries are the first WIDTH columns of `query_rows`. The keys and the values are the last
2 * WIDTH columns of `key_rows`, which in self-attention is the same tensor.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from seqtrain.ops import dropout
from seqtrain.ops.cuda.kernels import drop

_HEAD_STRIDE = tl.constexpr(dropout.HEAD_STRIDE)
_BEYOND_ALL_TOKENS = tl.constexpr(1 << 30)
# A batch changes these values or their alignment, and that must not compile another kernel.
_VARYING = ["queries", "keys", "is_causal", "dropped", "offsets", "query_segments", "key_starts"]


@triton.jit
def _sentence_bounds(segments, starts, token, tokens):
    """Returns where each token's sentence starts and stops on the side that `starts` describes."""
    segment = tl.load(segments + token, token < tokens, 0)
    return tl.load(starts + segment - 1, segment > 0, 0), tl.load(starts + segment, segment > 0, 0)


@triton.jit
def _union(first, stop):
    return tl.min(tl.where(first < stop, first, _BEYOND_ALL_TOKENS)), tl.max(stop)


@triton.jit
def _is_between(other, first, stop):
    return (other[None, :] >= first[:, None]) & (other[None, :] < stop[:, None])


@triton.jit
def _load_head(rows, stride, token, tokens, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    """Returns [TILE, BLOCK], which is 0 beyond `tokens` rows and HEAD columns."""
    column = tl.arange(0, BLOCK)[None, :]
    at = token[:, None].to(tl.int64) * stride + tl.program_id(0) * HEAD + column
    return tl.load(rows + at, (token[:, None] < tokens) & (column < HEAD), 0.0)


@triton.jit
def _store_head(rows, stride, token, tokens, values, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    at = token[:, None].to(tl.int64) * stride + tl.program_id(0) * HEAD + column
    tl.store(rows + at, values, (token[:, None] < tokens) & (column < HEAD))


@triton.jit
def _store_column_sums(sums, stride, values, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(1) * stride + tl.program_id(0) * HEAD + column
    tl.store(sums + at, tl.sum(values, 0), column < HEAD)


@triton.jit
def _product(left, right):
    """Multiplies in the dtype of `right`, and sums in fp32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit(do_not_specialize=_VARYING)
def attention_forward(
    query_rows,
    key_rows,
    query_segments,
    key_starts,
    offsets,  # [queries]: dropout
    out,  # [queries, WIDTH]
    log_masses,  # [heads, queries]: the logarithm of each softmax's denominator
    query_stride,
    key_stride,
    queries,
    keys,
    is_causal,
    scale,
    dropped,
    gain,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is [heads, tiles of queries]."""
    head, query = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    first, stop = _sentence_bounds(query_segments, key_starts, query, queries)
    stop = tl.where(is_causal != 0, tl.minimum(stop, query + 1), stop)
    if offsets is not None:
        window = tl.load(offsets + query, query < queries, 0) + head * _HEAD_STRIDE - first
    q = _load_head(query_rows, query_stride, query, queries, HEAD, BLOCK)
    peak, mass = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, BLOCK), tl.float32)
    start, end = _union(first, stop)
    while start < end:
        key = start + tl.arange(0, TILE)
        k = _load_head(key_rows + key_stride - 2 * WIDTH, key_stride, key, keys, HEAD, BLOCK)
        v = _load_head(key_rows + key_stride - WIDTH, key_stride, key, keys, HEAD, BLOCK)
        scores = tl.where(_is_between(key, first, stop), _product(q, k.T) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        peak, mass = higher, mass * shrink + tl.sum(weights, 1)
        if offsets is not None:
            weights = drop(weights, window[:, None] + key[None, :], dropped, gain)
        mixed = mixed * shrink[:, None] + _product(weights, v)
        start += TILE
    mass = tl.where(first < stop, mass, 1.0)
    _store_head(out, WIDTH, query, queries, mixed / mass[:, None], HEAD, BLOCK)
    tl.store(log_masses + head * queries + query, peak + tl.log(mass), query < queries)


@triton.jit(do_not_specialize=[*_VARYING, "key_segments", "query_starts"])
def attention_backward(
    query_rows,
    key_rows,
    query_segments,
    key_segments,
    query_starts,
    key_starts,
    offsets,
    out,
    log_masses,
    out_grad,
    query_rows_grad,
    key_rows_grad,
    query_sums,  # [tiles, query_stride]: partial column sums of `query_rows_grad`
    key_sums,
    query_stride,
    key_stride,
    queries,
    keys,
    is_causal,
    scale,
    dropped,
    gain,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is [heads, tiles of the longer side]. A program takes its queries, then its keys."""
    head, token = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    k_column, v_column = key_stride - 2 * WIDTH, key_stride - WIDTH

    first, stop = _sentence_bounds(query_segments, key_starts, token, queries)
    stop = tl.where(is_causal != 0, tl.minimum(stop, token + 1), stop)
    if offsets is not None:
        window = tl.load(offsets + token, token < queries, 0) + head * _HEAD_STRIDE - first
    q = _load_head(query_rows, query_stride, token, queries, HEAD, BLOCK)
    grad = _load_head(out_grad, WIDTH, token, queries, HEAD, BLOCK)
    along = tl.sum(grad.to(tl.float32) * _load_head(out, WIDTH, token, queries, HEAD, BLOCK), 1)
    log_mass = tl.load(log_masses + head * queries + token, token < queries, 0.0)
    q_grad = tl.zeros((TILE, BLOCK), tl.float32)
    start, end = _union(first, stop)
    while start < end:  # The weights are [queries, keys].
        key = start + tl.arange(0, TILE)
        k = _load_head(key_rows + k_column, key_stride, key, keys, HEAD, BLOCK)
        v = _load_head(key_rows + v_column, key_stride, key, keys, HEAD, BLOCK)
        weights = tl.exp(_product(q, k.T) * scale - log_mass[:, None])
        weights = tl.where(_is_between(key, first, stop), weights, 0.0)
        weights_grad = _product(grad, v.T)
        if offsets is not None:
            weights_grad = drop(weights_grad, window[:, None] + key[None, :], dropped, gain)
        q_grad += _product(weights * (weights_grad - along[:, None]) * scale, k)
        start += TILE
    _store_head(query_rows_grad, query_stride, token, queries, q_grad, HEAD, BLOCK)
    _store_column_sums(query_sums, query_stride, q_grad, HEAD, BLOCK)

    first, stop = _sentence_bounds(key_segments, query_starts, token, keys)
    first = tl.where(is_causal != 0, tl.maximum(first, token), first)
    position = token - _sentence_bounds(key_segments, key_starts, token, keys)[0]
    k = _load_head(key_rows + k_column, key_stride, token, keys, HEAD, BLOCK)
    v = _load_head(key_rows + v_column, key_stride, token, keys, HEAD, BLOCK)
    k_grad, v_grad = tl.zeros((TILE, BLOCK), tl.float32), tl.zeros((TILE, BLOCK), tl.float32)
    start, end = _union(first, stop)
    while start < end:  # The weights are [keys, queries].
        query = start + tl.arange(0, TILE)
        q = _load_head(query_rows, query_stride, query, queries, HEAD, BLOCK)
        grad = _load_head(out_grad, WIDTH, query, queries, HEAD, BLOCK)
        along = tl.sum(grad.to(tl.float32) * _load_head(out, WIDTH, query, queries, HEAD, BLOCK), 1)
        log_mass = tl.load(log_masses + head * queries + query, query < queries, 0.0)
        weights = tl.exp(_product(k, q.T) * scale - log_mass[None, :])
        weights = tl.where(_is_between(query, first, stop), weights, 0.0)
        kept = weights
        if offsets is not None:
            window = tl.load(offsets + query, query < queries, 0) + head * _HEAD_STRIDE
            kept = drop(weights, window[None, :] + position[:, None], dropped, gain)
        v_grad += _product(kept, grad)
        k_grad += _product((kept * _product(v, grad.T) - weights * along[None, :]) * scale, q)
        start += TILE
    _store_head(key_rows_grad + k_column, key_stride, token, keys, k_grad, HEAD, BLOCK)
    _store_head(key_rows_grad + v_column, key_stride, token, keys, v_grad, HEAD, BLOCK)
    _store_column_sums(key_sums + k_column, key_stride, k_grad, HEAD, BLOCK)
    _store_column_sums(key_sums + v_column, key_stride, v_grad, HEAD, BLOCK)
