"""Compares each fused kernel with its reference, at sizes that end inside the kernel's tiles."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.ops import check
from seqtrain.ops.fused_kernels import FusedKernels, require_agreement
from seqtrain.ops.loss import linear_cross_entropy
from seqtrain.ops.reference import Ops
from tests.gpu.jobs import needs_gpu, needs_simulation

kernels = pytest.importorskip("seqtrain.ops.cuda.kernels")
functions = pytest.importorskip("seqtrain.ops.cuda.functions")
TritonOps = pytest.importorskip("seqtrain.ops.cuda.triton_ops").TritonOps

pytestmark = needs_gpu

GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module", autouse=True)
def few_programs():
    """So that a few rows take each program round its loop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "TILE", 2048)
        patch.setattr(functions, "_NORM_PROGRAMS", 2)
        patch.setattr(functions, "_ROW_PROGRAMS", 2)
        patch.setattr("seqtrain.ops.cuda.triton_ops._MOST_PROGRAMS", 7)
        yield


def ops_for(dtype, *names):
    is_ampere = torch.cuda.get_device_capability()[0] >= 8
    ops = TritonOps(dtype, has_tensor_cores=is_ampere and dtype != torch.float32)
    ops.fused_kernels = FusedKernels()
    ops.fused_kernels.outcomes |= dict.fromkeys(names, True)
    return ops


@pytest.mark.parametrize("name", [name for name in check.OPERATIONS if name != "attention"])
@settings(max_examples=4)
@given(
    width=st.sampled_from([130, 7, 64]),
    types=st.sampled_from([4099, 5, 1000]),
    other=st.booleans(),
    dtype=st.sampled_from([torch.float16, torch.float32]),
)
def test_values_and_gradients(name, width, types, other, dtype):
    sizes = check.Sizes(width, 2 * width + 1, 1, pre_norm=other, types=types, rdrop=other)
    check.check(name, ops_for(dtype, "linear", name), GPU, dtype, sizes)


@pytest.mark.parametrize("passes", [1, 2])
def test_an_odd_vocabulary_is_padded_inside_the_loss(passes):
    def results(ops, device):
        inputs = check.Inputs(device, torch.float32, uses_flat_batches=False)
        new, labels = inputs.variables, inputs.integers(21, 9).long()
        losses = linear_cross_entropy(
            *(new(passes, 9, 16), new(21, 16, scale=1 / 4), labels, (labels > 3).float(), ops),
            bias=new(21),
            tail=new(passes, 9, 2),
            smoothing=0.1,
            rdrop_alpha=passes - 1.0,
        )
        return [losses.nll, *inputs.with_gradients(losses.objective[None])]

    ops = ops_for(torch.float32, "loss")
    with mock.patch.object(ops, "matmul", wraps=ops.matmul) as matmul:
        found = results(ops, GPU)
    assert matmul.call_args.args[1].shape == (24, 16)
    require_agreement(found, results(Ops(), torch.device("cpu")), torch.float32)


def test_an_odd_vocabulary_is_padded_inside_the_search():
    inputs, ops = check.Inputs(GPU, torch.float16, False), ops_for(torch.float16)
    hidden, weight, bias = (inputs.constants(*shape) for shape in [(3, 2, 16), (21, 16), (21,)])
    logits = ops.projection(weight, bias)(hidden)
    assert logits.stride(1) == 24
    expected = hidden.cpu().float() @ weight.cpu().float().T + bias.cpu().float()
    require_agreement([logits], [expected], torch.float16)


def test_a_search_is_split_only_where_its_logits_would_pass_a_gibibyte():
    ops = ops_for(torch.float16)
    assert ops.search_block_rows(128 * 4, 32_768) >= 128 * 4
    assert ops.search_block_rows(4096, 256_206) * 256_206 * 4 <= 2**30


def test_an_id_that_fills_several_tiles_gets_all_its_rows_once():
    generator = torch.Generator().manual_seed(0)
    ids = torch.tensor([5] * 100 + [0] * 31 + [1, 6, 6])[torch.randperm(134, generator=generator)]
    rows = torch.randint(-9, 9, (134, 70), generator=generator).half()
    sums = torch.ones(8, 70).to(GPU)
    ops_for(torch.float16, "gradients").add_rows(sums, ids.to(GPU), rows.to(GPU))
    assert sums.cpu().equal(torch.ones(8, 70).index_add(0, ids, rows.float()))


def test_column_sums_are_not_taken_from_a_gradient_that_has_changed():
    ops, norm = ops_for(torch.float32, "linear", "norm"), torch.nn.LayerNorm(8).to(GPU)
    x, weight, bias = (torch.randn(*shape).to(GPU) for shape in [(1, 5, 8), (8, 8), (8,)])
    out = ops.linear(x, weight, bias.requires_grad_())
    out.register_hook(lambda grad: grad.add_(1))
    ops.add_and_norm(out, None, x, norm, pre_norm=False)[1].sum().backward()
    # A norm's results sum to a constant, so only the hook's ones are left.
    torch.testing.assert_close(bias.grad.cpu(), torch.full((8,), 5.0), atol=1e-4, rtol=0)


@needs_simulation
@pytest.mark.parametrize("name", ["linear", "dropout", "norm", "loss"])
def test_the_cost_model_counts_all_that_a_kernel_touches(name, monkeypatch):
    """The interpreter sees every address that is loaded or stored."""
    from triton.runtime.interpreter import interpreter_builder

    from tests.simulated_gpu import device
    from tests.simulated_gpu.cost_model import size_of

    touched, compared = {"load": {}, "store": {}}, []

    def watch(kind, mask_at):
        original = getattr(interpreter_builder, f"create_masked_{kind}")

        def access(*args):
            size = args[0].get_element_ty().primitive_bitwidth // 8
            touched[kind] |= dict.fromkeys(args[0].data[args[mask_at].data].tolist(), size)
            return original(*args)

        monkeypatch.setattr(interpreter_builder, f"create_masked_{kind}", access)

    def compare(launch, result):
        if launch.read is not None:
            seen = [sum(touched[kind].values()) for kind in touched]
            compared.append((seen, [size_of(launch.read), size_of(launch.written)]))
            touched.update(load={}, store={})

    watch("load", mask_at=1), watch("store", mask_at=2)
    monkeypatch.setattr(device.GPU, "observers", [compare])
    sizes = check.Sizes(16, 32, 1, pre_norm=False, types=40, rdrop=False)
    check.check(name, ops_for(torch.float16, name), GPU, torch.float16, sizes)
    assert compared and all(seen == counted for seen, counted in compared)
