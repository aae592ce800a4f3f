"""Attention over flat batches: each kernel against a formula, and the choice among them."""

import json
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.data.flat import FlatSide
from seqtrain.ops import check
from seqtrain.ops.cuda.torch_ops import FLASH, MEMORY_EFFICIENT, SENTENCES
from seqtrain.ops.dropout import DropoutMask
from seqtrain.ops.fused_kernels import require_agreement
from seqtrain.ops.mask import AttentionMask
from seqtrain.ops.reference import Ops
from seqtrain.train import attention_choice
from tests.gpu.jobs import assert_follows_the_cpu, needs_gpu, needs_simulation, train
from tests.gpu.test_kernels import GPU, kernels, ops_for

pytestmark = needs_gpu

CPU, HEADS, PADDING = torch.device("cpu"), 2, 3
# The lengths of the sources and of the targets.
BATCHES = {
    "empty": ((), ()),
    "long": ((70,), (97,)),
    "ragged": ((1, 31, 1, 32, 5), (33, 1, 1, 2, 26)),
}


@pytest.fixture
def real_tiles(monkeypatch):
    monkeypatch.setattr(kernels, "TILE", 2048)


def flat_side(lengths, device):
    """The sentences are followed by a span of padding, and by two empty spans."""
    positions = [position for length in (*lengths, *[1] * PADDING) for position in range(length)]
    segments = [n for n, length in enumerate(lengths, 1) for _ in range(length)] + [0] * PADDING
    starts = [*accumulate([0, *lengths, PADDING, 0, 0])]
    positions, segments, starts = (
        torch.tensor(values, dtype=torch.int32).to(device)
        for values in ([positions], [segments], starts)
    )
    return FlatSide(positions, positions, segments, segments, starts, longest=128)


def attend(ops, device, dtype, batch, kind, head_width, drops):
    """Return the result and the gradients, also of the biases. The reference gets no spans."""
    inputs, width = check.Inputs(device, dtype, uses_flat_batches=True), HEADS * head_width
    source, target = (flat_side(lengths, device) for lengths in BATCHES[batch])
    if type(ops) is Ops:
        source, target = check.Side(*source[:4]), check.Side(*target[:4])
    queries, keys = target.tokens.shape[1], source.tokens.shape[1]
    if kind == "cross":
        mask, shapes = AttentionMask.same_sentence(target, source), [(queries, 1), (keys, 2)]
    else:
        mask, shapes = AttentionMask(target, target, is_causal=kind == "causal"), [(queries, 3)]
    new = inputs.variables
    projections = [
        ops.linear(new(1, tokens, 4), new(parts * width, 4, scale=1 / 4), new(parts * width))
        for tokens, parts in shapes
    ]
    dropout = DropoutMask(inputs.integers(2**17, 1, queries), 0.3) if drops else None
    out = ops.attention(projections, HEADS, mask, dropout)
    return inputs.with_gradients(out * (target.segments > 0)[..., None])


def assert_agrees(kernel, dtype, *case):
    ops = ops_for(dtype, "linear")
    ops.fused_kernels.chosen["attention"] = kernel
    require_agreement(
        attend(ops, GPU, dtype, *case), attend(Ops(), CPU, torch.float32, *case), dtype
    )


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("kind", "head_width", "drops", "dtype"),
    [
        ("self", 128, False, torch.float16),
        ("causal", 5, True, torch.float32),
        ("cross", 24, True, torch.float16),
    ],
)
def test_our_kernel_gives_the_references_values_masks_and_gradients(
    real_tiles, batch, kind, head_width, drops, dtype
):
    assert_agrees(SENTENCES, dtype, batch, kind, head_width, drops)


@pytest.mark.parametrize("kind", ["causal", "cross"])
@pytest.mark.parametrize("kernel", [FLASH, MEMORY_EFFICIENT])
def test_torchs_kernels_give_the_references_values_and_gradients(kernel, kind):
    if kernel == FLASH and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere")
    assert_agrees(kernel, torch.float16, "ragged", kind, 8, False)


