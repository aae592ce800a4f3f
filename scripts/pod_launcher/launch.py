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
from pod_launcher.hosts import Disruption, Host, agent_command, log

BAD_INPUT, GATE_FAILED, RUN_FAILED = 2, 3, 4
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

    def request_stop(self, signal_number: int, _frame: object) -> None:
        self.signal_number = signal_number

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
        pod = self.gcloud.read_pod()
        if pod.state == "UNREADABLE" or (pod.is_gone and not self.recreate_command):
            log(f"cannot use {self.gcloud.tpu}: {pod.error or 'it is ' + pod.state}")
            return BAD_INPUT
        result = Disruption.PREEMPTED if pod.is_gone else self._attempt(attach)
        for restart in range(1, self.max_restarts + 1):
            if self.signal_number or not self._can_restart(result):
                break
            log(f"{_describe(result)}; restart {restart} of at most {self.max_restarts}")
            if result is Disruption.REBOOTED or self._recreate():
                result = self._attempt(None)
        if self.signal_number:
            return 128 + self.signal_number
        if isinstance(result, int):
            return result
        if self._can_restart(result):
            limit = f"all {self.max_restarts} restarts (--max-restarts) are used"
            log(f"{_describe(result)}, and {limit}")
        elif result is Disruption.PREEMPTED:
            log(f"{_describe(result)}; with --recreate-command, the launcher would start over")
        else:
            log(_describe(result))
        return RUN_FAILED

    def _can_restart(self, result: int | Disruption) -> bool:
        return bool(self.recreate_command) and result in (Disruption.PREEMPTED, Disruption.REBOOTED)

    def _recreate(self) -> bool:
        status = subprocess.run(str(self.recreate_command), shell=True).returncode
        if status:
            log(f"--recreate-command failed with exit status {status}")
            self._wait_until(lambda: False, self.poll)
            return False
        # A pod that was only requested is missing, or still the old one, for a while.
        return self._wait_until(lambda: not self.gcloud.read_pod().is_gone, self.timeout)

    def _attempt(self, attach: str | None) -> int | Disruption:
        job_id = attach or time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2)
        pod = self._prepare(job_id, upload=not attach)
        if pod is None:
            return (
                Disruption.PREEMPTED if self.gcloud.read_pod().is_gone else Disruption.UNREACHABLE
            )
        log(f"{pod.hosts} hosts. If this launcher ends early, run it again with --attach {job_id}")
        for stage in self.job.stages:
            result = self._run_stage(job_id, stage, pod.hosts)
            if result != 0 or self.signal_number:
                break
        if result in (0, BAD_INPUT, GATE_FAILED, Disruption.PREEMPTED):
            return result
        # The hosts of a preempted pod can fail some time before its state says why.
        seconds = self.job.grace if self.recreate_command else 0
        gone = self._wait_until(lambda: self.gcloud.read_pod().is_gone, seconds)
        return Disruption.PREEMPTED if gone else result

    def _prepare(self, job_id: str, upload: bool) -> Pod | None:
        """The pod, once it is ready and has the bundle. New hosts take a while to accept ssh."""
        pod = Pod("UNKNOWN")

        def is_ready_or_gone() -> bool:
            nonlocal pod
            pod = self.gcloud.read_pod()
            if pod.state != "READY" or not pod.hosts:
                log(f"{self.gcloud.tpu} is {pod.state}")
                return pod.is_gone
            return not upload or self._succeeds(self.gcloud.copy_to_hosts(bundle))

        with tempfile.TemporaryDirectory() as folder:
            bundle = Path(folder, bundle_name(job_id))
            write_bundle(self.job, bundle)
            in_time = self._wait_until(is_ready_or_gone, self.timeout)
        return pod if in_time and not pod.is_gone and not self.signal_number else None

    def _run_stage(self, job_id: str, stage: str, count: int) -> int | Disruption:
        hosts = [
            Host(self.gcloud, index, job_id, stage, poll=self.poll, timeout=self.timeout)
            for index in range(count)
        ]
        results: dict[int, int | Disruption] = {}  # by host, the earliest first
        stop_at, stopped = float("inf"), False
        try:
            for host in hosts:
                host.start()
            while len(results) < count and Disruption.PREEMPTED not in results.values():
                time.sleep(TICK_SECONDS)
                for host in hosts:
                    if host.index not in results and (result := host.result) is not None:
                        results[host.index] = result
                        if result != 0:
                            log(f"{stage} on host {host.index}: {_describe(result)}")
                        # A host that is only unreachable may still be training.
                        if result not in (0, Disruption.UNREACHABLE):
                            stop_at = min(stop_at, time.monotonic() + self.job.grace)
                running = [index for index in range(count) if index not in results]
                if running and not stopped and (self.signal_number or time.monotonic() > stop_at):
                    log("stopping the job; Ctrl-C leaves without waiting for it")
                    signal.signal(signal.SIGINT, signal.default_int_handler)
                    workers = ",".join(map(str, running))
                    stopped = self._succeeds(
                        self.gcloud.ssh(workers, agent_command(job_id, "stop"))
                    )
        finally:
            for host in hosts:
                host.disconnect()
        return _root_cause(results.values())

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
            log(f"failed: {shlex.join(command)}\n{done.stderr.strip()}")
        return done.returncode == 0


def _root_cause(results: Iterable[int | Disruption]) -> int | Disruption:
    """The pod's result. When one host fails, the others fail as a consequence."""
    failures = [result for result in results if result != 0]
    causes: list[int | Disruption] = [
        GATE_FAILED,
        BAD_INPUT,
        Disruption.PREEMPTED,
        Disruption.REBOOTED,
        1,
    ]
    return next((cause for cause in causes if cause in failures), failures[0] if failures else 0)


def _describe(result: int | Disruption) -> str:
    if isinstance(result, int):
        return f"exit status {result}"
    return {
        Disruption.PREEMPTED: "the pod is gone",
        Disruption.REBOOTED: "a host lost the job",
        Disruption.NO_SUCH_JOB: "a host has no such job, or no python3",
        Disruption.UNREACHABLE: "a host stayed out of reach; a job that had started may still run",
    }[result]
