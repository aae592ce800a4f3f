import os

import pytest

# Tiny graphs gain nothing from optimisation, and compiling is what these tests spend time on.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """Return a folder that all of pytest's workers share, so that each launch happens once."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