@needs_simulation
@pytest.mark.parametrize("kind", ["causal", "cross"])
def test_the_cost_model_counts_the_products_that_our_kernel_makes(real_tiles, monkeypatch, kind):
    from triton.runtime.interpreter import interpreter_builder

    from tests.simulated_gpu import attention_tiles, device

    made, counted, dot = [], [], interpreter_builder.create_dot

    def noting(left, right, *rest):
        made.append(2 * left.data.size * right.data.shape[1])
        return dot(left, right, *rest)

    def count(launch, result):
        if "attention" in launch.name:
            counted.append(attention_tiles.of_our_kernel(launch.name, launch.kwargs).flop)

    monkeypatch.setattr(interpreter_builder, "create_dot", noting)
    monkeypatch.setattr(device.GPU, "observers", [count])
    assert_agrees(SENTENCES, torch.float16, "ragged", kind, 16, False)
    assert sum(made) == sum(counted) > 0


def timed_as(**seconds):
    def seconds_of(step, backend):
        return seconds[backend.ops.fused_kernels.chosen["attention"].replace("-", "_")]

    return mock.patch.object(attention_choice, "seconds_of", seconds_of)


def stored_choice(run):
    return load_checkpoint(str(run / "checkpoint_last.pt")).parts["kernels"]["attention"]


def test_the_fastest_kernel_trains_and_a_resumed_run_keeps_it(data, tmp_path):
    job, aten = "--fp16 --fp16-init-scale 8", torch.ops.aten
    with timed_as(sentence=3, flash=2, memory_efficient=1):
        log = train(data, tmp_path, f"{job} --max-update 2").out
    assert "attention uses the memory-efficient kernel" in log and "sentence 3e+03 ms" in log
    with (
        timed_as(sentence=1, flash=2, memory_efficient=3),
        mock.patch.object(check, "check"),
        mock.patch.object(
            aten, "_efficient_attention_forward", wraps=aten._efficient_attention_forward
        ) as kernel,
    ):
        train(data, tmp_path, job)
    assert kernel.called and stored_choice(tmp_path) == MEMORY_EFFICIENT
    assert_follows_the_cpu(data, tmp_path, job)


@pytest.mark.parametrize(
    ("own", "others", "earlier", "expected"),
    [
        ([2.0, 1.0], [2.0, 1.0], None, FLASH),
        ([2.0, 1.0], [2.0, 3.0], None, SENTENCES),  # The slowest worker counts.
        ([1.05, 1.0], [1.05, 1.0], None, SENTENCES),  # A tie goes to the repeatable kernel.
        ([2.0, 1.0], [2.0, 1.0], MEMORY_EFFICIENT, FLASH),  # That kernel is no longer offered.
        ([torch.OutOfMemoryError("CUDA out of memory."), 9.0], [1.0, 9.0], None, FLASH),
    ],
)
def test_all_workers_make_one_choice(own, others, earlier, expected):
    trainer, fused = mock.MagicMock(), SimpleNamespace(chosen={})
    fused.variants = {"attention": [SENTENCES, FLASH]}
    trainer.backend.ops.fused_kernels = fused
    trainer.backend.group.gather = lambda times: json.loads(json.dumps([times, others]))
    with mock.patch.object(attention_choice, "seconds_of", side_effect=own):
        attention_choice.choose_attention(trainer, earlier)
    assert fused.chosen == {"attention": expected}


@needs_simulation
def test_the_real_stopwatch_times_replays_and_leaves_the_curve_alone(data, tmp_path):
    from tests.simulated_gpu.graphs import Graph
    from tests.simulated_gpu.stopwatch import real_seconds_of

    replays = []

    def seconds_of(step, backend):
        before, seconds = Graph.replays, real_seconds_of(step, backend)
        replays.append(Graph.replays - before)
        return seconds

    job = "--pack --bf16 --max-update 2"
    with mock.patch.multiple(
        attention_choice, seconds_of=seconds_of, _BATCHES=1, _CALLS_IN_A_ROUND=1
    ):
        train(data, tmp_path, job)
    assert len(replays) == 3 and all(replays)
    assert_follows_the_cpu(data, tmp_path, job)
