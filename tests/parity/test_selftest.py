from unittest import mock

import pytest

from seqtrain.ops.cpu.c_ops import COps
from tests.support.commands import seqtrain


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("seqtrain.parity.selftest._TIMED_SECONDS", 1e-6)


def test_a_sound_cpu_passes(work, tmp_path):
    lines = seqtrain("selftest", "--cpu", "--precision", "fp32").out.splitlines()
    topics = ["device", "versions", *["operation"] * 6, "short", "speed"]
    assert [line.split()[0] for line in lines] == topics
    assert "in fp32" in lines[0] and all("agrees" in line for line in lines[2:-1])
    assert not list(tmp_path.iterdir())


def test_a_wrong_operation_shows_alone_and_in_the_run():
    with mock.patch.object(COps, "dropout", lambda _, x, dropout, residual=None: x):
        outcome = seqtrain("selftest", "--cpu", "--precision", "fp32", status=3)
    assert "linear: agrees" in outcome.out and "DIFFERS" in outcome.out
    assert "in: dropout, norm, the short run." in outcome.err
