"""The Triton kernels. They compute in fp32, and treat tensors as contiguous rows.

Passing None for a pointer turns off that part of a kernel. Widths are compiled in but the number of
rows is not, so a new batch never causes a compilation. Matmuls are left to torch.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets annotations itself, so only compile-time arguments have one.

import triton
import triton.language as tl

from seqtrain.ops import dropout

TILE = 2048
"""The number of elements that a program holds at a time."""
WARPS = 8
_PATTERN_MASK = tl.constexpr(dropout.PATTERN_SIZE - 1)


@triton.jit
def write_one(out):
    """Shows whether Triton can build and launch a kernel at all."""
    tl.store(out, 1.0)


@triton.jit
def _scramble_once(values, MULTIPLIER: tl.constexpr):
    values = (values * MULTIPLIER) & 0x7FFFFFFF
    return values ^ (values >> 15)


@triton.jit
def _scramble(values):
    """Computes `dropout.scramble`."""
    values = _scramble_once(values, 0x2C1B3C6D)
    values = _scramble_once(values, 0x297A2D39)
    return _scramble_once(values, 0x45D9F3B5)


@triton.jit
def _permute_once(ranks, MULTIPLIER: tl.constexpr, SHIFT: tl.constexpr):
    ranks = (ranks * MULTIPLIER + 0x9E37) & _PATTERN_MASK
    return ranks ^ (ranks >> SHIFT)


@triton.jit
def drop(values, indices, dropped, gain):
    """Drops by `dropout.pattern_ranks`. On a GPU, hashing is cheaper than reading the pattern."""
    ranks = _permute_once(indices & _PATTERN_MASK, 0x2F0B, 8)
    ranks = _permute_once(ranks, 0x35A7, 7)
    ranks = _permute_once(ranks, 0x1D6D, 9)
    ranks = _permute_once(ranks, 0x2B59, 8)
    return tl.where(ranks >= dropped, values * gain, 0.0)


@triton.jit(do_not_specialize=["tokens", "first_site", "sites", "sentences", "positions"])
def window_offsets(
    sentences, positions, key, offsets, tokens, first_site, sites, BLOCK: tl.constexpr
):
    """Computes `dropout.window_offsets`. The grid is [blocks of tokens, blocks of sites]."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    site = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    live = index < tokens
    token = _scramble(tl.load(sentences + index, live, 0) ^ tl.load(key))
    token = _scramble(token + tl.load(positions + index, live, 0))
    start = _scramble(token + (first_site + site) * 0x9E3779) & _PATTERN_MASK
    tl.store(offsets + site * tokens + index, start, live & (site < sites))


