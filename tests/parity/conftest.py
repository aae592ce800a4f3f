import pytest

from seqtrain.parity import runs
from tests.parity.quick_starts import run_module_quickly


@pytest.fixture
def quick_starts(monkeypatch):
    monkeypatch.setattr(runs, "run_module", run_module_quickly)
