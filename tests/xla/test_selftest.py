"""`seqtrain selftest` on XLA's CPU device."""

import pytest

from tests.launch.processes import output_of, started

pytestmark = pytest.mark.slow


def test_the_device_agrees_with_the_cpu():
    with started("-m", "seqtrain", "selftest", "--tpu") as process:
        output = output_of(process, 0)
    lines = output.splitlines()
    topics = ["device", "versions", *["operation"] * 6, "short", "speed"]
    assert [line.split()[0] for line in lines] == topics, output
    assert "xla, CPU, in fp32" in lines[0] and "torch_xla" in lines[1]
    assert all("agrees" in line for line in lines[2:-1]), output
