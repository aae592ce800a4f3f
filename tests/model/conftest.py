import pytest

from seqtrain.ops.cpu.c_ops import COps
from seqtrain.ops.cpu.torch_ops import TorchCpuOps
from seqtrain.ops.reference import Ops


@pytest.fixture(scope="session", params=[Ops, TorchCpuOps, COps], ids=["portable", "torch", "c"])
def ops(request):
    return request.param()
