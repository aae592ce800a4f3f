"""Runs a job on a pod, and again after each preemption."""

import secrets
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from seqtrain.config.pod import PodSettings
from seqtrain.errors import GateError, InputError, Interrupted, RunError, SeqtrainError
from seqtrain.pod.agent import bundle_name
from seqtrain.pod.bundle import PodJob, write_bundle
from seqtrain.pod.gcloud import Gcloud, Pod, raise_if_permanent, run
from seqtrain.pod.hosts import Disruption, HostReader, agent_command, following, log

_TICK_SECONDS = 0.05


class CommandFailed(SeqtrainError):
    """The command failed on the hosts. The launcher exits with the same status."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the job ended with status {status}.")
        self.exit_status = status


class Launcher:
    def __init__(self, settings: PodSettings) -> None:
        self._settings, self._gcloud = settings, Gcloud(settings)
        self._job = PodJob.from_settings(settings)
        self._signal = 0
        """The signal with which the user asked to stop the job, or 0."""

    def print_commands(self) -> None:
        """Print the commands that `run` would execute."""
        settings, gcloud = self._settings, self._gcloud
        print(shlex.join(gcloud.describe()))
        print(shlex.join(gcloud.copy_to_hosts(Path(bundle_name("JOB")))))
        for stage, words in self._job.stages.items():
            command = shlex.join([*settings.env, *words]).replace("\n", "\n#   ")
            print(f"# {stage}, on each HOST: {command}")
            print(shlex.join(gcloud.ssh("HOST", agent_command("JOB", "follow", stage, 0))))
        if settings.recreate_command:
            print(f"# after a preemption, at most {settings.max_restarts} times, and start over:")
            print(settings.recreate_command)

    def run(self) -> None:
        """Run the job. Unless it succeeds on every host, raise an error with its exit status."""
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, self._request_stop))
            result = self._run_with_restarts()
        if self._signal:
            raise Interrupted(self._signal)
        if isinstance(result, Disruption):
            raise RunError(f"{_describe(result)}.", self._remedy(result))
        if result:
            raise CommandFailed(result)

    def _request_stop(self, number: int, _frame: object) -> None:
        self._signal = number

    def _run_with_restarts(self) -> int | Disruption:
        settings, pod = self._settings, self._gcloud.read_pod()
        if pod.state == "UNREADABLE" or (pod.needs_creating and not settings.recreate_command):
            raise_if_permanent(pod.detail)
            raise InputError(f"cannot use {settings.tpu}: it is {pod}.")
        result = Disruption.PREEMPTED if pod.needs_creating else self._attempt(settings.attach)
        for restart in range(1, settings.max_restarts + 1):
            if self._signal or not self._can_restart(result):
                break
            log(f"{_describe(result)}; restart {restart} of at most {settings.max_restarts}")
            if result is Disruption.REBOOTED or self._recreate():
                result = self._attempt(None)
        return result

    def _can_restart(self, result: int | Disruption) -> bool:
        is_lost = result in (Disruption.PREEMPTED, Disruption.REBOOTED)
        return is_lost and bool(self._settings.recreate_command)

    def _remedy(self, result: Disruption) -> str:
        if self._can_restart(result):
            return f"All {self._settings.max_restarts} restarts (--max-restarts) are used up."
        if result is Disruption.PREEMPTED:
            return "With --recreate-command, the launcher would start over."
        return f"See `seqtrain pod status {self._settings.tpu}`."

    def _recreate(self) -> bool:
        pod = self._gcloud.read_pod()
        if pod.is_queued or pod.state == "UNREADABLE":  # A new request would lose its place.
            return True
        if status := subprocess.run(str(self._settings.recreate_command), shell=True).returncode:
            log(f"--recreate-command failed with exit status {status}")
            self._wait_until(lambda: False, self._settings.poll_interval)
            return False
        # For a while after the request, gcloud may still show the old pod, or none.
        return self._wait_until(
            lambda: not self._gcloud.read_pod().needs_creating, self._settings.timeout
        )

    def _attempt(self, attach: str | None) -> int | Disruption:
        job_id = attach or time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2)
        with tempfile.TemporaryDirectory() as folder:
            bundle = Path(folder, bundle_name(job_id))
            write_bundle(self._job, bundle)
            pod = self._prepare(None if attach else bundle)
        if isinstance(pod, Disruption):
            return pod
        log(f"{pod.hosts} hosts. If this launcher ends early, run it again with --attach {job_id}")
        for stage in self._job.stages:
            result = self._run_stage(job_id, stage, pod.hosts)
            if result != 0 or self._signal:
                break
        if result in (0, InputError.exit_status, GateError.exit_status, Disruption.PREEMPTED):
            return result
        # The hosts of a preempted pod can fail some time before its state changes.
        seconds = self._job.grace if self._settings.recreate_command else 0
        gone = self._wait_until(lambda: self._gcloud.read_pod().is_gone, seconds)
        return Disruption.PREEMPTED if gone else result

    def _prepare(self, bundle: Path | None) -> Pod | Disruption:
        """Wait until the pod is ready, and upload the bundle. New hosts are slow to accept ssh."""
        settings, logged = self._settings, None
        deadline = time.monotonic() + settings.timeout
        while not self._signal:
            pod = self._gcloud.read_pod()
            if pod.is_ready:
                if (bundle is None or self._upload(bundle)) and not self._signal:
                    return pod
            elif pod != logged:
                logged = pod
                raise_if_permanent(pod.detail)
                log(f"{settings.tpu} is {pod}")
            if pod.needs_creating:
                return Disruption.PREEMPTED
            if pod.is_queued:  # The queue can take days, so it does not count.
                deadline = time.monotonic() + settings.timeout
            elif time.monotonic() >= deadline:
                break
            time.sleep(settings.poll_interval)
        return Disruption.UNREACHABLE

    def _upload(self, bundle: Path) -> bool:
        done = run(self._gcloud.copy_to_hosts(bundle))
        if done.returncode:
            raise_if_permanent(done.stderr)
        return _succeeded(done)

    def _run_stage(self, job_id: str, stage: str, count: int) -> int | Disruption:
        command = agent_command(job_id, "follow", stage)
        hosts = [HostReader(self._settings, index, command) for index in range(count)]
        results: dict[int, int | Disruption] = {}  # The hosts' results, in order of arrival.
        stop_at, stopped = float("inf"), False
        with following(hosts):
            while len(results) < count and Disruption.PREEMPTED not in results.values():
                time.sleep(_TICK_SECONDS)
                for host in hosts:
                    if host.index not in results and (result := host.result) is not None:
                        results[host.index] = result
                        if result != 0:
                            log(f"{stage} on host {host.index}: {_describe(result)}")
                        # A host that is only unreachable may still be training.
                        if result not in (0, Disruption.UNREACHABLE):
                            stop_at = min(stop_at, time.monotonic() + self._job.grace)
                running = [index for index in range(count) if index not in results]
                if running and not stopped and (self._signal or time.monotonic() > stop_at):
                    stopped = self._stop(job_id, running)
        return _root_cause(results.values())

    def _stop(self, job_id: str, hosts: list[int]) -> bool:
        log("stopping the job; Ctrl-C leaves without waiting for it")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return all(map(_succeeded, self._gcloud.run_on(hosts, agent_command(job_id, "stop"))))

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if self._signal or time.monotonic() >= deadline:
                return False
            time.sleep(self._settings.poll_interval)
        return True


def _succeeded(done: subprocess.CompletedProcess[str]) -> bool:
    if done.returncode:
        log(f"failed: {shlex.join(done.args)}\n{done.stderr.strip()}")
    return done.returncode == 0


def _root_cause(results: Iterable[int | Disruption]) -> int | Disruption:
    """Choose the pod's result. When one host fails, the others usually fail because of it."""
    failures = [result for result in results if result != 0]
    causes: list[int | Disruption] = [
        GateError.exit_status,
        InputError.exit_status,
        Disruption.PREEMPTED,
        Disruption.REBOOTED,
        1,
    ]
    return next((cause for cause in causes if cause in failures), failures[0] if failures else 0)


def _describe(result: int | Disruption) -> str:
    return f"exit status {result}" if isinstance(result, int) else result.value
