"""With SGD at learning rate 1, a weight moves by minus its clipped gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.optim.rig import SGD, Rig, assert_identical, assert_near
from tests.optim.runs import last, train
from tests.support.commands import curve, record

SPARSE = f"{SGD} --sparse-embed-grad"
RELATIVE = "--clip-tensor-norm 0.1 --clip-tensor-relative"


def test_the_global_norm_counts_a_repeated_row_once(traced):
    rig = Rig(f"{SPARSE} --clip-norm 6.5", traced=traced, embedding=torch.zeros(3, 2), dense=[0])
    outcome = rig.step(embedding=[(1, [1, 2]), (1, [2, 2])], dense=[12])
    assert (outcome.gnorm, outcome.was_clipped) == (13, True)
    assert_near(-rig["embedding"], [[0, 0], [1.5, 2], [0, 0]])
    assert_near(-rig["dense"], [6])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("flags", "weight", "clipped"),
    [
        ("--clip-tensor-norm 1", [0, 0], [0.6, -0.8]),
        ("--clip-tensor-norm 1 --clip-tensor-norm-type l1", [0, 0], [3 / 7, -4 / 7]),
        ("--clip-tensor-value -1 2", [0, 0], [2, -1]),
        (RELATIVE, [6, 8], [0.6, -0.8]),
        (RELATIVE, [0, 0], [6e-5, -8e-5]),
        (f"{RELATIVE} --clip-tensor-floor 1", [0, 0], [0.06, -0.08]),
        (f"{RELATIVE} --clip-tensor-norm-type l1", [6, 8], [0.6, -0.8]),
    ],
)
def test_worked_examples_on_a_dense_and_a_sparse_tensor(flags, weight, clipped, precision):
    rig = Rig(f"{SPARSE} {flags} --precision {precision}", dense=weight, embedding=[weight])
    outcome = rig.step(dense=[3, -4], embedding=[(0, [5, -1]), (0, [-2, -3])])
    assert outcome.gnorm == pytest.approx(50**0.5)
    for value in (rig["dense"], rig["embedding"][0]):
        assert (torch.tensor(weight) - value).tolist() == pytest.approx(clipped, rel=1e-5)


def test_the_relative_limit_does_not_compound():
    rig = Rig(f"{SGD} {RELATIVE} --log-norm-ratio", dense=[6, 8])
    for _ in range(3):
        assert rig.step(dense=[3, -4]).norm_ratios == {"stack.layers.dense": 0.5}
        assert_near(rig["dense"], [5.4, 8.8])
        rig.in_model("dense").copy_(torch.tensor([6, 8]))


def test_clamping_does_not_hide_an_overflow(traced):
    rig = Rig(f"{SGD} --fp16 --clip-tensor-value -1 1", traced=traced, dense=[1, 1])
    assert not rig.step(dense=[1e9, 1]).is_finite
    assert_near(rig["dense"], [1, 1], 0)


def test_half_gradients_whose_norm_is_beyond_fp16_are_clipped():
    rig = Rig(f"{SGD} --fp16 --fp16-init-scale 1 --clip-norm 1", dense=[0, 0])
    rig.step(dense=[60000, 60000])
    assert_near(-rig["dense"], [0.5**0.5] * 2)


def test_exclusion_wins_over_inclusion():
    patterns = "--clip-tensor-include *.a* --clip-tensor-exclude *b"
    rig = Rig(f"{SGD} --clip-tensor-norm 1 {patterns}", aa=[0], ab=[0], c=[0])
    rig.step(aa=[5], ab=[5], c=[5])
    assert_near(torch.cat([rig[name] for name in ("aa", "ab", "c")]), [-1, -5, -5])


def clipped_by_hand(gradient, weight, rule):
    if rule == "--clip-tensor-value -0.5 1.5":
        return gradient.clamp(-0.5, 1.5)
    order = 1 if "l1" in rule else 2
    limit = 0.7 * (max(weight.norm(order), 1e-3) if "relative" in rule else 1)
    norm = gradient.norm(order)
    return gradient * limit / norm if rule and norm > limit else gradient


RULES = [
    *("", "--clip-tensor-value -0.5 1.5"),
    *(
        f"--clip-tensor-norm 0.7 --clip-tensor-norm-type {order} {relative}"
        for order in ("l1", "l2")
        for relative in ("", "--clip-tensor-relative")
    ),
]


@settings(max_examples=60)
@given(
    rule=st.sampled_from(RULES),
    limit=st.sampled_from([0, 0.5, 3]),
    batches=st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=6), min_size=1, max_size=3),
    size=st.sampled_from([0, 0.1, 1, 30]),
    traced=st.booleans(),
)
def test_any_mix_equals_dense_clipping_in_float64(rule, limit, batches, size, traced):
    generator = torch.Generator().manual_seed(len(batches))
    start = {name: torch.randn(5, 3, generator=generator) for name in ("embedding", "dense")}
    rig = Rig(f"{SPARSE} {rule} --clip-norm {limit}", traced=traced, **start)
    sums = {name: torch.zeros(5, 3, dtype=torch.float64) for name in start}
    for ids in batches:
        rows, dense = (size * torch.randn(n, 3, generator=generator) for n in (len(ids), 5))
        rig.backward(embedding=list(zip(ids, rows.tolist(), strict=True)), dense=dense)
        sums["dense"] += dense
        for index, row in zip(ids, rows, strict=True):
            sums["embedding"][index] += row

    assert rig.step().gnorm == pytest.approx(torch.cat([*sums.values()]).norm().item(), rel=1e-5)
    clipped = {name: clipped_by_hand(sums[name], start[name], rule) for name in start}
    shrink = min(1, limit / (torch.cat([*clipped.values()]).norm() + 1e-6)) if limit else 1
    for name in start:
        assert_near(rig[name], start[name] - clipped[name] * shrink, 1e-5 * (1 + size))


def test_a_limit_that_never_binds_changes_no_bit(data, tmp_path):
    train(data, tmp_path / "free")
    train(data, tmp_path / "limited", "--clip-tensor-norm", 41, "--clip-norm", 1000)
    assert_identical(last(tmp_path / "limited").model, last(tmp_path / "free").model)


def test_through_train_each_tensor_moves_by_its_limit_and_a_tied_one_once(data, tmp_path):
    tied = "--share-all-embeddings"
    train(data, tmp_path / "still", tied, updates=1, optimizer=["--optimizer=sgd", "--lr=0"])
    train(
        *(data, tmp_path / "moved", tied, "--update-freq", 2, "--log-norm-ratio"),
        *("--clip-tensor-norm", 0.001, "--clip-tensor-include", "decoder.*.weight"),
        *("--clip-tensor-exclude", "*.fc1.*"),
        updates=1,
        optimizer=SGD.split(),
    )
    before, after = (last(tmp_path / name).model for name in ("still", "moved"))
    moves = {name: (after[name] - before[name]).norm().item() for name in before}
    (ratios,) = curve(tmp_path / "moved", "norm_ratios")
    assert "encoder.embed_tokens.weight" in ratios
    assert len(ratios) == 13
    assert [moves[name] for name in ratios] == pytest.approx([0.001] * 13, rel=1e-2)
    assert min(moves[f"{side}.layers.0.fc1.weight"] for side in ("encoder", "decoder")) > 0.01
    assert record(tmp_path / "moved", "train")[0]["gnorm"] > 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--clip-tensor-norm 0", "above 0"),
        ("--clip-tensor-value 1 2", "not a range around 0"),
        ("--clip-tensor-value -1 1 --clip-tensor-norm 1", "Choose one"),
        ("--clip-tensor-relative", "needs --clip-tensor-norm"),
        ("--clip-tensor-norm-type l1", "needs --clip-tensor-norm"),
        ("--clip-tensor-norm 1 --clip-tensor-floor 1", "needs --clip-tensor-relative"),
        (
            "--clip-norm 1 --clip-tensor-exclude *bias",
            "needs --clip-tensor-norm, --clip-tensor-value or",
        ),
        ("--clip-tensor-norm 1 --clip-tensor-include encodr.*", "'encodr.*' matches no parameter"),
        ("--clip-tensor-norm 1 --clip-tensor-exclude bias", "'bias' matches no parameter"),
    ],
)
def test_flags_that_cannot_work_are_refused(data, tmp_path, flags, message):
    assert message in train(data, tmp_path, *flags.split(), status=2).err
    assert not list(tmp_path.glob("*.pt"))
