"""What travels under --bf16-gradient-exchange. test_data_parallel.py has its loss curves."""

from unittest import mock

import pytest
import torch

from seqtrain.backends.data_parallel import DataParallel
from seqtrain.optim.precision import Precision
from tests.model.pairs import trainable_model


@pytest.mark.parametrize(("sends_bf16", "size"), [(False, 4), (True, 2)])
def test_gradients_take_half_the_bytes_and_counts_stay_exact(sends_bf16, size):
    sent = []

    def with_an_equal_worker(tensor, async_op=False):
        sent.append(tensor.nbytes)
        tensor.mul_(2)
        return mock.Mock()

    with mock.patch.multiple(
        "torch.distributed", all_reduce=with_an_equal_worker, broadcast=mock.Mock()
    ):
        cpu = torch.device("cpu")
        params = DataParallel(trainable_model(), Precision(), cpu, 6, 1000, sends_bf16=sends_bf16)
        params.sums.fill_(100_001)
        for parameter in params.trained:
            parameter.grad.fill_(1.5)
        params.all_reduce()
    assert params.sums.tolist() == [200_002] * 6
    assert all((parameter.grad == 3).all() for parameter in params.trained)
    elements = sum(buffer.grad.numel() for buffer in params.buffers)
    assert sum(sent) == pytest.approx(size * elements, abs=128)
