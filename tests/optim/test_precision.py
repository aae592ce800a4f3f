"""Masters, the loss scale and rounding, on bare tensors."""

import pytest
import torch

from seqtrain.config.optim import PrecisionOptions
from seqtrain.errors import RunError
from seqtrain.ops.dropout import step_key
from seqtrain.optim.precision import DynamicLossScaler, round_stochastically
from tests.optim.rig import OPTIMIZERS, SGD, Rig, assert_identical, assert_near

CPU = torch.device("cpu")


def scales(steps, batches=1, state=None, **options):
    """The scale after each step; X overflows."""
    scaler, seen = DynamicLossScaler(PrecisionOptions(**options), batches, CPU), []
    if state is not None:
        scaler.load_state_dict(state)
    for step in steps:
        scaler.update(torch.tensor(1.0 if step == "o" else torch.inf))
        seen.append(scaler.scale.item())
    return seen, scaler.state_dict()


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (
            "oooXooXXooo",
            {"fp16_scale_window": 3},
            [128, 128, 256, 128, 128, 128, 64, 32, 32, 32, 64],
        ),
        ("ooooXX", {"fp16_scale_window": 100, "fp16_scale_tolerance": 0.25}, [128] * 5 + [64]),
        ("XXX", {"threshold_loss_scale": 40}, [64, 40, 40]),
        ("oooo", {"batches": 8192}, [128, 256, 256, 512]),
        ("oo", {"batches": 20000}, [256, 512]),
    ],
)
def test_the_scale_follows_the_steps_even_if_it_is_restored_at_any_one(steps, options, expected):
    for cut in range(len(steps)):
        before, state = scales(steps[:cut], **options)
        after, state = scales(steps[cut:], state=state, **options)
        assert before + after == expected
        assert state["skipped"] == steps.count("X")


@pytest.mark.parametrize(
    ("flags", "borne", "reason"),
    [("", 20, "at its floor, 0.0001"), ("--threshold-loss-scale 64", 100, "100 steps in a row")],
)
def test_straight_overflows_end_the_run(flags, borne, reason):
    rig = Rig(f"{SGD} --fp16 {flags}", early=[1], faulty=[1], late=[1])

    def overflow():
        rig.trainer.divergence.check(rig.step(early=[torch.nan], faulty=[torch.inf], late=[1]), 7)

    for _ in range(borne):
        overflow()
    with pytest.raises(RunError, match=f"update 7: the gradient of stack.layers.faulty .*{reason}"):
        overflow()


def test_overflows_that_the_tolerance_bears_for_long_are_no_divergence():
    rig = Rig(f"{SGD} --fp16 --fp16-scale-tolerance 0.75", weight=[1])
    for gradient in [1] * 40 + [1000] * 120:
        rig.trainer.divergence.check(rig.step(weight=[gradient]), 1)
    assert rig.step(weight=[1000]).is_finite


@pytest.mark.parametrize(
    ("flag", "exact", "in_model"),
    [("--fp16", 0.999, 0.9990234375), ("--memory-efficient-fp16", 1, 1)],
)
def test_small_updates_add_up_in_the_master(flag, exact, in_model):
    rig = Rig(f"--optimizer sgd --lr 1e-4 {flag}", weight=[1])
    for _ in range(10):
        rig.step(weight=[1])
    assert_near(rig["weight"], [exact])
    assert_identical(rig.in_model("weight"), torch.tensor([in_model], dtype=torch.float16))


@pytest.mark.parametrize("flag", ["--fp16", "--memory-efficient-fp16"])
@pytest.mark.parametrize(("scale", "seen"), [(1, 0), (128, 9.779e-9)])
def test_the_scale_saves_a_small_gradient(flag, scale, seen):
    rig = Rig(f"--optimizer sgd --lr 1e6 {flag} --fp16-init-scale {scale}", weight=[0])
    assert rig.step(weight=[1e-8]).gnorm == pytest.approx(seen, rel=1e-4, abs=0)
    assert -rig["weight"].item() == pytest.approx(seen * 1e6, rel=1e-3)


@pytest.mark.parametrize("flag", ["--bf16", "--fp16"])
def test_batches_and_repeated_rows_are_summed_in_fp32(flag):
    rig = Rig(f"{SGD} {flag}", embedding=[[0]], dense=[0])
    rig.backward(embedding=[(0, [1])] * 4096, dense=[256])
    rig.step(dense=[2**-6])
    assert (rig["embedding"].item(), rig["dense"].item()) == (-4096, -256 - 2**-6)


