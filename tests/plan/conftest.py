import shutil

import pytest

from tests.plan.runs import save
from tests.support.corpora import make_data


@pytest.fixture(scope="session")
def other_data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("other"), "--joined-dictionary", train=80)


@pytest.fixture
def folder(data, other_data, tmp_path, monkeypatch):
    """Works in a folder with the data directories `data` and `other`, and the model base.pt."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    shutil.copytree(data, "data")
    shutil.copytree(other_data, "other")
    save("data --encoder-embed-dim 32 --decoder-embed-dim 32 --save-dir base", "base.pt")
    return tmp_path
