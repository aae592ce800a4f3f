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
from enum import Enum, auto

from pod_launcher import agent
from pod_launcher.bundle import bundle_name
from pod_launcher.gcloud import Gcloud

AGENT_MISSING = (2, 127)
"""What the host answers when it lacks the bundle, or Python."""


class Trouble(Enum):
    """How a stage can end without an exit status."""

    PREEMPTED = auto()
    REBOOTED = auto()
    UNREACHABLE = auto()
    NO_SUCH_JOB = auto()


def say(message: str) -> None:
    sys.stderr.write(f"launcher: {message}\n")


def agent_command(job_id: str, *words: object) -> str:
    return " ".join(map(str, ["python3", bundle_name(job_id), *words]))


class Host(threading.Thread):
    def __init__(
        self, gcloud: Gcloud, index: int, job_id: str, stage: str, *, poll: float, timeout: float
    ) -> None:
        super().__init__(daemon=True)
        self.index = index
        self.ending: int | Trouble | None = None
        self._gcloud, self._job_id, self._stage = gcloud, job_id, stage
        self._poll, self._timeout = poll, timeout
        self._offset = 0
        self._chatter: deque[str] = deque(maxlen=5)
        self._session: subprocess.Popen[bytes] | None = None
        self._left, self._guard = threading.Event(), threading.Lock()

    def run(self) -> None:
        ending: int | Trouble = Trouble.UNREACHABLE
        try:
            ending = self._follow()
        finally:
            self.ending = ending

    def leave(self) -> None:
        """Hang up. The stage goes on."""
        with self._guard, contextlib.suppress(ProcessLookupError):
            self._left.set()
            if self._session and self._session.poll() is None:
                os.killpg(self._session.pid, signal.SIGTERM)

    def _follow(self) -> int | Trouble:
        deadline = None
        while True:
            offset, began = self._offset, time.monotonic()
            ending = self._listen()
            if ending is not None:
                return ending
            if self._gcloud.look().is_gone:
                return Trouble.PREEMPTED
            # New output, or a session that lasted, shows that the host was within reach.
            now = time.monotonic()
            if deadline is None or self._offset > offset or now - began > self._timeout:
                deadline = now + self._timeout
            say(f"no connection to host {self.index}:\n  " + "\n  ".join(self._chatter))
            if now > deadline or self._left.wait(self._poll):
                return Trouble.UNREACHABLE

    def _listen(self) -> int | Trouble | None:
        """One ssh session; None if it dropped."""
        command = agent_command(self._job_id, "follow", self._stage, self._offset)
        with self._guard:
            if self._left.is_set():
                return Trouble.UNREACHABLE
            self._session = session = subprocess.Popen(
                self._gcloud.ssh(self.index, command),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self._chatter.clear()
        with session:
            assert session.stdout and session.stderr
            chatter = (line.decode(errors="replace").rstrip() for line in session.stderr)
            listener = threading.Thread(target=self._chatter.extend, args=[chatter], daemon=True)
            listener.start()
            endings = [e for line in session.stdout if (e := self._take(line)) is not None]
            listener.join()
        if self._left.is_set():
            return Trouble.UNREACHABLE
        if not endings and session.returncode in AGENT_MISSING:
            say(f"host {self.index} answered:\n  " + "\n  ".join(self._chatter))
            return Trouble.NO_SUCH_JOB
        return endings[-1] if endings else None

    def _take(self, report: bytes) -> int | Trouble | None:
        """Ignores what a dropped connection cut short; the next session repeats it."""
        if line := re.fullmatch(agent.LINE + rb" (\d+) (\d+) (.*)\n", report):
            offset, length, text = int(line[1]), int(line[2]), line[3]
            # When gcloud reconnects by itself, it replays from where its command started.
            if offset == self._offset and length == len(text):
                self._offset += length + 1
                sys.stdout.buffer.write(b"[host %d] %s\n" % (self.index, text))
                sys.stdout.buffer.flush()
        if status := re.fullmatch(agent.EXIT + rb" (\d+)\.\n", report):
            return int(status[1])
        return Trouble.REBOOTED if report == agent.LOST + b"\n" else None
