import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs

from seqtrain.errors import InputError, RunError
from seqtrain.io import cache, files


def test_what_is_written_can_be_listed_read_copied_and_removed(place):
    first, second = files.join(place, "one[1].pt"), files.join(place, "two")
    assert not files.exists(first) and files.list_names(place) == []
    files.write_bytes(first, b"content")
    files.copy(first, second)
    assert files.list_names(place) == ["one[1].pt", "two"]
    with files.open_for_reading(first) as file:
        assert file.read() == files.read_bytes(second) == b"content"
    files.remove(first)
    files.remove(first)
    assert files.list_names(place) == ["two"]


def test_a_write_that_breaks_off_leaves_the_old_file_and_nothing_else(place):
    url = files.join(place, "file")
    files.write_bytes(url, b"old")
    with pytest.raises(KeyboardInterrupt), files.write_atomically(url) as file:
        file.write(b"half of the new")
        file.flush()
        assert files.read_bytes(url) == b"old"
        raise KeyboardInterrupt
    assert files.list_names(place) == ["file"] and files.read_bytes(url) == b"old"


def test_a_missing_file_is_the_users_mistake(place):
    with pytest.raises(InputError, match=r"typo: cannot be read"):
        files.read_bytes(files.join(place, "typo"))


def test_a_file_is_synced_before_it_gets_its_name_and_its_directory_after(tmp_path, monkeypatch):
    target, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), target.exists())))
    files.write_bytes(target, b"content")
    (file, named_early), (directory, named_late) = synced
    assert (file.st_ino, file.st_size, named_early) == (target.stat().st_ino, 7, False)
    assert (directory.st_ino, named_late) == (tmp_path.stat().st_ino, True)


def test_a_pipe_is_written_into_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as reader:
        content = reader.submit(pipe.read_bytes)
        files.write_bytes(pipe, b"through")
        assert content.result() == b"through" and pipe.is_fifo()


def test_an_unknown_protocol_is_named():
    with pytest.raises(InputError, match="no storage protocol s4://"):
        files.exists("s4://bucket/file")


def test_every_operation_outlasts_passing_errors(bucket, server):
    url = f"{bucket}/file"

    def after_two_failures(operation, *arguments):
        count = itertools.count()
        server.fails = lambda method, path: next(count) < 2
        result = operation(*arguments)
        assert next(count) > 2
        return result

    after_two_failures(files.write_bytes, url, b"content")
    assert after_two_failures(files.exists, url)
    assert after_two_failures(files.read_bytes, url) == b"content"
    after_two_failures(files.copy, url, f"{bucket}/copy")
    after_two_failures(files.remove, url)
    assert after_two_failures(files.list_names, bucket) == ["copy"]
    assert after_two_failures(cache.local_file, f"{bucket}/copy").read_bytes() == b"content"


def test_the_s3_client_outlasts_more_failures_than_it_would_by_default(bucket, server, monkeypatch):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    count = itertools.count()
    server.fails = lambda method, path: next(count) < 5
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        files.write_bytes(f"{bucket}/file", b"content")
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
    assert next(count) == 6


def test_an_s3_object_that_is_replaced_while_it_is_read_is_read_again(bucket):
    url, starts = f"{bucket}/file", []
    files.write_bytes(url, b"o" * (1 << 20))

    def read_both_ends(file):
        starts.append(file.read(1))
        files.write_bytes(url, b"n" * (1 << 20))
        file.seek(-1, os.SEEK_END)
        return starts[-1] + file.read()

    assert files.read_parts(url, read_both_ends) == b"nn" and starts == [b"o", b"n"]


def test_a_store_that_stays_down_is_never_taken_for_an_empty_one(bucket, server):
    server.fails = lambda method, path: True
    for operation in (files.exists, files.list_names, files.read_bytes, cache.local_directory):
        with pytest.raises(RunError, match="cannot be read"):
            operation(f"{bucket}/run")
    with pytest.raises(RunError, match="cannot be written"):
        files.write_bytes(f"{bucket}/run", b"")


def test_remote_data_is_fetched_once_a_host_and_again_when_it_changes(bucket, server):
    def fetches(name):
        return server.requests.count(("GET", f"/{bucket[5:]}/data/{name}"))

    for name in ("a", "b", "c", "deeper/d"):
        files.write_bytes(f"{bucket}/data/{name}", b"old")
    with ThreadPoolExecutor(3) as workers:
        (folder,) = set(workers.map(cache.local_directory, [f"{bucket}/data"] * 3))
    assert sorted(os.listdir(folder)) == ["a", "b", "c"] and fetches("a") == fetches("b") == 1

    files.write_bytes(f"{bucket}/data/b", b"new")
    files.remove(f"{bucket}/data/c")
    assert cache.local_directory(f"{bucket}/data/") == folder
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"a": b"old", "b": b"new"}
    assert fetches("a") == 1


def test_missing_remote_data_is_named(bucket):
    with pytest.raises(InputError, match="typo"):
        cache.local_directory(f"{bucket}/typo")
