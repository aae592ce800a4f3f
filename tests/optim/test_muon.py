import pytest
import torch

from seqtrain.optim.optimizers import orthogonalize
from tests.support.commands import TINY, curve, seqtrain


@pytest.mark.parametrize("shape", [(64, 64), (32, 96), (96, 32)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.11), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_three_steps_come_close_to_the_polar_factor(shape, dtype, error, size):
    """One singular value stands out, as in a gradient."""
    random = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(random, full_matrices=False)
    values = torch.cat([torch.ones(1), torch.linspace(0.2, 0.025, values.shape[1] - 1)])
    found = orthogonalize(left * values @ right * size, dtype, 3)
    assert torch.linalg.matrix_norm(found - left @ right, 2).max() < error


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_three_steps_bear_a_gradient_of_rank_one_or_of_zeros(dtype):
    columns = torch.randn(50, 64, 1, generator=torch.Generator().manual_seed(0))
    found = orthogonalize(columns @ columns.flip(0).mT, dtype, 3)
    assert torch.linalg.matrix_norm(found, 2).max() < 1.3
    assert not orthogonalize(torch.zeros(1, 8, 8), dtype, 3).any()


def test_the_flag_chooses_the_steps(data, tmp_path):
    job = "train", data, *TINY, "--optimizer", "muon", "--max-tokens", 256, "--max-update", 8
    for steps in (3, 5):
        seqtrain(*job, "--muon-steps", steps, "--save-dir", tmp_path / str(steps))
    three, five = curve(tmp_path / "3"), curve(tmp_path / "5")
    assert three != five and three == pytest.approx(five, abs=0.1)
    assert "must be 3 or 5" in seqtrain(*job, "--muon-steps", 4, status=2).err
