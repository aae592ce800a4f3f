import pytest

from tests.launch.pod import StandInPod


@pytest.fixture
def pod(tmp_path):
    return StandInPod(tmp_path)
