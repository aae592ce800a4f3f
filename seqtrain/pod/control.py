"""`seqtrain pod status`, `logs` and `stop`. They work for a job started from any machine."""

import json
import shlex
import time
from typing import Any

from seqtrain.config.pod import PodSettings
from seqtrain.errors import InputError, RunError
from seqtrain.pod.agent import AGENT, STAGES
from seqtrain.pod.gcloud import Gcloud, raise_if_permanent
from seqtrain.pod.hosts import AGENT_MISSING, HostReader, agent_command, following, log

HostJobs = dict[str, dict[str, Any]]
"""A host's jobs by id, each with its "command" and the state of its "stages"."""


class JobControl:
    def __init__(self, settings: PodSettings) -> None:
        self._settings, self._gcloud = settings, Gcloud(settings)
        self._pod = self._gcloud.read_pod()
        self._jobs: dict[int, HostJobs] = {}
        """The jobs of each host that answered."""

    def print_status(self) -> None:
        pod = self._pod
        if pod.state not in ("MISSING", "UNREADABLE"):
            print(f"{self._settings.tpu}: {pod}" + (f", {pod.hosts} hosts" if pod.hosts else ""))
            if not pod.is_ready:
                return
        self._read_jobs()
        self._print_jobs(self._chosen_jobs())
        self._require_all_hosts()

    def print_logs(self) -> None:
        self._read_jobs()
        job_id = self._require_jobs()[-1]
        verb = "watch" if self._settings.follow else "show"
        for stage in STAGES:
            command = f"python3 {AGENT} {verb} {job_id} {stage}"
            hosts = [
                HostReader(self._settings, index, command)
                for index in self._jobs
                if stage in self._stages(index, job_id)
            ]
            with following(hosts):
                for host in hosts:
                    host.join()
            if any(host.result != 0 for host in hosts):
                raise RunError("a host was lost before all of its output had arrived.")
            if hosts and self._settings.follow and stage != STAGES[-1]:
                time.sleep(self._settings.poll_interval)  # The launcher may start the next stage.
                self._read_jobs()
        self._require_all_hosts()

    def stop(self) -> None:
        self._read_jobs()
        job_ids = self._require_jobs()
        for job_id in job_ids:
            # Include idle hosts, since the launcher may be about to start the next stage there.
            hosts = [index for index, jobs in self._jobs.items() if job_id in jobs]
            log(f"stopping {job_id}; Ctrl-C leaves without waiting for it")
            for answer in self._gcloud.run_on(hosts, agent_command(job_id, "stop")):
                if answer.returncode:
                    raise RunError(f"a host did not accept the request:\n{answer.stderr.strip()}")
        deadline = time.monotonic() + self._settings.timeout
        while any(map(self._running_on, job_ids)):
            if time.monotonic() > deadline:
                raise RunError(f"the job did not stop in {self._settings.timeout:g} s (--timeout).")
            time.sleep(self._settings.poll_interval)
            self._read_jobs()
        self._print_jobs(job_ids)
        self._require_all_hosts()

    def _read_jobs(self) -> None:
        if not self._pod.is_ready:
            raise InputError(f"cannot use {self._settings.tpu}: it is {self._pod}.")
        self._jobs = {}
        answers = self._gcloud.run_on(range(self._pod.hosts), f"python3 {AGENT} jobs")
        for index, answer in enumerate(answers):
            if answer.returncode == 0:
                self._jobs[index] = json.loads(answer.stdout.splitlines()[-1])
                continue
            raise_if_permanent(answer.stderr)
            if answer.returncode in AGENT_MISSING:
                self._jobs[index] = {}
            else:
                log(f"no connection to host {index}:\n{answer.stderr.strip()}")

    def _chosen_jobs(self) -> list[str]:
        """Return the job that --job names, or else the running jobs, or else the latest job."""
        known = list({job_id: None for jobs in self._jobs.values() for job_id in jobs})
        wanted = self._settings.attach
        if wanted and wanted not in known:
            self._require_all_hosts()
            raise InputError(
                f"{self._settings.tpu} has no job {wanted}.",
                f"It has: {', '.join(known) or 'none'}.",
            )
        return [wanted] if wanted else list(filter(self._running_on, known)) or known[-1:]

    def _require_jobs(self) -> list[str]:
        if job_ids := self._chosen_jobs():
            return job_ids
        self._require_all_hosts()
        raise InputError(f"`seqtrain pod` has started no job on {self._settings.tpu}.")

    def _require_all_hosts(self) -> None:
        if silent := [str(index) for index in range(self._pod.hosts) if index not in self._jobs]:
            raise RunError(f"these hosts are out of reach: {', '.join(silent)}.")

    def _stages(self, host: int, job_id: str) -> dict[str, int | str]:
        return dict(self._jobs[host].get(job_id, {}).get("stages", {}))

    def _running_on(self, job_id: str) -> list[int]:
        return [host for host in self._jobs if "running" in self._stages(host, job_id).values()]

    def _print_jobs(self, job_ids: list[str]) -> None:
        if not job_ids:
            print("no job")
        for job_id in job_ids:
            job = next((jobs[job_id] for jobs in self._jobs.values() if job_id in jobs), None)
            print(f"job {job_id}: {shlex.join(job['command']) if job else ''}")
            for host in self._jobs:
                print(f"  host {host}: {_describe(self._stages(host, job_id))}")


def _describe(stages: dict[str, int | str]) -> str:
    if not stages:
        return "not started"
    stage, state = list(stages.items())[-1]
    if state == "running":
        return "installing" if stage == "install" else "running"
    ending = "was lost, as in a reboot" if state == "lost" else f"ended with status {state}"
    return f"the install {ending}" if stage == "install" else ending
