"""Builds the gcloud commands that the launcher needs, and interprets their output."""

import json
import math
import re
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess

from seqtrain.config.pod import PodSettings
from seqtrain.errors import InputError

# Without these, a session to a machine that is gone would wait for hours.
_KEEP_ALIVE = ("--ssh-flag=-oServerAliveInterval=15", "--ssh-flag=-oServerAliveCountMax=4")
_MAX_SESSIONS = 32

# The states of a node. A failed repair leaves UNKNOWN. MISSING, QUEUED and RELEASING are ours.
_LOST_STATES = {"PREEMPTED", "TERMINATED", "STOPPED", "HIDDEN", "UNKNOWN", "MISSING"}
_ENDING_STATES = {"STOPPING", "DELETING", "HIDING", "RELEASING"}
_NEW_STATES = {"QUEUED", "CREATING"}
_RETURNING_STATES = {"STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "UNHIDING"}
# The states of a queued request. One that is SUSPENDED or FAILED says nothing about the node.
_QUEUED_REQUEST_STATES = {"CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING"}
_RELEASING_REQUEST_STATES = {"SUSPENDING", "DELETING"}
_TRANSIENT_ERROR = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED|HTTPError (429|5)|Connection"
)
_PERMANENT_ERROR_REMEDIES = {
    "not present in the SSH agent": "Run that ssh-add command, or unset SSH_AUTH_SOCK.",
    "PERMISSION_DENIED|Required '.*' permission": "Ask for that permission, or check --project.",
    "active account selected|Reauthentication": "Run `gcloud auth login`.",
    "only available for Cloud TPU VM": "Create the pod as a TPU VM.",
    "command group installed": "Run `gcloud components install alpha`.",
    "unrecognized arguments|Invalid choice": "Run `gcloud components update`.",
}


@dataclass(frozen=True)
class Pod:
    state: str
    """The node's state in the TPU API, or one of ours: QUEUED, RELEASING, MISSING or UNREADABLE."""
    hosts: int = 0
    detail: str = ""
    request: str = ""
    """The name of the queued request that made the node, if one did."""

    @property
    def is_ready(self) -> bool:
        return self.state == "READY" and self.hosts > 0

    @property
    def is_unreadable(self) -> bool:
        return self.state == "UNREADABLE"

    @property
    def is_changing(self) -> bool:
        """Return whether Google is at work on the pod, which can then be neither used nor made."""
        return self.state in _NEW_STATES | _RETURNING_STATES | _ENDING_STATES

    @property
    def needs_creating(self) -> bool:
        return self.state in _LOST_STATES

    @property
    def is_lost(self) -> bool:
        """Return whether the pod will never be ready, unless it is requested again."""
        return self.needs_creating or self.state in _ENDING_STATES

    @property
    def is_gone(self) -> bool:
        """Return whether any job that ran on this pod has been lost."""
        return self.is_lost or self.state in _NEW_STATES

    def __str__(self) -> str:
        return f"{self.state} ({self.detail})" if self.detail else self.state


class Gcloud:
    def __init__(self, settings: PodSettings) -> None:
        self._settings, self._name = settings, settings.tpu.rpartition("@")[2]

    def describe(self) -> list[str]:
        return self._command("tpu-vm", "describe", self._name, "--format=json")

    def copy_to_hosts(self, files: Iterable[Path]) -> list[str]:
        places = *map(str, files), f"{self._settings.tpu}:"
        return self._command("tpu-vm", "scp", *places, "--worker=all", *self._route())

    def ssh(self, worker: int | str, command: str) -> list[str]:
        flags = (f"--worker={worker}", f"--command={command}", *_KEEP_ALIVE, *self._route())
        return self._command("tpu-vm", "ssh", self._settings.tpu, *flags)

    def run_on(self, hosts: Iterable[int], command: str) -> list[CompletedProcess[str]]:
        """Run gcloud once per host. Given several hosts, it can lose a failed host's status."""
        with ThreadPoolExecutor(_MAX_SESSIONS) as pool:
            return list(pool.map(run, [self.ssh(host, command) for host in hosts]))

    def read_pod(self) -> Pod:
        """Read the node and its request. While that is provisioned, the node comes and goes."""
        node = self._read_node()
        if node.is_unreadable or (node.is_ready and not node.request):
            return node
        queued = self._read_queue(node.request or self._name)
        if node.is_ready:
            return queued if queued and queued.is_lost else node
        # The node may have left the queue between these calls, so it is read a second time.
        return queued or self._read_node()

    def _read_node(self) -> Pod:
        done = run(self.describe())
        if done.returncode:
            state = "MISSING" if "NOT_FOUND" in done.stderr else "UNREADABLE"
            return Pod(state, detail=done.stderr.strip())
        node = json.loads(done.stdout)
        # A host has one endpoint in each network.
        networks = len(node.get("networkConfigs", [])) or 1
        hosts = math.ceil(len(node.get("networkEndpoints", [])) / networks)
        request = node.get("queuedResource", "").rpartition("/")[2]
        return Pod(node.get("state", "STATE_UNSPECIFIED"), hosts, request=request)

    def _read_queue(self, name: str) -> Pod | None:
        """Look for a request that is making or releasing the node, first under its likely name."""
        releasing = None
        for words in (("describe", name), ("list",)):
            done = run(self._command("queued-resources", *words, "--format=json"))
            if done.returncode:
                if _TRANSIENT_ERROR.search(done.stderr):  # A new request would lose its place.
                    return Pod("UNREADABLE", detail=done.stderr.strip())
                continue
            answer = json.loads(done.stdout)
            for request in answer if isinstance(answer, list) else [answer]:
                state = request.get("state", {}).get("state")
                nodes = [spec.get("nodeId") for spec in request.get("tpu", {}).get("nodeSpec", [])]
                if self._name not in nodes and request is not answer:
                    continue
                if state == "ACTIVE":
                    return None
                if state in _QUEUED_REQUEST_STATES:
                    return Pod("QUEUED", detail=state)
                if state in _RELEASING_REQUEST_STATES:  # A newer request would count instead.
                    releasing = Pod("RELEASING", detail=state)
        return releasing

    def _route(self) -> list[str]:
        if self._settings.tunnel_through_iap:
            return ["--tunnel-through-iap"]
        return ["--internal-ip"] if self._settings.internal_ip else []

    def _command(self, *words: str) -> list[str]:
        # For TPU VMs, only the alpha commands know --tunnel-through-iap.
        track = ["alpha"] if self._settings.tunnel_through_iap else []
        place = {"zone": self._settings.zone, "project": self._settings.project}
        flags = [f"--{name}={value}" for name, value in place.items() if value]
        return ["gcloud", *track, "compute", "tpus", *words, *flags, "--quiet"]


def run(command: list[str]) -> CompletedProcess[str]:
    """Run gcloud in a new session, so that Ctrl-C reaches only the launcher."""
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def raise_if_permanent(stderr: str) -> None:
    """Raise InputError if gcloud reported an error that a retry would not fix."""
    for pattern, remedy in _PERMANENT_ERROR_REMEDIES.items():
        if re.search(pattern, stderr):
            raise InputError(f"gcloud failed:\n{stderr.strip()}", remedy)
