"""Each C kernel against its reference in float64, at sizes that leave short last vectors."""

import platform
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.ops.cpu.c_ops import COps
from seqtrain.ops.cpu.library import build
from seqtrain.ops.dropout import PATTERN_SIZE, DropoutMask
from seqtrain.ops.mask import AttentionMask
from seqtrain.ops.reference import Ops
from tests.data.corpora import dataset_of, sampler

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the C kernels need Linux")

NATIVE = ("-march=native",)
# Whatever this processor is, the logic of the narrowest and the widest vectors runs too.
BUILDS = {
    "fp32": (torch.float32, NATIVE),
    "bf16": (torch.bfloat16, NATIVE),
    "fp32 in 16 lanes": (torch.float32, ("-DLANES=16", "-O1")),
    "bf16 in 4 lanes": (torch.bfloat16, ()),
}
few = settings(max_examples=15)


class Subject:
    def __init__(self, dtype, target):
        library = cache(lambda wanted: build(wanted, target))
        self.dtype, self.ops = dtype, COps(library)

    def random(self, *size, scale=1.0):
        return (torch.randn(size) * scale).to(self.dtype)

    def assert_close(self, actual, expected):
        tolerance = (2e-5 if self.dtype == torch.float32 else 1e-2) * (1 + expected.abs().max())
        assert (actual.double() - expected).abs().max() <= tolerance

    def assert_same(self, compute, *inputs):
        """In value and in every gradient."""
        results = []
        for ops, dtype in ((self.ops, self.dtype), (Ops(), torch.float64)):
            leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
            out = compute(ops, *leaves)
            upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
            out.backward(upstream.to(self.dtype).to(dtype))
            results.append([out, *(leaf.grad for leaf in leaves)])
        for actual, expected in zip(*results, strict=True):
            self.assert_close(actual, expected)


@pytest.fixture(scope="module", params=BUILDS)
def subject(request):
    torch.manual_seed(0)
    return Subject(*BUILDS[request.param])


def dropping(size, rate):
    """Some windows run over the pattern's end."""
    offsets = torch.randint(PATTERN_SIZE - 100, PATTERN_SIZE, size, dtype=torch.int32)
    return DropoutMask(offsets, rate) if rate else None


@few
@given(rows=st.integers(1, 40), width=st.integers(3, 70))
def test_layer_norm_with_its_bypass(subject, rows, width):
    def compute(ops, x, weight, bias):
        norm = torch.nn.LayerNorm(width, elementwise_affine=False)
        del norm.weight, norm.bias
        norm.weight, norm.bias = weight, bias
        return torch.cat([*ops.residual_and_norm(x, norm), ops.layer_norm(x, norm)])

    x = subject.random(2, rows, width) + 1
    subject.assert_same(compute, x, subject.random(width), subject.random(width))


@few
@given(rows=st.integers(1, 9), width=st.integers(1, 70), rate=st.sampled_from([0.1, 0.5]))
def test_dropout(subject, rows, width, rate):
    drop = dropping((2, rows), rate)

    def compute(ops, x, residual):
        return torch.cat([ops.dropout(x.clone(), drop, residual), ops.dropout(x, drop)])

    subject.assert_same(compute, subject.random(2, rows, width), subject.random(2, rows, width))


@few
@given(rows=st.integers(1, 70), width=st.integers(1, 40))
def test_sum_rows(subject, rows, width):
    x = subject.random(rows, width)
    subject.assert_close(subject.ops.sum_rows(x), x.double().sum(0))


