"""The program that runs on each host, from the bundle that the launcher copied there.

    python3 BUNDLE follow STAGE OFFSET      start the stage if needed, and report its output
    python3 BUNDLE stop                     end the stage that is running
    python3 AGENT jobs                      describe this host's jobs, in JSON
    python3 AGENT show JOB STAGE OFFSET     report a stage's output so far
    python3 AGENT watch JOB STAGE OFFSET    report a stage's output until it ends

AGENT is a link to the latest bundle, for a caller that does not know a job's name.

A stage's command and variables may hold secrets. They arrive in a launch file beside the bundle,
which is removed before the command starts.

A stage is detached from the ssh session. Each command is safe to repeat, as gcloud does when a
connection drops. This file must run on the host's own Python, which may be as old as 3.8.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

LINE, EXIT, LOST = b"@line", b"@exit", b"@lost"
"""A report is "@line OFFSET LENGTH TEXT", "@exit STATUS.", or "@lost" after a reboot.

The length and the full stop show whether a report arrived whole.
"""
HOME_FOLDER = "seqtrain-pod"
AGENT = f"{HOME_FOLDER}/agent.pyz"
ENTRY_SCRIPTS = ("train.py", "train_tpu.py")
STAGES = ("install", "run")
POLL_SECONDS = 0.05
_PREFIX = "seqtrain-"


def bundle_name(job_id: str) -> str:
    return f"{_PREFIX}{job_id}.pyz"


def launch_file_name(job_id: str, stage: str) -> str:
    return f"{_PREFIX}{job_id}.{stage}.json"


def _job_id(bundle: Path) -> str:
    return bundle.stem[len(_PREFIX) :]


class Stage:
    def __init__(self, bundle: Path, name: str) -> None:
        self.bundle, self.name = bundle, name
        self.base = Path.home() / HOME_FOLDER
        folder = self.base / "jobs" / bundle.stem
        folder.mkdir(parents=True, exist_ok=True)
        self.launch_file = bundle.with_name(launch_file_name(_job_id(bundle), name))
        self.stop_request = folder / "stop"
        self.log, self.lock, self.status = (
            folder / f"{name}.{kind}" for kind in ("log", "lock", "status")
        )

    def follow(self, offset: int) -> None:
        while not self.log.exists():
            self._start_once()
        self.launch_file.unlink(missing_ok=True)  # A launcher that attaches sends it again.
        self._report_output(offset, until_end=True)
        result = b"%s %s." % (EXIT, self.status.read_bytes()) if self.status.exists() else LOST
        sys.stdout.buffer.write(result + b"\n")

    def show(self, offset: int, *, until_end: bool) -> None:
        if self.log.exists():
            self._report_output(offset, until_end=until_end)
        sys.stdout.buffer.write(EXIT + b" 0.\n")

    def state(self) -> int | str:
        """Return "running", the exit status, or "lost". The stage must have started."""
        if self._is_running():
            return "running"
        return int(self.status.read_text()) if self.status.exists() else "lost"

    def _report_output(self, offset: int, *, until_end: bool) -> None:
        sys.stdout.buffer.write(b"\n")  # An earlier session may have left a report unfinished.
        with self.log.open("rb") as log:
            log.seek(offset)
            while self._is_running():
                _report_lines(log, include_partial=False)
                if not until_end:
                    return
                time.sleep(POLL_SECONDS)
            _report_lines(log, include_partial=True)

    def _is_running(self) -> bool:
        """The stage's supervisor holds the lock for as long as it lives. Readers share it."""
        with self.lock.open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False

    def _start_once(self) -> None:
        with self.lock.open("a") as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.log.exists():
                return
            if not self.launch_file.exists():
                print(f"{self.launch_file} is missing", file=sys.stderr)
                sys.exit(2)
            _link(Path.home() / AGENT, self.bundle)
            with self.launch_file.open("rb") as launch, self.log.open("ab") as log:
                subprocess.Popen(
                    [sys.executable, str(self.bundle), "supervise", self.name],
                    stdin=launch,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )

    def supervise(self) -> None:
        try:
            status = self._run()
        except OSError as error:
            print(f"cannot start: {error}", flush=True)
            status = 127
        unfinished = self.status.with_suffix(".part")
        unfinished.write_text(str(status if status >= 0 else 128 - status))
        unfinished.replace(self.status)

    def _run(self) -> int:
        self.launch_file.unlink(missing_ok=True)
        job, launch = _read_job(self.bundle), json.load(sys.stdin)
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())  # This frees the file.
        process = subprocess.Popen(
            launch["command"],
            cwd=self._unpack_source() if self.name == "install" else Path.home(),
            env={
                **os.environ,
                "PATH": f"{self.base / 'env' / 'bin'}:{os.environ['PATH']}",
                "PYTHONUNBUFFERED": "1",
                **launch["env"],
            },
            start_new_session=True,
        )
        while process.poll() is None and not self.stop_request.exists():
            time.sleep(POLL_SECONDS)
        for number in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(job["grace"])
        return process.wait()

    def _unpack_source(self) -> Path:
        checkout = self.base / "checkout"
        shutil.rmtree(checkout, ignore_errors=True)
        with zipfile.ZipFile(self.bundle) as bundle:
            bundle.extractall(self.base, [name for name in bundle.namelist() if "/" in name])
        for name in ENTRY_SCRIPTS:  # The job's command runs in the home folder.
            with contextlib.suppress(FileExistsError):
                (Path.home() / name).symlink_to(checkout / name)
        return checkout


def _link(path: Path, target: Path) -> None:
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.symlink_to(target)
    unfinished.replace(path)


def _read_job(bundle: Path) -> dict[str, Any]:
    with zipfile.ZipFile(bundle) as archive:
        return dict(json.loads(archive.read("job.json")))


def _report_lines(log: BinaryIO, include_partial: bool) -> None:
    for line in iter(log.readline, b""):
        if not line.endswith(b"\n") and not include_partial:
            log.seek(-len(line), os.SEEK_CUR)
            break
        text = line.rstrip(b"\n")
        sys.stdout.buffer.write(b"%s %d %d %s\n" % (LINE, log.tell() - len(line), len(text), text))
    sys.stdout.buffer.flush()


def _describe_jobs() -> dict[str, Any]:
    """Describe the jobs, oldest first, each with the stages that have started."""
    jobs = {}
    for bundle in sorted(Path.home().glob(bundle_name("*")), key=os.path.getmtime):
        stages = [Stage(bundle, name) for name in STAGES]
        if states := {stage.name: stage.state() for stage in stages if stage.log.exists()}:
            command = _read_job(bundle)["stages"]["run"]
            jobs[_job_id(bundle)] = {"command": command, "stages": states}
    return jobs


def main(bundle: Path, action: str, *words: str) -> None:
    if action == "follow":
        Stage(bundle, words[0]).follow(int(words[1]))
    elif action == "supervise":
        Stage(bundle, words[0]).supervise()
    elif action == "stop":
        Stage(bundle, "run").stop_request.touch()
    elif action == "jobs":
        print("\n" + json.dumps(_describe_jobs()))  # A login script may have printed first.
    elif action in ("show", "watch"):
        job_id, name, offset = words
        stage = Stage(Path.home() / bundle_name(job_id), name)
        stage.show(int(offset), until_end=action == "watch")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(Path(sys.argv[0]).resolve(), *sys.argv[1:])
