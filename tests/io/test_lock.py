import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from seqtrain.errors import InputError, RunError
from seqtrain.io import cache, files, lock
from tests.support.commands import child_environment

HOLDER = """
import sys
from seqtrain.io import lock
lock.BEAT_SECONDS = 0.2
held = lock.lock_directory(sys.argv[1])
print("held", flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_live_job_keeps_others_out_and_a_killed_one_does_not(place, monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", HOLDER, place]
    with subprocess.Popen(command, env=child_environment(), **pipes) as holder:
        try:
            assert holder.stdout.readline() == b"held\n"
            with monkeypatch.context() as patient, pytest.raises(InputError) as refusal:
                patient.setattr(lock, "SILENT_BEATS", 500)
                lock.lock_directory(place)
            assert f"process {holder.pid} on" in str(refusal.value)
        finally:
            holder.kill()
    assert files.list_names(place) == [lock.LOCK_NAME]
    lock.lock_directory(place).release()
    assert files.list_names(place) == []


def test_a_stalled_job_that_lost_its_lease_is_told_and_leaves_it_alone(bucket):
    stalled = lock.lock_directory(bucket)
    stalled._released.set()  # No more renewals, as when its host freezes.
    stalled._thread.join()
    successor = lock.lock_directory(bucket)
    with pytest.raises(RunError, match="taken over"):
        stalled.confirm()
    stalled.release()
    assert files.list_names(bucket) == [lock.LOCK_NAME]
    successor.confirm()
    successor.release()


def test_a_job_whose_directory_was_cleared_and_taken_is_told(tmp_path):
    first = lock.lock_directory(f"{tmp_path}/run")
    shutil.rmtree(tmp_path / "run")
    second = lock.lock_directory(f"{tmp_path}/run")
    with pytest.raises(RunError, match="taken over"):
        first.confirm()
    first.release()
    second.confirm()
    second.release()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_disk_without_file_locks_gets_a_lease(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "SILENT_BEATS", 500)
    held = lock.lock_directory(str(tmp_path))
    with pytest.raises(InputError, match="is running in this save directory"):
        lock.lock_directory(str(tmp_path))
    held.release()

    built = []
    with ThreadPoolExecutor(2) as workers:
        folder = tmp_path / "cached"
        jobs = [
            workers.submit(
                cache.built_folder, folder, lambda new: built.append((new / "a").touch())
            )
            for _ in range(2)
        ]
    assert [job.result() for job in jobs] == [folder] * 2 and len(built) == 1
    assert os.listdir(tmp_path) == ["cached"]


@pytest.mark.parametrize("left", [None, {"host": "gone", "pid": 1, "token": "dead", "beat": 9}])
@pytest.mark.parametrize("store", ["bucket", "gs_bucket"])
def test_of_jobs_that_start_together_one_gets_the_lease(request, monkeypatch, store, left):
    directory = request.getfixturevalue(store)
    if left:
        files.write_bytes(f"{directory}/{lock.LOCK_NAME}", json.dumps(left).encode())
    # Both have seen the lease absent, or expired, before either goes on.
    system = fsspec.core.url_to_fs(directory)[0]
    together, waited = threading.Barrier(2, timeout=60), set()

    def after_the_other(step):
        def wait_and_step(*arguments, **options):
            if threading.get_ident() not in waited:
                waited.add(threading.get_ident())
                together.wait()
            return step(*arguments, **options)

        return wait_and_step

    if left:
        monkeypatch.setattr(lock.Lease, "_take_over", after_the_other(lock.Lease._take_over))
    else:
        monkeypatch.setattr(system, "pipe_file", after_the_other(system.pipe_file))
        monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url: (system, url[5:]))
    with ThreadPoolExecutor(2) as jobs:
        starts = [jobs.submit(lock.lock_directory, directory) for _ in range(2)]
    (winner,) = (start.result() for start in starts if not start.exception())
    (refusal,) = filter(None, (start.exception() for start in starts))
    assert "is running in this save directory" in str(refusal) and len(waited) == 2
    winner.confirm()
    winner.release()
    assert files.list_names(directory) == []


def test_a_lock_of_another_host_says_how_to_go_on(tmp_path, impatient):
    held, path = lock.lock_directory(str(tmp_path)), tmp_path / lock.LOCK_NAME
    path.write_text(json.dumps({"host": "node7", "pid": 1}))
    with pytest.raises(InputError, match=f"If that host is down.*: delete {path}"):
        lock.lock_directory(str(tmp_path))
    path.unlink()
    lock.lock_directory(str(tmp_path)).release()
    held.release()


def test_a_job_whose_directory_was_cleared_locks_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0)
    held = lock.lock_directory(f"{tmp_path}/run")
    shutil.rmtree(tmp_path / "run")
    with ThreadPoolExecutor(1) as saver:
        saver.submit(held.confirm).result()
    with pytest.raises(InputError, match=f"process {os.getpid()} on"):
        lock.lock_directory(f"{tmp_path}/run")
    held.release()
    assert os.listdir(tmp_path / "run") == []
