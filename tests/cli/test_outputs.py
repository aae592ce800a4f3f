"""The commands write through seqtrain.io.outputs, and read a save directory as a checkpoint."""

import gzip
import os

import pytest

from seqtrain.io import lock, outputs
from tests.stored.test_version_1 import CHECKPOINT, EXPECTED, STORED
from tests.support.commands import seqtrain

RUN = CHECKPOINT.parent


def test_a_translation_goes_compressed_through_a_link(tmp_path):
    (tmp_path / "out.gz").symlink_to("target.gz")
    source, target = next(iter(EXPECTED["translations"].items()))
    seqtrain("translate", "--path", RUN, "--cpu", "-o", tmp_path / "out.gz", stdin=source.encode())
    assert gzip.decompress((tmp_path / "target.gz").read_bytes()).decode() == f"{target}\n"
    assert (tmp_path / "out.gz").is_symlink()


@pytest.mark.parametrize(
    "words",
    [
        ("translate", "--path", RUN, "--cpu", "--output"),
        ("average", "--inputs", CHECKPOINT, "--output"),
        ("export", "--path", RUN, "--format", "fairseq", "--output"),
        ("export", "--path", RUN, "--format", "hf", "--output"),
        ("compare", RUN, RUN, "--json"),
        ("validate", STORED / "data", "--path", RUN, "--cpu", "--metrics-file"),
    ],
)
def test_an_output_that_another_command_writes_is_refused(tmp_path, monkeypatch, words):
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0)
    with outputs.exclusive(tmp_path / "out"):
        assert "out: another job" in seqtrain(*words, tmp_path / "out", status=2).err
    assert os.listdir(tmp_path) == []
