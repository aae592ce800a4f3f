"""`compare` on two checkpoints."""

import json

import pytest
import torch

from seqtrain.metrics.tolerances import DEFAULTS
from tests.parity.jobs import PADDED
from tests.support.commands import seqtrain

FC1, FC2 = "decoder.layers.0.fc1.weight", "encoder.layers.0.fc2.weight"


@pytest.fixture(scope="module")
def saved(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    seqtrain("train", data, *PADDED, "--max-update=3", "--save-dir", folder)
    return folder / "checkpoint_last.pt"


def compared(saved, tmp_path, change, *flags, status):
    content = torch.load(saved, weights_only=True)
    change(content["model"])
    torch.save(content, tmp_path / "other.pt")
    report = tmp_path / "r.json"
    seqtrain("compare", saved, tmp_path / "other.pt", "--json", report, *flags, status=status)
    return json.loads(report.read_text())


def test_tensors_are_ranked_by_their_relative_gap(saved, tmp_path):
    def shrink(model):
        model[FC1] = model[FC1] * 0.9
        model[FC2] = model[FC2] * 0.5

    report = compared(saved, tmp_path, shrink, status=3)
    top = [(tensor["name"], tensor["relative"]) for tensor in report["tensors"][:2]]
    assert top == [(FC2, pytest.approx(0.5)), (FC1, pytest.approx(0.1, rel=1e-5))]
    assert {tensor["relative"] for tensor in report["tensors"][2:]} == {0}
    assert report["summary"].startswith("2 of ")
    compared(saved, tmp_path, shrink, "--weight-tolerance=0.6", status=0)


@pytest.mark.parametrize(("share", "status"), [(0.7, 0), (1.5, 3)])
def test_a_tensor_may_differ_up_to_the_default_tolerance(saved, tmp_path, share, status):
    def shrink(model):
        model[FC1] = model[FC1] * (1 - share * DEFAULTS["fp32"].weights)

    compared(saved, tmp_path, shrink, status=status)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda model: model[FC1][0].fill_(torch.nan), "not finite"),
        (lambda model: model.pop(FC1), "only in A"),
        (lambda model: model.update({FC1: model[FC1][:1].clone()}), "against [1, 32]"),
    ],
)
def test_a_broken_tensor_fails_under_any_tolerance(saved, tmp_path, change, problem):
    first = compared(saved, tmp_path, change, "--weight-tolerance=1e9", status=3)["tensors"][0]
    assert first["name"] == FC1
    assert problem in first["problem"]


def test_a_checkpoint_equals_its_export_to_fairseq(saved, tmp_path):
    seqtrain("export", "--format=fairseq", "--path", saved, "--output", tmp_path / "exported")
    out = seqtrain("compare", saved, tmp_path / "exported", "--weight-tolerance=0").out
    assert out.splitlines()[-1].startswith("0 of ")


def test_two_trainings(saved, data, tmp_path):
    for name, flags, status in (("same", ["--checkpoint-activations"], 0), ("b", ["--seed=2"], 3)):
        seqtrain("train", data, *PADDED, "--max-update=3", *flags, "--save-dir", tmp_path / name)
        done = seqtrain("compare", saved, tmp_path / name / saved.name, status=status)
    assert "--seed differs: 1 against 2" in done.out


def test_refusals(saved, tmp_path):
    (tmp_path / "cut.pt").write_bytes(saved.read_bytes()[:500])
    for words, message in (
        ([saved.parent], "the other is not"),
        ([saved, "--loss-tolerance=1"], "does not apply to checkpoints"),
        ([tmp_path / "absent.pt"], "absent.pt"),
        ([tmp_path / "cut.pt"], "cut.pt"),
        ([saved, "--json", saved], "would replace"),
    ):
        assert message in seqtrain("compare", saved, *words, status=2).err
