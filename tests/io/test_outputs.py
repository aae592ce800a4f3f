import bz2
import gzip
import lzma
import os
import signal
import subprocess
import sys

import pytest

from seqtrain.errors import InputError, RunError
from seqtrain.io import files, outputs
from tests.support.commands import child_environment


def write_directory(url, contents, *, merge=False, error=None):
    write = outputs.add_to_directory if merge else outputs.replace_directory
    with outputs.exclusive(url), write(url, "a".__eq__) as folder:
        for name, content in contents.items():
            (folder / name).write_bytes(content)
        if error:
            raise error


def contents_of(url):
    return {name: files.read_bytes(files.join(url, name)) for name in files.list_names(url)}


def assert_changes_only_on_success(place, kept, **how):
    old, new = {"a": b"old", "b": b"old"}, {"a": b"new", "c": b"new"}
    write_directory(place, old, **how)
    with pytest.raises(KeyboardInterrupt):
        write_directory(place, new, **how, error=KeyboardInterrupt)
    assert contents_of(place) == old
    write_directory(place, new, **how)
    assert contents_of(place) == new | kept
    assert files.list_names(os.path.dirname(place)) == ["a place"]


def test_a_directory_is_replaced_only_on_success(place):
    assert_changes_only_on_success(place, kept={})


def test_a_directory_is_added_to_only_on_success(tmp_path):
    assert_changes_only_on_success(tmp_path / "a place", kept={"b": b"old"}, merge=True)


@pytest.mark.parametrize("merge", [False, True])
def test_a_failed_directory_leaves_no_parents(tmp_path, merge):
    with pytest.raises(KeyboardInterrupt):
        write_directory(tmp_path / "x/y/z", {"a": b""}, merge=merge, error=KeyboardInterrupt)
    assert os.listdir(tmp_path) == []


def test_an_upload_that_fails_leaves_no_marker(bucket, server):
    write_directory(f"{bucket}/model", {"a": b"old", "b": b"old"})
    server.fails = lambda method, path: method == "PUT" and path.endswith("/c")
    with pytest.raises(RunError, match="cannot be written"):
        write_directory(f"{bucket}/model", {"a": b"new", "b": b"new", "c": b"new"})
    assert contents_of(f"{bucket}/model") == {"b": b"new"}


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".xz", lzma), (".bz2", bz2)])
def test_an_output_is_compressed_as_its_name_says(tmp_path, suffix, library):
    outputs.write_output(tmp_path / f"out{suffix}", "größer\n".encode())
    assert library.decompress((tmp_path / f"out{suffix}").read_bytes()).decode() == "größer\n"


@pytest.mark.parametrize("exists", [False, True])
def test_an_output_goes_through_a_link(tmp_path, exists):
    link, target = tmp_path / "link", tmp_path / "elsewhere/target"
    link.symlink_to(target)
    if exists:
        files.write_bytes(target, b"old")
    outputs.write_output(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (tmp_path / "out").touch(0o600)
    outputs.write_output(tmp_path / "out", b"new")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("stem", ["out", "ü" * 125])
def test_an_output_has_one_writer_by_any_of_its_names(tmp_path, impatient, stem):
    (tmp_path / "link").symlink_to(f"{stem}.1")
    with outputs.open_output(tmp_path / f"{stem}.1") as first:
        for name in (f"{stem}.1", "link"):
            with pytest.raises(InputError, match=f"{name}: .*process {os.getpid()} .* is writing"):
                outputs.write_output(tmp_path / name, b"second")
        outputs.write_output(tmp_path / f"{stem}.2", b"other")
        first.write(b"first")
    assert contents_of(tmp_path) == {"link": b"first", f"{stem}.1": b"first", f"{stem}.2": b"other"}


KILLED_WHILE_WRITING = """
import os, signal, sys
from pathlib import Path
from seqtrain.io import outputs
home = Path(sys.argv[1])
with (
    outputs.open_output(home / "same"),
    outputs.open_output(home / "other"),
    outputs.add_to_directory(home / "data", bool) as folder,
):
    (folder / "corpus").touch()
    os.kill(os.getpid(), signal.SIGTERM)
"""


def test_writing_an_output_removes_what_a_killed_writer_of_it_left(tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path]
    killed = subprocess.run(command, env=child_environment())
    assert killed.returncode == -signal.SIGTERM and len(list(tmp_path.rglob("*.partial"))) == 3

    outputs.write_output(tmp_path / "same", b"")
    with outputs.add_to_directory(tmp_path / "data", bool) as folder:
        (folder / "new").touch()
    assert os.listdir(tmp_path / "data") == ["new"]
    assert len(list(tmp_path.glob(".other.*"))) == 2 and len(os.listdir(tmp_path)) == 4
    outputs.write_output(tmp_path / "other", b"")
    assert sorted(os.listdir(tmp_path)) == ["data", "other", "same"]
