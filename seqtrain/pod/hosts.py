"""Follows one stage of a job on one host, across dropped connections."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum

from seqtrain.config.pod import PodSettings
from seqtrain.pod import agent
from seqtrain.pod.gcloud import Gcloud

AGENT_MISSING = (2, 127)
"""A host exits with one of these statuses if it lacks the bundle or Python."""


class Disruption(Enum):
    """The ways in which a stage can end without an exit status."""

    PREEMPTED = "the pod is gone"
    REBOOTED = "a host lost the job"
    UNREACHABLE = "a host stayed out of reach; a job that had started may still run"
    NO_SUCH_JOB = "a host has no such job, or no python3"
    NOT_CREATED = "--recreate-command kept failing, or the pod's state could not be read"


def log(message: str) -> None:
    sys.stderr.write(f"launcher: {message}\n")


def agent_command(job_id: str, *words: object) -> str:
    return " ".join(map(str, ["python3", agent.bundle_name(job_id), *words]))


class HostReader(threading.Thread):
    """Prints the reports of an agent's `command`, which takes an offset as its last word."""

    def __init__(self, settings: PodSettings, index: int, command: str) -> None:
        super().__init__(daemon=True)
        self.index = index
        self.result: int | Disruption | None = None
        self._gcloud, self._command = Gcloud(settings), command
        self._poll, self._timeout = settings.poll_interval, settings.timeout
        self._offset = 0
        self._stderr_tail: deque[str] = deque(maxlen=5)
        self._session: subprocess.Popen[bytes] | None = None
        self._disconnected, self._lock = threading.Event(), threading.Lock()

    def run(self) -> None:
        result: int | Disruption = Disruption.UNREACHABLE
        try:
            result = self._follow()
        finally:
            self.result = result

    def disconnect(self) -> None:
        """Close the ssh session. The stage keeps running."""
        with self._lock, contextlib.suppress(ProcessLookupError):
            self._disconnected.set()
            if self._session and self._session.poll() is None:
                os.killpg(self._session.pid, signal.SIGTERM)

    def _follow(self) -> int | Disruption:
        deadline = None
        while True:
            offset, began = self._offset, time.monotonic()
            result = self._run_session()
            if result is not None:
                return result
            pod = self._gcloud.read_pod()
            if pod.is_gone:
                return Disruption.PREEMPTED
            # New output, or a session that lasted, shows that the host was reachable.
            now = time.monotonic()
            was_reachable = self._offset > offset or now - began > self._timeout
            if deadline is None or was_reachable or pod.is_changing:
                deadline = now + self._timeout
            log(f"no connection to host {self.index}:\n  " + "\n  ".join(self._stderr_tail))
            if now > deadline or self._disconnected.wait(self._poll):
                return Disruption.UNREACHABLE

    def _run_session(self) -> int | Disruption | None:
        """Run one ssh session, and return the stage's result, or None if the connection dropped."""
        command = f"{self._command} {self._offset}"
        with self._lock:
            if self._disconnected.is_set():
                return Disruption.UNREACHABLE
            self._session = session = subprocess.Popen(
                self._gcloud.ssh(self.index, command),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self._stderr_tail.clear()
        with session:
            assert session.stdout and session.stderr
            stderr_lines = (line.decode(errors="replace").rstrip() for line in session.stderr)
            stderr_reader = threading.Thread(
                target=self._stderr_tail.extend, args=[stderr_lines], daemon=True
            )
            stderr_reader.start()
            results = [r for r in map(self._handle_report, session.stdout) if r is not None]
            stderr_reader.join()
        if self._disconnected.is_set():
            return Disruption.UNREACHABLE
        if not results and session.returncode in AGENT_MISSING:
            log(f"host {self.index} answered:\n  " + "\n  ".join(self._stderr_tail))
            # A host that has sent output did have the job, until a repair replaced its disk.
            return Disruption.REBOOTED if self._offset else Disruption.NO_SUCH_JOB
        return results[-1] if results else None

    def _handle_report(self, report: bytes) -> int | Disruption | None:
        """Ignore a report that a dropped connection cut short. The next session repeats it."""
        if line := re.fullmatch(agent.LINE + rb" (\d+) (\d+) (.*)\n", report):
            offset, length, text = int(line[1]), int(line[2]), line[3]
            # When gcloud reconnects by itself, it replays from where its command started.
            if offset == self._offset and length == len(text):
                self._offset += length + 1
                sys.stdout.buffer.write(b"[host %d] %s\n" % (self.index, text))
                sys.stdout.buffer.flush()
        if status := re.fullmatch(agent.EXIT + rb" (\d+)\.\n", report):
            return int(status[1])
        return Disruption.REBOOTED if report == agent.LOST + b"\n" else None


@contextlib.contextmanager
def following(hosts: Sequence[HostReader]) -> Iterator[None]:
    try:
        for host in hosts:
            host.start()
        yield
    finally:
        for host in hosts:
            host.disconnect()
