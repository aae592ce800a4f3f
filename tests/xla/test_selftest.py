"""`seqtrain selftest` on XLA's CPU device."""

import pytest

from tests.launch.forks import seqtrain_fork

pytestmark = pytest.mark.slow


def test_the_device_agrees_with_the_cpu(tmp_path):
    output = seqtrain_fork(tmp_path / "log", "selftest", "--tpu")
    lines = output.splitlines()
    topics = ["device", "versions", *["operation"] * 6, "short", "speed"]
    assert [line.split()[0] for line in lines] == topics, output
    assert "xla, CPU, in fp32" in lines[0] and "torch_xla" in lines[1]
    assert all("agrees" in line for line in lines[2:-1]), output
