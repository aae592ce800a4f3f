"""The entry point of `seqtrain pod`, which launches a job or acts on one that was launched."""

import shutil

from seqtrain.config.pod import PodSettings
from seqtrain.errors import InputError
from seqtrain.pod.control import JobControl
from seqtrain.pod.launcher import Launcher
from seqtrain.pod.process_list import hide_from_process_list


def run_pod(settings: PodSettings) -> None:
    if settings.env:
        hide_from_process_list(settings.variables)
    if settings.dry_run:
        Launcher(settings).print_commands()
        return
    if not shutil.which("gcloud"):
        raise InputError("gcloud is not on the PATH.", "Install the Google Cloud CLI.")
    match settings.action:
        case "status":
            JobControl(settings).print_status()
        case "logs":
            JobControl(settings).print_logs()
        case "stop":
            JobControl(settings).stop()
        case _:
            Launcher(settings).run()
