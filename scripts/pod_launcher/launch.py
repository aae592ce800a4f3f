"""Runs a job on a pod, and again after each preemption."""

import secrets
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from pod_launcher.bundle import Job, bundle_name, write_bundle
from pod_launcher.gcloud import Gcloud, Pod, run
from pod_launcher.hosts import Host, Trouble, agent_command, say

BAD_INPUT, GATE_FAILED, COULD_NOT_GO_ON = 2, 3, 4
TICK_SECONDS = 0.05


@dataclass
class Launch:
    gcloud: Gcloud
    job: Job
    recreate_command: str | None
    max_restarts: int
    poll: float
    timeout: float
    signal_number: int = 0
    """Set when the user asks the launcher to stop the job."""

    def show(self) -> None:
        """Print what `run` would do."""
        print(shlex.join(self.gcloud.describe()))
        print(shlex.join(self.gcloud.copy_to_hosts(Path(bundle_name("JOB")))))
        settings = [f"{name}={value}" for name, value in self.job.env.items()]
        for stage, words in self.job.stages.items():
            print(f"# {stage}, on each HOST: {shlex.join([*settings, *words])}")
            print(shlex.join(self.gcloud.ssh("HOST", agent_command("JOB", "follow", stage, 0))))
        if self.recreate_command:
            print(f"# after a preemption, at most {self.max_restarts} times, before starting over:")
            print(self.recreate_command)

    def run(self, attach: str | None) -> int:
        """The exit status."""
        pod = self.gcloud.look()
        if pod.state == "UNREADABLE" or (pod.is_gone and not self.recreate_command):
            say(f"cannot use {self.gcloud.tpu}: {pod.error or 'it is ' + pod.state}")
            return BAD_INPUT
        ending = Trouble.PREEMPTED if pod.is_gone else self._attempt(attach)
        for restart in range(1, self.max_restarts + 1):
            if self.signal_number or not self._can_restart(ending):
                break
            say(f"{_told(ending)}; restart {restart} of at most {self.max_restarts}")
            if ending is Trouble.REBOOTED or self._recreate():
                ending = self._attempt(None)
        if self.signal_number:
            return 128 + self.signal_number
        if isinstance(ending, int):
            return ending
        if self._can_restart(ending):
            say(f"{_told(ending)}, and all {self.max_restarts} restarts (--max-restarts) are used")
        elif ending is Trouble.PREEMPTED:
            say(f"{_told(ending)}; with --recreate-command, the launcher would start over")
        else:
            say(_told(ending))
        return COULD_NOT_GO_ON

    def _can_restart(self, ending: int | Trouble) -> bool:
        return bool(self.recreate_command) and ending in (Trouble.PREEMPTED, Trouble.REBOOTED)

    def _recreate(self) -> bool:
        status = subprocess.run(str(self.recreate_command), shell=True).returncode
        if status:
            say(f"--recreate-command failed with exit status {status}")
            self._wait_until(lambda: False, self.poll)
            return False
        # A pod that was only requested is missing, or still the old one, for a while.
        return self._wait_until(lambda: not self.gcloud.look().is_gone, self.timeout)

    def _attempt(self, attach: str | None) -> int | Trouble:
        job_id = attach or time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2)
        pod = self._prepare(job_id, upload=not attach)
        if pod is None:
            return Trouble.PREEMPTED if self.gcloud.look().is_gone else Trouble.UNREACHABLE
        say(f"{pod.hosts} hosts. If this launcher ends early, run it again with --attach {job_id}")
        for stage in self.job.stages:
            ending = self._run_stage(job_id, stage, pod.hosts)
            if ending != 0 or self.signal_number:
                break
        if ending in (0, BAD_INPUT, GATE_FAILED, Trouble.PREEMPTED):
            return ending
        # The hosts of a preempted pod can fail some time before its state says why.
        patience = self.job.grace if self.recreate_command else 0
        gone = self._wait_until(lambda: self.gcloud.look().is_gone, patience)
        return Trouble.PREEMPTED if gone else ending

    def _prepare(self, job_id: str, upload: bool) -> Pod | None:
        """The pod, once it is ready and has the bundle. New hosts take a while to accept ssh."""
        pod = Pod("UNKNOWN")

        def is_settled() -> bool:
            nonlocal pod
            pod = self.gcloud.look()
            if pod.state != "READY" or not pod.hosts:
                say(f"{self.gcloud.tpu} is {pod.state}")
                return pod.is_gone
            return not upload or self._succeeds(self.gcloud.copy_to_hosts(bundle))

        with tempfile.TemporaryDirectory() as folder:
            bundle = Path(folder, bundle_name(job_id))
            write_bundle(self.job, bundle)
            settled = self._wait_until(is_settled, self.timeout)
        return pod if settled and not pod.is_gone and not self.signal_number else None

    def _run_stage(self, job_id: str, stage: str, count: int) -> int | Trouble:
        timing = {"poll": self.poll, "timeout": self.timeout}
        hosts = [Host(self.gcloud, index, job_id, stage, **timing) for index in range(count)]
        endings: dict[int, int | Trouble] = {}  # by host, in the order of their coming
        stop_at, stopped = float("inf"), False
        try:
            for host in hosts:
                host.start()
            while len(endings) < count and Trouble.PREEMPTED not in endings.values():
                time.sleep(TICK_SECONDS)
                for host in hosts:
                    if host.index not in endings and (ending := host.ending) is not None:
                        endings[host.index] = ending
                        if ending != 0:
                            say(f"{stage} on host {host.index}: {_told(ending)}")
                        # A host that is only out of reach may well be training.
                        if ending not in (0, Trouble.UNREACHABLE):
                            stop_at = min(stop_at, time.monotonic() + self.job.grace)
                running = [index for index in range(count) if index not in endings]
                if running and not stopped and (self.signal_number or time.monotonic() > stop_at):
                    say("stopping the job; Ctrl-C leaves without waiting for it")
                    signal.signal(signal.SIGINT, signal.default_int_handler)
                    workers = ",".join(map(str, running))
                    stopped = self._succeeds(
                        self.gcloud.ssh(workers, agent_command(job_id, "stop"))
                    )
        finally:
            for host in hosts:
                host.leave()
        return _cause(endings.values())

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.signal_number or time.monotonic() >= deadline:
                return False
            time.sleep(self.poll)
        return True

    def _succeeds(self, command: list[str]) -> bool:
        done = run(command)
        if done.returncode:
            say(f"failed: {shlex.join(command)}\n{done.stderr.strip()}")
        return done.returncode == 0


def _cause(endings: Iterable[int | Trouble]) -> int | Trouble:
    """What speaks for the whole pod: when one host fails, the others fail for lack of it."""
    failures = [ending for ending in endings if ending != 0]
    causes: list[int | Trouble] = [GATE_FAILED, BAD_INPUT, Trouble.PREEMPTED, Trouble.REBOOTED, 1]
    return next((cause for cause in causes if cause in failures), failures[0] if failures else 0)


def _told(ending: int | Trouble) -> str:
    if isinstance(ending, int):
        return f"exit status {ending}"
    return {
        Trouble.PREEMPTED: "the pod is gone",
        Trouble.REBOOTED: "a host lost the job",
        Trouble.NO_SUCH_JOB: "a host has no such job, or no python3",
        Trouble.UNREACHABLE: "a host stayed out of reach; a job that had started may still run",
    }[ending]
