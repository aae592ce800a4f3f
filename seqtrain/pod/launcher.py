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
from seqtrain.pod.agent import bundle_name, launch_file_name
from seqtrain.pod.bundle import PodJob, make_bundle, make_launch_file
from seqtrain.pod.gcloud import Gcloud, Pod, raise_if_permanent, run
from seqtrain.pod.hosts import Disruption, HostReader, agent_command, following, log
from seqtrain.urls import redact

_TICK_SECONDS = 0.05
_CANNOT_RUN = (126, 127)
"""A shell exits with one of these statuses if it cannot find or start a command."""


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
        self._logged_pod: Pod | None = None
        self._launch_file_to_remove = ""
        """The name of a launch file that a host may have received and not yet removed."""

    def print_commands(self) -> None:
        """Print the commands that `run` would execute."""
        settings, gcloud = self._settings, self._gcloud
        print(shlex.join(gcloud.describe()))
        files = [bundle_name("JOB")]
        for stage, words in self._job.stages.items():
            variables = "".join(f"{name}=*** " for name in self._job.env)
            command = shlex.join(redact(words)).replace("\n", "\n#   ")
            print(f"# {stage}, on each HOST: {variables}{command}")
            files.append(launch_file_name("JOB", stage))
            print(shlex.join(gcloud.copy_to_hosts(map(Path, files))))
            print(shlex.join(gcloud.ssh("HOST", agent_command("JOB", "follow", stage, 0))))
            files.clear()
        if settings.recreate_command:
            print(f"# after a preemption, at most {settings.max_restarts} times, and start over:")
            print(redact(settings.recreate_command))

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
        if pod.is_unreadable or (pod.is_lost and not settings.recreate_command):
            raise_if_permanent(pod.detail)
            raise InputError(f"cannot use {settings.tpu}: it is {pod}.")
        bundle = make_bundle(self._job)  # A restart installs the same code, even after an edit.
        try:
            if settings.attach:
                result = self._attempt(settings.attach, None)
            else:
                result = self._start_job(bundle, may_need_pod=pod.is_lost)
            for restart in range(1, settings.max_restarts + 1):
                if self._signal or not self._can_restart(result):
                    break
                log(f"{_describe(result)}; restart {restart} of at most {settings.max_restarts}")
                result = self._start_job(bundle, may_need_pod=True)
        finally:
            log(f"{settings.tpu} is billed whenever it is up, until you delete it or its request")
        return result

    def _can_restart(self, result: int | Disruption) -> bool:
        is_lost = result in (Disruption.PREEMPTED, Disruption.REBOOTED)
        return is_lost and bool(self._settings.recreate_command)

    def _remedy(self, result: Disruption) -> str:
        if self._can_restart(result):
            return f"All {self._settings.max_restarts} restarts (--max-restarts) are used up."
        if result is Disruption.PREEMPTED:
            return "With --recreate-command, the launcher would start over."
        if result is Disruption.NOT_CREATED:
            return "Mend the cause that it printed, or raise --timeout to keep trying for longer."
        return f"See `seqtrain pod status {self._settings.tpu}`."

    def _start_job(self, bundle: bytes, *, may_need_pod: bool) -> int | Disruption:
        if may_need_pod and not self._provide_pod():
            return Disruption.NOT_CREATED
        return self._attempt(time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2), bundle)

    def _provide_pod(self) -> bool:
        """Request a pod, unless there is one. A request that fails is repeated until --timeout."""
        seconds_left = self._settings.timeout
        while True:
            pod, began = self._await_stable_pod(), time.monotonic()
            if _exists(pod):
                return True
            if self._signal or seconds_left < 0:
                return False
            # A pod that cannot be read may be queued, and a new request would lose its place.
            if pod.needs_creating and self._run_recreate_command():
                # For a while after the request, gcloud may still show the old pod, or none.
                self._wait_until(lambda: _exists(self._gcloud.read_pod()), self._settings.timeout)
                return True
            time.sleep(self._settings.poll_interval)
            seconds_left -= time.monotonic() - began

    def _run_recreate_command(self) -> bool:
        status = subprocess.run(str(self._settings.recreate_command), shell=True).returncode
        if status in _CANNOT_RUN:
            raise InputError(
                f"the shell could not run --recreate-command (exit status {status}).",
                "Check its spelling, and the folder that the launcher runs in.",
            )
        if status:
            log(f"--recreate-command failed with exit status {status}")
        return status == 0

    def _await_stable_pod(self) -> Pod:
        """Wait without a limit. A pod that came up after we had left would be idle and billed."""
        is_changing = False
        while True:
            pod = self._gcloud.read_pod()
            raise_if_permanent(pod.detail)
            if pod != self._logged_pod and not pod.is_ready:
                log(f"{self._settings.tpu} is {pod}")
            self._logged_pod = pod
            is_changing = pod.is_changing or (is_changing and pod.is_unreadable)
            if self._signal or not is_changing:
                return pod
            time.sleep(self._settings.poll_interval)

    def _attempt(self, job_id: str, bundle: bytes | None) -> int | Disruption:
        """Run the job's stages. Without a bundle, the hosts must have the job already."""
        try:
            result = self._run_stages(job_id, bundle)
        finally:
            self._remove_launch_file()
        if result in (0, InputError.exit_status, GateError.exit_status, Disruption.PREEMPTED):
            return result
        # The hosts of a preempted pod can fail some time before its state changes.
        seconds = self._job.grace if self._settings.recreate_command else 0
        gone = self._wait_until(lambda: self._gcloud.read_pod().is_gone, seconds)
        return Disruption.PREEMPTED if gone else result

    def _run_stages(self, job_id: str, bundle: bytes | None) -> int | Disruption:
        for number, stage in enumerate(self._job.stages):
            files = {bundle_name(job_id): bundle} if bundle and number == 0 else {}
            if not files and self._gcloud.read_pod().is_gone:
                return Disruption.PREEMPTED
            self._launch_file_to_remove = launch_file_name(job_id, stage)
            files[self._launch_file_to_remove] = make_launch_file(self._job, stage)
            pod = self._prepare(files)
            if isinstance(pod, Disruption):
                return pod
            if number == 0:
                advice = f"If this launcher ends early, run it again with --attach {job_id}"
                log(f"{pod.hosts} hosts. {advice}")
            result = self._run_stage(job_id, stage, pod.hosts)
            if result != 0 or self._signal:
                break
        return result

    def _prepare(self, files: dict[str, bytes]) -> Pod | Disruption:
        """Wait until the pod is ready, and upload the files. New hosts are slow to accept ssh."""
        seconds_left = self._settings.timeout
        while seconds_left >= 0:
            pod, began = self._await_stable_pod(), time.monotonic()
            if pod.is_ready and not self._signal and self._upload(files) and not self._signal:
                return pod
            if pod.needs_creating:
                return Disruption.PREEMPTED
            if self._signal:
                break
            time.sleep(self._settings.poll_interval)
            seconds_left -= time.monotonic() - began
        return Disruption.UNREACHABLE

    def _upload(self, files: dict[str, bytes]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).touch(mode=0o600)  # scp gives the copy this mode too.
                Path(folder, name).write_bytes(content)
            done = run(self._gcloud.copy_to_hosts(Path(folder, name) for name in files))
        if done.returncode:
            raise_if_permanent(done.stderr)
        return _succeeded(done)

    def _remove_launch_file(self) -> None:
        """Clean up on the hosts where a stage was sent but may not have started."""
        name, self._launch_file_to_remove = self._launch_file_to_remove, ""
        if name and (pod := self._gcloud.read_pod()).is_ready:
            for done in self._gcloud.run_on(range(pod.hosts), f"rm -f {name}"):
                _succeeded(done)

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
        if len(results) == count and all(isinstance(result, int) for result in results.values()):
            self._launch_file_to_remove = ""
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


def _exists(pod: Pod) -> bool:
    """Return whether the pod is known to be there, or on its way."""
    return not (pod.is_lost or pod.is_unreadable)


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