def gradients(step):
    """fp16 holds them exactly, so it must make no difference."""
    draw = torch.randint(-8, 9, (6, 4), generator=torch.Generator().manual_seed(step)) / 8
    return {"matrix": draw[:3], "bias": draw[3], "embedding": [(step % 3, draw[4].tolist())]}


def small_rig(flags, traced=False):
    start = torch.linspace(-1, 1, 12).view(3, 4).half()
    sparse = "" if "adafactor" in flags else "--sparse-embed-grad"
    return Rig(f"{flags} {sparse}", traced=traced, matrix=start, bias=start[0], embedding=start)


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_fp16_wraps_each_optimiser_and_a_skip_leaves_no_trace(optimizer, traced):
    half, plain = small_rig(f"{optimizer} --fp16", traced), small_rig(optimizer)
    for step in range(6):
        if step in (0, 3):
            before = half.params.gather_values(), half.states()
            assert not half.step(**{**gradients(step), "bias": [1e6] * 4}).is_finite
            assert_identical((half.params.gather_values(), half.states()), before)
        half.step(**gradients(step))
        plain.step(**gradients(step))
    assert half.trainer.scaler.scale == 32
    torch.testing.assert_close(half.states(), plain.states())
    for name in ("matrix", "bias", "embedding"):
        assert_near(half[name], plain[name], 1e-5)
        assert_identical(half.in_model(name), half[name].half())


@pytest.mark.parametrize(("name", "tolerance"), [("fp16", 0.003), ("bf16", 0.04)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_without_masters_each_optimiser_keeps_fp32_state(optimizer, name, tolerance, traced):
    half, plain = small_rig(f"{optimizer} --memory-efficient-{name}", traced), small_rig(optimizer)
    for step in range(4):
        half.step(**gradients(step))
        plain.step(**gradients(step))
    assert all(parameter.master is None for parameter in half.params.trained)
    states = half.trainer.optimizer._state.values()
    assert {tensor.dtype for state in states for tensor in state.values()} == {torch.float32}
    for tensor in ("matrix", "bias", "embedding"):
        assert_near(half[tensor], plain[tensor], tolerance)


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_adam_as_a_gpu_calls_its_kernel_equals_the_plain_formula(name):
    fused, plain = (
        small_rig(f"{OPTIMIZERS[name]} --fp16 --adam-eps 0.1", t) for t in (False, True)
    )
    fused.params.reads_are_free = False
    for step in range(6):
        overflow = {"bias": [1e6] * 4} if step in (0, 3) else {}
        for rig in (fused, plain):
            rig.step(**{**gradients(step), **overflow})
    torch.testing.assert_close(fused.params.gather_values(), plain.params.gather_values())
    torch.testing.assert_close(fused.states(), plain.states())


def test_a_step_picks_its_learning_rate_by_skips_that_the_host_has_not_read(traced):
    rig = Rig(f"{SGD} --fp16 --warmup-updates 8", traced=traced, weight=[0])
    for gradient in (1e9, 1e9, 1, 1e9, 1):
        rig.start_step(weight=[gradient])
    assert rig["weight"].item() == -(1 / 8 + 2 / 8)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.9])
def test_stochastic_rounding_goes_to_a_neighbour_without_bias(sign, share):
    count, unit = 40_000, 2**-7
    rounded = round_stochastically(torch.full((count,), sign * (1 + share * unit)), step_key(1, 0))
    ups = (rounded.double() * sign - 1) / unit
    assert set(ups.tolist()) <= {0, 1}
    assert abs(ups.mean() - share) <= 5 * (share * (1 - share) / count) ** 0.5


def test_it_keeps_what_is_not_finite():
    odd = torch.tensor([torch.inf, -torch.inf, torch.nan, 0.0])
    torch.testing.assert_close(
        round_stochastically(odd, step_key(1, 0)).float(), odd, equal_nan=True
    )


def test_small_updates_survive_in_bf16_without_masters():
    ones = torch.ones(4000)
    rig = Rig("--optimizer sgd --lr 1e-4 --memory-efficient-bf16", a=ones, b=ones)
    for _ in range(100):
        rig.step(a=ones, b=ones)
    assert rig["a"].mean() == pytest.approx(0.99, abs=5e-4)
    # 100 independent roundings, each down by 2**-8 with the odds of 1e-4 to that.
    assert rig["a"].std() == pytest.approx((100 * 1e-4 * 2**-8) ** 0.5, rel=0.1)
    assert torch.stack([rig["a"], rig["b"]]).corrcoef()[0, 1].abs() < 0.08