@triton.jit(do_not_specialize=["rows", "dropped", "offsets"])
def mask_rows(
    parts,  # a tuple of [rows, WIDTH]
    activated,  # [rows, WIDTH]: a ReLU's output; where it is 0, so is the result
    offsets,  # [rows]: dropout
    residual,  # [rows, WIDTH]: added last
    out,  # [rows, parts * WIDTH]
    sums,  # [programs along rows, parts * WIDTH]: partial sums of the columns of `out`
    rows,
    dropped,
    gain,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Computes dropout, its gradient or a ReLU's gradient, or joins a split tensor's gradients."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    PARTS: tl.constexpr = len(parts)
    for part in tl.static_range(PARTS):
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        first = tl.program_id(0) * ROWS
        while first < rows:
            row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
            live, at = (row < rows) & (column < WIDTH), row * WIDTH + column
            x = tl.load(parts[part] + at, live, 0.0).to(tl.float32)
            if activated is not None:
                x = tl.where(tl.load(activated + at, live, 0.0) > 0, x, 0.0)
            if offsets is not None:
                x = drop(x, tl.load(offsets + row, row < rows, 0) + column, dropped, gain)
            if residual is not None:
                x += tl.load(residual + at, live, 0.0).to(tl.float32)
            tl.store(out + (row * PARTS + part) * WIDTH + column, x, live)
            total += x
            first += tl.num_programs(0) * ROWS
        if sums is not None:
            sum_at = (tl.program_id(0) * PARTS + part) * WIDTH + column
            tl.store(sums + sum_at, tl.sum(total, 0)[None, :], column < WIDTH)


@triton.jit(do_not_specialize=["rows", "dropped", "offsets"])
def norm_forward(
    x,
    offsets,
    residual,
    weight,
    bias,
    total,  # residual + dropout(x)
    out,  # the layer norm of `total`
    statistics,  # [rows, 2]: the mean and the inverse standard deviation
    rows,
    dropped,
    gain,
    eps,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    live, at = (row < rows) & (column < WIDTH), row * WIDTH + column
    values = tl.load(x + at, live, 0.0).to(tl.float32)
    if offsets is not None:
        values = drop(values, tl.load(offsets + row, row < rows, 0) + column, dropped, gain)
    if residual is not None:
        rounded = (values + tl.load(residual + at, live, 0.0)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, live)
        values = rounded.to(tl.float32)  # The backward pass will read the rounded values.
    mean = tl.sum(values, 1)[:, None] / WIDTH
    centred = tl.where(live, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
    normed = centred * scale * tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out + at, normed + tl.load(bias + column, column < WIDTH, 0.0), live)
    tl.store(statistics + 2 * row, mean, row < rows)
    tl.store(statistics + 2 * row + 1, scale, row < rows)


@triton.jit(do_not_specialize=["rows", "dropped", "offsets"])
def norm_backward(
    out_grad,
    second_out_grad,  # After a post-norm, the residual path also reads `out`.
    total_grad,  # After a pre-norm, the residual path reads `total`.
    total,
    statistics,
    weight,
    offsets,
    residual_grad,
    x_grad,
    # [programs, 3, WIDTH]: partial gradients of weight and bias; partial column sums of x_grad
    sums,
    rows,
    dropped,
    gain,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    column = tl.arange(0, BLOCK)[None, :]
    gains = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    weight_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    bias_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    x_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    first = tl.program_id(0) * ROWS
    while first < rows:
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        live, at = (row < rows) & (column < WIDTH), row * WIDTH + column
        grad = tl.load(out_grad + at, live, 0.0).to(tl.float32)
        if second_out_grad is not None:
            grad += tl.load(second_out_grad + at, live, 0.0).to(tl.float32)
        mean = tl.load(statistics + 2 * row, row < rows, 0.0)
        scale = tl.load(statistics + 2 * row + 1, row < rows, 0.0)
        normed = (tl.load(total + at, live, 0.0).to(tl.float32) - mean) * scale
        weight_sum += grad * normed
        bias_sum += grad
        grad *= gains
        along = tl.sum(grad, 1)[:, None] + normed * tl.sum(grad * normed, 1)[:, None]
        grad = (grad - along / WIDTH) * scale
        if total_grad is not None:
            grad += tl.load(total_grad + at, live, 0.0).to(tl.float32)
        tl.store(residual_grad + at, grad, live)
        if offsets is not None:
            grad = drop(grad, tl.load(offsets + row, row < rows, 0) + column, dropped, gain)
            tl.store(x_grad + at, grad, live)
        x_sum += grad
        first += tl.num_programs(0) * ROWS
    sum_at = tl.program_id(0) * 3 * WIDTH + column
    tl.store(sums + sum_at, tl.sum(weight_sum, 0)[None, :], column < WIDTH)
    tl.store(sums + sum_at + WIDTH, tl.sum(bias_sum, 0)[None, :], column < WIDTH)
    tl.store(sums + sum_at + 2 * WIDTH, tl.sum(x_sum, 0)[None, :], column < WIDTH)


@triton.jit
def _add_to_softmax(peak, mass, logits, live):
    """Updates a softmax's running maximum and sum. Also returns the rescaling and the new terms."""
    logits = tl.where(live, logits, -1e30)
    higher = tl.maximum(peak, tl.max(logits, 1)[:, None])
    shrink, exponentials = tl.exp(peak - higher), tl.exp(logits - higher)
    return higher, mass * shrink + tl.sum(exponentials, 1)[:, None], shrink, exponentials


@triton.jit(do_not_specialize=["rows", "labels", "weights", "nll", "penalty"])
def softmax_loss(
    logits,  # [rows, STRIDE], or [2, rows, STRIDE] for R-Drop's passes; 0 from column SIZE on
    labels,
    weights,  # [rows]; if given, the logits are replaced by their gradient
    loss,
    nll,
    penalty,
    rows,
    on_label,
    spread,
    quarter_alpha,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Computes `Ops.softmax_loss` or `Ops.rdrop_loss`. The second sweep reads from the cache."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    label = tl.load(labels + row, row < rows, 0).to(tl.int32)
    start, second_start = row * STRIDE, (row + rows) * STRIDE
    zero = tl.zeros((ROWS, 1), tl.float32)
    peak, mass, gap, total, chosen = zero - 1e30, zero, zero, zero, zero
    second_peak, second_mass, second_gap = zero - 1e30, zero, zero
    for first in range(0, SIZE, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        live, real = (row < rows) & (column < STRIDE), column < SIZE
        x = tl.load(logits + start + column, live, 0.0).to(tl.float32)
        peak, mass, shrink, exponentials = _add_to_softmax(peak, mass, x, live & real)
        if penalty is not None:
            y = tl.load(logits + second_start + column, live, 0.0).to(tl.float32)
            gap = gap * shrink + tl.sum(exponentials * (x - y), 1)[:, None]
            second_peak, second_mass, shrink, exponentials = _add_to_softmax(
                second_peak, second_mass, y, live & real
            )
            second_gap = second_gap * shrink + tl.sum(exponentials * (y - x), 1)[:, None]
            x = (x + y) / 2  # The rest of the loss is linear in the logits.
        total += tl.sum(x, 1)[:, None]
        chosen += tl.sum(tl.where(column == label, x, 0.0), 1)[:, None]

    log_mass = peak + tl.log(mass)
    normalizer = log_mass
    if penalty is not None:
        second_log_mass = second_peak + tl.log(second_mass)
        normalizer = (log_mass + second_log_mass) / 2
        gap, second_gap = gap / mass, second_gap / second_mass
        tl.store(penalty + row, quarter_alpha * (gap + second_gap), row < rows)
    label_nll = normalizer - chosen
    tl.store(nll + row, label_nll, row < rows)
    tl.store(loss + row, on_label * label_nll + spread * (SIZE * normalizer - total), row < rows)

    if weights is not None:
        weight = tl.load(weights + row, row < rows, 0.0)
        for first in range(0, SIZE, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            live, real = (row < rows) & (column < STRIDE), column < SIZE
            x = tl.load(logits + start + column, live, 0.0).to(tl.float32)
            p, target = tl.exp(x - log_mass), spread + tl.where(column == label, on_label, 0.0)
            grad = p - target
            if penalty is not None:
                y = tl.load(logits + second_start + column, live, 0.0).to(tl.float32)
                q = tl.exp(y - second_log_mass)
                grad = grad / 2 + quarter_alpha * (p * (x - y - gap + 1) - q)
                second = (q - target) / 2 + quarter_alpha * (q * (y - x - second_gap + 1) - p)
                tl.store(logits + second_start + column, tl.where(real, second * weight, 0.0), live)
            tl.store(logits + start + column, tl.where(real, grad * weight, 0.0), live)


@triton.jit
def add_gradients(sums, grads, sizes, BLOCK: tl.constexpr):
    """Adds each tensor of the tuple `grads` to its fp32 sum in the tuple `sums`."""
    start, stride = tl.program_id(0).to(tl.int64) * BLOCK, tl.num_programs(0) * BLOCK
    for entry in tl.static_range(len(sums)):
        first = start
        while first < sizes[entry]:
            index = first + tl.arange(0, BLOCK)
            live = index < sizes[entry]
            added = tl.load(sums[entry] + index, live) + tl.load(grads[entry] + index, live)
            tl.store(sums[entry] + index, added, live)
            first += stride


@triton.jit(do_not_specialize=["rows"])
def add_rows(
    sums,
    ids,  # [rows], sorted
    order,  # [rows]: each id's row of `grads`
    grads,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Adds the gradients of looked-up rows to the fp32 gradient of an embedding matrix.

    The program that holds an id's first occurrence sums all of them. Atomic additions would come in
    an order that varies, so that no two runs had the same bits.
    """
    first = tl.program_id(0) * ROWS
    entry, column = first + tl.arange(0, ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(ids + entry, entry < rows, -1)
    own = tl.where(own != tl.load(ids + entry - 1, (entry > 0) & (entry < rows), -1), own, -1)
    total, last = tl.zeros((ROWS, BLOCK), tl.float32), tl.max(own)
    while tl.load(ids + first, first < rows, last + 1) <= last:
        entry = first + tl.arange(0, ROWS)
        at = tl.load(order + entry, entry < rows, 0)[:, None] * WIDTH + column[None, :]
        grad = tl.load(grads + at, (entry < rows)[:, None] & (column < WIDTH)[None, :], 0.0)
        is_own = own[:, None] == tl.load(ids + entry, entry < rows, -1)[None, :]
        total += tl.dot(tl.where(is_own, 1.0, 0.0).to(grad.dtype), grad, input_precision="ieee")
        first += ROWS
    at = own[:, None].to(tl.int64) * WIDTH + column[None, :]
    live = (own >= 0)[:, None] & (column < WIDTH)[None, :]
    tl.store(sums + at, tl.load(sums + at, live, 0.0) + total, live)


@triton.jit
def update(
    master,  # a flat buffer of fp32 master weights, or of the weights if no masters are kept
    weight,  # receives the rounded master weights
    grad,
    first,  # the optimiser's state
    second,
    factors,  # multiply the gradient: one for all parameters, or one for each
    owners,  # the parameter that each stretch of ALIGNMENT elements belongs to
    starts,  # each parameter's first element
    key,  # if given, bf16 weights are rounded stochastically
    finite,  # False skips the step
    learning_rate,
    step_size,
    size,
    momentum,
    first_share,
    second_share,
    eps,
    decay,
    FORMULA: tl.constexpr,
    FACTOR_PER_PARAMETER: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Makes one step of an elementwise optimiser, by the formulas of optim/optimizers.py."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < size
    if finite is not None:
        live &= tl.load(finite) != 0
    if owners is not None:
        owner = tl.load(owners + index // ALIGNMENT, live, 0)
    factor = tl.load(factors + owner) if FACTOR_PER_PARAMETER else tl.load(factors)
    value = tl.load(master + index, live, 0.0).to(tl.float32)
    g, lr = tl.load(grad + index, live, 0.0) * factor, tl.load(learning_rate)
    state = tl.zeros((BLOCK,), tl.float32)
    if first is not None:
        state = tl.load(first + index, live, 0.0)

    if FORMULA == "adam":
        state = state * momentum + g * first_share
        square = tl.load(second + index, live, 0.0)
        square += (g * g - square) * second_share
        tl.store(second + index, square, live)
        value -= value * (lr * decay) + state / (tl.sqrt(square) + eps) * tl.load(step_size)
    elif FORMULA == "nag":
        state = state * momentum - g
        value += (state * momentum - g - value * decay) * lr
        state = tl.where(lr > 0, state, 0.0)
    elif FORMULA == "adagrad":
        g += value * decay
        state += g * g
        value -= g / (tl.sqrt(state) + eps) * lr
    else:
        state = state * momentum + g + value * decay
        value -= state * lr

    if first is not None:
        tl.store(first + index, state, live)
    if key is not None:  # This is `round_stochastically`.
        place = (index - tl.load(starts + owner)).to(tl.int32)
        noise = _scramble(place + _scramble(tl.load(key) ^ owner)) & 0xFFFF
        value = ((value.to(tl.int32, bitcast=True) + noise) & -0x10000).to(tl.float32, bitcast=True)
    tl.store(master + index, value, live)
    if weight is not None:
        tl.store(weight + index, value, live)
