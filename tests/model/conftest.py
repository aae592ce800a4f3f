import pytest

from seqtrain.backends.cpu.c_kernels import CKernels
from seqtrain.backends.cpu.kernels import CpuKernels
from seqtrain.model.kernels import Kernels


@pytest.fixture(
    scope="session", params=[Kernels, CpuKernels, CKernels], ids=["portable", "torch", "c"]
)
def kernels(request):
    return request.param()
