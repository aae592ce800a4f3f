import pytest

from seqtrain.io import lock
from tests.support import bucket as s3
from tests.support import gcs


@pytest.fixture(scope="module")
def server():
    with s3.serving() as running:
        yield running


@pytest.fixture(scope="module")
def google():
    with gcs.serving() as running:
        yield running


@pytest.fixture
def impatient(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0.1)
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def bucket(server, impatient, monkeypatch):
    monkeypatch.setattr(server, "fails", lambda method, path: False)
    return server.new_bucket()


@pytest.fixture
def gs_bucket(google, impatient, monkeypatch):
    monkeypatch.setattr(google, "before", lambda operation, request: None)
    google.uploads.clear()
    google.downloads.clear()
    return google.new_bucket()


@pytest.fixture(params=["disk", "bucket", "gs_bucket"])
def place(request, tmp_path, impatient):
    """A directory that does not exist yet."""
    base = tmp_path if request.param == "disk" else request.getfixturevalue(request.param)
    return f"{base}/a place"
