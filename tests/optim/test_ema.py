import pytest
import torch

from tests.support.commands import TINY, seqtrain

JOB = (*TINY, "--cpu", "--max-tokens", 256, "--disable-validation")
EMA = ("--store-ema", "--ema-decay", 0.75)


def load(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize(
    ("extra", "every"), [((), 2), (("--bf16",), 1), (("--sparse-embed-grad",), 1)]
)
def test_the_average_follows_its_formula_through_a_resume(data, tmp_path, extra, every):
    job = (*JOB, *EMA, *extra, "--ema-start-update", 3, "--ema-update-freq", every)
    job += ("--save-interval-updates", 1)
    for updates in (4, 6):
        seqtrain("train", data, *job, "--max-update", updates, "--save-dir", tmp_path)
    weights = [load(next(tmp_path.glob(f"checkpoint_*_{n}.pt")))["model"] for n in range(2, 7)]
    last, model = tmp_path / "checkpoint_last.pt", tmp_path / "ema.pt"
    seqtrain("average", "--ema", "--inputs", last, "--output", model)
    for name, actual in load(model)["model"].items():
        expected = weights[0][name]
        for later in weights[every::every]:
            expected = 0.75 * expected + 0.25 * later[name]
        torch.testing.assert_close(actual, expected)


def test_a_skipped_update_leaves_the_average_alone(data, tmp_path):
    averages = []
    for scale in (2**10, 2**24):
        folder = tmp_path / str(scale)
        flags = ("--fp16", "--fp16-init-scale", scale, "--max-update", 1, "--save-dir", folder)
        seqtrain("train", data, *JOB, *EMA, *flags)
        checkpoint = load(folder / "checkpoint_last.pt")
        name = "decoder.layers.0.fc2.bias"
        averages.append((checkpoint["ema"][name] - checkpoint["model"][name]).abs().median())
    # Adam's first step moves a weight by the learning rate. The average lags by 0.75 of it.
    assert averages == pytest.approx([0.75 * 0.003] * 2, rel=1e-2)


def test_refusals(data, tmp_path):
    job = ("train", data, *JOB, "--max-update", 1, "--save-dir", tmp_path)
    assert "--store-ema" in seqtrain(*job, "--ema-decay", 0.9, status=2).err
    assert "needs dropout" in seqtrain(*job, "--rdrop-alpha", 1, "--dropout", 0, status=2).err
    seqtrain(*job)
    files = ("--inputs", tmp_path / "checkpoint_last.pt", "--output", tmp_path / "ema.pt")
    assert "no moving average" in seqtrain("average", "--ema", *files, status=2).err
