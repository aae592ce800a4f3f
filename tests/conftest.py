import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.support.corpora import make_data

# torch_xla must never look for a TPU here.
os.environ["PJRT_DEVICE"] = "CPU"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],  # explaining a failure takes minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """200 training pairs to reverse, under one joined dictionary. Tests must not change it."""
    return make_data(tmp_path_factory.mktemp("data"), "--joined-dictionary")
