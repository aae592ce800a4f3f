import pytest

from tests.pod.stand_in import StandInPod


@pytest.fixture
def pod(tmp_path):
    return StandInPod(tmp_path)
