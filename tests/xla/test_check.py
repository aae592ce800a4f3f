"""`seqtrain check` with SPMD. tests/parity checks replicas, from another interpreter."""

import pytest

from seqtrain.parity import runs
from tests.parity.quick_starts import run_module_quickly
from tests.parity.test_backends import assert_100_updates_agree

pytestmark = pytest.mark.slow


def test_100_updates_with_all_dropouts(data, tmp_path, monkeypatch):
    monkeypatch.delenv("SEQTRAIN_XLA_PYTHON", raising=False)
    monkeypatch.setattr(runs, "run_module", run_module_quickly)
    # The layer probe is left out, since it would compile a graph for each tensor that it gathers.
    assert_100_updates_agree("spmd", "spmd:2+--max-compiles=30", data, tmp_path)
