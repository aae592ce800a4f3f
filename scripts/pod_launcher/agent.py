"""Runs on a host, out of the bundle that the launcher copied there.

    python3 BUNDLE follow STAGE OFFSET   start the stage unless it was, and report its output
    python3 BUNDLE stop                  end whichever stage runs

A stage runs apart from the ssh session. Asking twice is harmless, which matters because gcloud
repeats a command whose connection dropped. This file must run on a host's Python, from 3.8 on.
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
POLL_SECONDS = 0.05


class Stage:
    def __init__(self, bundle: Path, name: str) -> None:
        self.bundle, self.name = bundle, name
        self.base = Path.home() / HOME_FOLDER
        folder = self.base / "jobs" / bundle.stem
        folder.mkdir(parents=True, exist_ok=True)
        self.stop_request = folder / "stop"
        self.log, self.lock, self.status = (
            folder / f"{name}.{kind}" for kind in ("log", "lock", "status")
        )

    def follow(self, offset: int) -> None:
        sys.stdout.buffer.write(b"\n")  # ends a report that an earlier session left unfinished
        while not self.log.exists():
            self._is_running()
        with self.log.open("rb") as log:
            log.seek(offset)
            while self._is_running():
                _report_lines(log, to_the_end=False)
                time.sleep(POLL_SECONDS)
            _report_lines(log, to_the_end=True)
        result = b"%s %s." % (EXIT, self.status.read_bytes()) if self.status.exists() else LOST
        sys.stdout.buffer.write(result + b"\n")

    def _is_running(self) -> bool:
        """The supervisor holds the lock for as long as it lives. The first to ask starts it."""
        with self.lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            if self.log.exists():
                return False
            with self.log.open("ab") as log:
                subprocess.Popen(
                    [sys.executable, str(self.bundle), "supervise", self.name],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
            return True

    def supervise(self) -> None:
        try:
            status = self._run()
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"cannot start: {error}", flush=True)
            status = 127
        unfinished = self.status.with_suffix(".part")
        unfinished.write_text(str(status if status >= 0 else 128 - status))
        unfinished.replace(self.status)

    def _run(self) -> int:
        checkout, venv = self.base / "checkout", self.base / "env"
        with zipfile.ZipFile(self.bundle) as bundle:
            job: dict[str, Any] = json.loads(bundle.read("job.json"))
            if self.name == "install":
                shutil.rmtree(checkout, ignore_errors=True)
                bundle.extractall(self.base, [n for n in bundle.namelist() if "/" in n])
        process = subprocess.Popen(
            job["stages"][self.name],
            cwd=checkout if self.name == "install" else Path.home(),
            env={
                **os.environ,
                "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
                "PYTHONUNBUFFERED": "1",
                **job["env"],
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


def _report_lines(log: BinaryIO, to_the_end: bool) -> None:
    for line in iter(log.readline, b""):
        if not line.endswith(b"\n") and not to_the_end:
            log.seek(-len(line), os.SEEK_CUR)
            break
        text = line.rstrip(b"\n")
        sys.stdout.buffer.write(b"%s %d %d %s\n" % (LINE, log.tell() - len(line), len(text), text))
    sys.stdout.buffer.flush()


def main(bundle: str, action: str, name: str = "run", offset: str = "0") -> None:
    stage = Stage(Path(bundle).resolve(), name)
    if action == "follow":
        stage.follow(int(offset))
    elif action == "supervise":
        stage.supervise()
    else:
        stage.stop_request.touch()


if __name__ == "__main__":
    main(*sys.argv)
