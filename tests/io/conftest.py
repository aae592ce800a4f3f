import pytest

from seqtrain.io import files, lock
from tests.support.bucket import serving


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


@pytest.fixture
def bucket(server, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "RETRY_PAUSES", (0, 0, 0))
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(server, "fails", lambda method, path: False)
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    return server.new_bucket()


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path, monkeypatch):
    """A directory that does not exist yet."""
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0.1)
    base = tmp_path if request.param == "disk" else request.getfixturevalue("bucket")
    return f"{base}/a place"
