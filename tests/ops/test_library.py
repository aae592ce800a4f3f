import logging
import os
import platform
import shutil
from pathlib import Path

import pytest
import torch

from seqtrain.io.files import cache_home
from seqtrain.ops.cpu.library import Library, library_for
from tests.stored.test_version_1 import CHECKPOINT, EXPECTED
from tests.support.commands import TINY, curve, seqtrain

DROPOUTS = ("--dropout", 0.2, "--attention-dropout", 0.2, "--activation-dropout", 0.2)


@pytest.mark.skipif(platform.system() != "Linux", reason="the C kernels need Linux")
@pytest.mark.parametrize("extra", [(), ("--encoder-normalize-before", "--rdrop-alpha", 2)])
def test_c_kernels_leave_the_curve_alone(data, tmp_path, extra):
    assert library_for(torch.float32) is not None
    job = (*TINY, *DROPOUTS, *extra, "--cpu", "--pack", "--max-tokens", 256, "--max-update", 20)
    seqtrain("train", data, *job, "--save-dir", tmp_path / "c")
    seqtrain("train", data, *job, "--save-dir", tmp_path / "torch", "--no-c-kernels")
    for key in ("loss", "gnorm"):
        assert curve(tmp_path / "c", key) == pytest.approx(curve(tmp_path / "torch", key), abs=2e-4)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "'"])
def test_a_missing_or_failing_compiler_is_logged(monkeypatch, tmp_path, caplog, compiler):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    with caplog.at_level(logging.INFO, "seqtrain"):
        assert library_for.__wrapped__(torch.float32) is None
    assert "without the C kernels" in caplog.text
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.skipif(platform.system() != "Linux", reason="the C kernels need Linux")
def test_a_cached_library_that_is_cut_short_is_built_again(monkeypatch, tmp_path):
    whole = Path(library_for(torch.float32)._functions._name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cut = shutil.copytree(whole.parent, cache_home() / "kernels" / whole.parent.name) / whole.name
    os.truncate(cut, 5000)
    assert library_for.__wrapped__(torch.float32)._functions._name == str(cut)
    assert cut.stat().st_size == whole.stat().st_size


@pytest.mark.skipif(platform.system() != "Linux", reason="the C kernels need Linux")
@pytest.mark.parametrize("flags", [(), ("--no-c-kernels",)])
def test_decoding_can_do_without_the_kernels(monkeypatch, flags):
    calls, call = [], Library.call
    monkeypatch.setattr(Library, "call", lambda *words: calls.append(call(*words)))
    source, target = next(iter(EXPECTED["translations"].items()))
    outcome = seqtrain("translate", "--path", CHECKPOINT, "--cpu", *flags, stdin=source.encode())
    assert outcome.out == f"{target}\n" and bool(calls) != bool(flags)