@settings(max_examples=30)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=6),
    packed=st.booleans(),
    kind=st.sampled_from(["encoder", "causal", "cross"]),
    heads=st.integers(1, 3),
    head_width=st.sampled_from([1, 5, 16, 32, 37]),
    rate=st.sampled_from([0, 0.3]),
)
def test_attention(subject, lengths, packed, kind, heads, head_width, rate):
    sizes = {"pack": True, "input_shapes": [[7, 48]]} if packed else {"batch_size": 6}
    source, target, _ = sampler(dataset_of(lengths), **sizes).batches(1).batch(0)
    queries = source if kind == "encoder" else target
    mask = (
        AttentionMask.causal(target)
        if kind == "causal"
        else AttentionMask.same_sentence(queries, source)
    )
    width, drop = heads * head_width, dropping(queries.tokens.shape, rate)
    sides = [(target, 1), (source, 2)] if kind == "cross" else [(queries, 3)]
    projections = [subject.random(*side.tokens.shape, parts * width) for side, parts in sides]

    def compute(ops, *inputs):
        return ops.attention(inputs, heads, mask, drop) * (queries.segments > 0)[..., None]

    subject.assert_same(compute, *projections)


def plain_loss(logits, labels, smoothing):
    spread = smoothing / (logits.shape[1] - 1)
    target = torch.full_like(logits, spread).scatter(1, labels[:, None], 1 - smoothing)
    return -(target * logits.log_softmax(1)).sum(1)


@few
@given(
    size=st.integers(2, 100), smoothing=st.sampled_from([0, 0.1]), scale=st.sampled_from([1, 40])
)
def test_softmax_loss(subject, size, smoothing, scale):
    logits, labels = subject.random(5, size, scale=scale), torch.randint(size, (5,))
    exact, weights = logits.double().requires_grad_(), torch.rand(5)
    expected = plain_loss(exact, labels, smoothing)
    expected.backward(weights.double())
    loss, nll, gradient = subject.ops.softmax_loss(logits, labels, smoothing, weights)
    torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(nll, plain_loss(exact, labels, 0).float(), rtol=1e-5, atol=1e-5)
    subject.assert_close(gradient, exact.grad)


@few
@given(size=st.integers(2, 100), smoothing=st.sampled_from([0, 0.1]), alpha=st.floats(0.5, 5))
def test_twin_loss_is_r_drop(subject, size, smoothing, alpha):
    logits, labels, weights = subject.random(8, size), torch.randint(size, (4,)), torch.rand(4)
    exact = logits.double().requires_grad_()
    p, q = (torch.distributions.Categorical(logits=half) for half in exact.chunk(2))
    both_ways = torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)
    loss = plain_loss(exact, labels.repeat(2), smoothing).view(2, -1).mean(0)
    objective = loss + alpha / 4 * both_ways
    objective.backward(weights.double())
    for ops in (subject.ops, Ops()):
        rows = ops.rdrop_loss(logits.clone(), labels, smoothing, alpha, weights)
        subject.assert_close(rows.objective, objective)
        subject.assert_close(rows.loss, loss)
        subject.assert_close(rows.logit_grad, exact.grad)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 20])
def test_a_logit_that_is_not_finite_shows(subject, value, place):
    logits = subject.random(2, 21)
    logits[0, place] = value
    loss, _, gradient = subject.ops.softmax_loss(logits, torch.tensor([3, 3]), 0, torch.ones(2))
    assert loss.isfinite().tolist() == gradient.isfinite().all(1).tolist() == [False, True]


@few
@given(rows=st.integers(1, 14), depth=st.integers(1, 40), outputs=st.integers(1, 100))
def test_output_projection(subject, rows, depth, outputs):
    x, weight = subject.random(rows, 2, depth)[:, 0], subject.random(outputs, depth)
    subject.assert_close(subject.ops.projection(weight)(x), x.double() @ weight.double().T)


@few
@given(rows=st.integers(1, 14), depth=st.integers(1, 40), outputs=st.integers(1, 100))
def test_constant_weights_are_kept_only_inside_the_block(subject, rows, depth, outputs):
    x, weight = subject.random(rows, 2, depth), subject.random(outputs, depth)
    biases = None, subject.random(outputs), subject.random(outputs)
    for block in (subject.ops.constant_weights, nullcontext, subject.ops.constant_weights):
        weight.neg_()
        with torch.no_grad(), block():
            for bias in biases * 2:
                expected = x.double() @ weight.double().T + (0 if bias is None else bias)
                subject.assert_close(subject.ops.linear(x, weight, bias), expected)
