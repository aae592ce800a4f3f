"""The gcloud commands that the launcher uses."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

# Without these, a session to a machine that is gone would wait for hours.
KEEP_ALIVE = ("--ssh-flag=-oServerAliveInterval=15", "--ssh-flag=-oServerAliveCountMax=4")
GONE = ("PREEMPTED", "TERMINATED", "STOPPING", "STOPPED", "DELETING", "HIDING", "HIDDEN", "MISSING")


@dataclass(frozen=True)
class Pod:
    state: str
    """The TPU API's state; MISSING if there is no such pod, and UNREADABLE if gcloud failed."""
    hosts: int = 0
    error: str = ""

    @property
    def is_gone(self) -> bool:
        return self.state in GONE


@dataclass(frozen=True)
class Gcloud:
    tpu: str
    """[USER@]NAME"""
    zone: str | None
    project: str | None
    internal_ip: bool
    through_iap: bool

    def describe(self) -> list[str]:
        return self._command("describe", self.tpu.rpartition("@")[2], "--format=json")

    def copy_to_hosts(self, file: Path) -> list[str]:
        return self._command("scp", str(file), f"{self.tpu}:", "--worker=all", *self._route())

    def ssh(self, worker: int | str, command: str) -> list[str]:
        flags = (f"--worker={worker}", f"--command={command}", *KEEP_ALIVE, *self._route())
        return self._command("ssh", self.tpu, *flags)

    def read_pod(self) -> Pod:
        done = run(self.describe())
        if done.returncode:
            state = "MISSING" if "NOT_FOUND" in done.stderr else "UNREADABLE"
            return Pod(state, error=done.stderr.strip())
        node = json.loads(done.stdout)
        return Pod(node.get("state", "UNKNOWN"), len(node.get("networkEndpoints", [])))

    def _route(self) -> list[str]:
        flags = {"--internal-ip": self.internal_ip, "--tunnel-through-iap": self.through_iap}
        return [flag for flag, chosen in flags.items() if chosen]

    def _command(self, *words: str) -> list[str]:
        # For TPU VMs, only the alpha commands know --tunnel-through-iap.
        track = ["alpha"] if self.through_iap else []
        place = {"zone": self.zone, "project": self.project}
        flags = [f"--{name}={value}" for name, value in place.items() if value]
        return ["gcloud", *track, "compute", "tpus", "tpu-vm", *words, *flags, "--quiet"]


def run(command: list[str]) -> "subprocess.CompletedProcess[str]":
    """In a session of its own, like every gcloud here: Ctrl-C is for the launcher to handle."""
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,
    )
