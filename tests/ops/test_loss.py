import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seqtrain.ops.loss import linear_cross_entropy


def inputs(tokens, width, vocabulary, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(tokens, width, generator=generator).requires_grad_(),
        torch.randn(vocabulary, width, generator=generator).requires_grad_(),
        torch.randint(vocabulary, (tokens,), generator=generator),
        (torch.rand(tokens, generator=generator) < 0.7).float(),
    )


def resizing_loss(hidden, projection, labels, mask, smoothing):
    """Cuts the padding out, and takes the cross-entropy with the smoothed label, in float64."""
    real = mask > 0
    log_probs = (hidden[real].double() @ projection.double().T).log_softmax(-1)
    label = F.one_hot(labels[real], len(projection)).double()
    smoothed = label * (1 - smoothing) + (1 - label) * smoothing / (len(projection) - 1)
    return -(smoothed * log_probs).sum(), -(label * log_probs).sum()


def assert_matches(ops, tensors, smoothing, scale=1.0):
    losses = linear_cross_entropy(*tensors, ops, smoothing=smoothing, loss_scale=scale)
    loss, nll = resizing_loss(*tensors, smoothing)
    assert [x.item() for x in losses] == pytest.approx(
        [loss.item(), loss.item(), nll.item()], rel=1e-5, abs=1e-5
    )
    gradients = torch.autograd.grad(losses.objective * scale * 0.5, tensors[:2])
    expected = torch.autograd.grad(loss * scale * 0.5, tensors[:2])
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=2e-5 * scale)


@given(
    tokens=st.integers(1, 40),
    width=st.integers(1, 9),
    vocabulary=st.integers(2, 70),
    smoothing=st.sampled_from([0.0, 0.1, 0.5]),
    scale=st.sampled_from([1.0, 128.0]),
)
def test_value_and_gradients_equal_the_resizing_formula(
    ops, tokens, width, vocabulary, smoothing, scale
):
    assert_matches(ops, inputs(tokens, width, vocabulary), smoothing, scale)


long_or_wide = pytest.mark.parametrize(("tokens", "vocabulary"), [(2500, 1003), (300, 10_007)])


@long_or_wide
def test_they_do_across_chunks(ops, tokens, vocabulary):
    assert_matches(ops, inputs(tokens, 4, vocabulary), 0.1)


@long_or_wide
def test_a_bias_is_a_column_of_the_projection_whose_input_is_one(ops, tokens, vocabulary):
    hidden, projection, *rest = inputs(tokens, 4, vocabulary)
    bias = torch.linspace(-2, 2, vocabulary).requires_grad_()
    ours = linear_cross_entropy(hidden, projection, *rest, ops, bias=bias, smoothing=0.1).objective
    wider = F.pad(hidden, (0, 1), value=1), torch.cat([projection, bias[:, None]], 1)
    expected, _ = resizing_loss(*wider, *rest, 0.1)
    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = (torch.autograd.grad(x, (hidden, projection, bias)) for x in (ours, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_without_gradients_the_value_is_the_same(ops):
    tensors = inputs(30, 8, 21)
    with torch.no_grad():
        losses = linear_cross_entropy(*tensors, ops, smoothing=0.1)
        assert losses.loss.item() == pytest.approx(resizing_loss(*tensors, 0.1)[0].item())


def test_a_frozen_projection_still_passes_the_gradient_on(ops):
    hidden, projection, *rest = inputs(30, 8, 21)
    linear_cross_entropy(
        hidden, projection.detach(), *rest, ops, smoothing=0.1
    ).objective.backward()
    (expected,) = torch.autograd.grad(resizing_loss(hidden, projection, *rest, 0.1)[0], hidden)
    torch.testing.assert_close(hidden.grad, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_model_gets_its_loss_summed_in_fp32(ops, dtype):
    hidden, projection, *rest = inputs(3000, 2, 11)
    halves = hidden.to(dtype), projection.to(dtype)
    loss = linear_cross_entropy(*halves, *rest, ops, smoothing=0.1).loss
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(resizing_loss(*halves, *rest, 0.1)[0].item(), rel=3e-4)


def test_the_loss_scale_keeps_small_fp16_gradients_from_vanishing(ops):
    def gradient(announced):
        hidden = torch.ones(1, 1, dtype=torch.float16)
        projection = torch.tensor([[20.0], [0.0]], dtype=torch.float16, requires_grad=True)
        label, mask = torch.tensor([0]), torch.ones(1)
        losses = linear_cross_entropy(hidden, projection, label, mask, ops, loss_scale=announced)
        (losses.objective * 2**15).backward()
        return projection.grad[1].item()

    assert gradient(1.0) == 0
    assert gradient(2.0**15) == pytest.approx(math.exp(-20) * 2**15, rel=1e-2)


class Shapes(TorchDispatchMode):
    """Notes the shape of every tensor that an operation returns."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.seen += [x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


def test_the_whole_logits_are_never_held(ops):
    tokens, vocabulary = 2048, 8000
    tensors, saved = inputs(tokens, 4, vocabulary), []

    def keep(tensor):
        saved.append(tensor.numel())
        return tensor

    with Shapes() as shapes, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        linear_cross_entropy(*tensors, ops, smoothing=0.1).objective.backward()
    assert vocabulary <= max(shape.numel() for shape in shapes.seen) <= tokens * vocabulary / 4
    assert 0 < sum(saved) <= tensors[0].numel() + tensors[1].numel()


def test_no_shape_depends_on_the_padding(ops):
    def shapes_with(real):
        hidden, projection, labels, _ = inputs(30, 8, 21)
        mask = (torch.arange(30) < real).float()
        with Shapes() as shapes:
            linear_cross_entropy(
                hidden, projection, labels, mask, ops, smoothing=0.1
            ).objective.backward()
        return shapes.seen

    assert shapes_with(3) == shapes_with(29)
