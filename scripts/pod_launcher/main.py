"""Runs a command on every host of a TPU pod, and passes its exit status back."""

import argparse
import re
import shutil
import signal

from pod_launcher.agent import HOME_FOLDER
from pod_launcher.bundle import Job
from pod_launcher.gcloud import Gcloud
from pod_launcher.hosts import log
from pod_launcher.launch import BAD_INPUT, Launch

INSTALL_COMMAND = (
    f"python3 -m venv ~/{HOME_FOLDER}/env && ~/{HOME_FOLDER}/env/bin/pip install -q '.[tpu,gcs]'"
)


def main(argv: list[str]) -> int:
    parser = make_parser()
    split = argv.index("--") if "--" in argv else len(argv)
    flags, command = parser.parse_args([_with_dashes(w) for w in argv[:split]]), argv[split + 1 :]
    if not command:
        parser.error("give the command after --")
    stages = {"run": command}
    if flags.install or flags.install_command:
        stages = {"install": ["sh", "-c", flags.install_command or INSTALL_COMMAND], **stages}
    launch = Launch(
        Gcloud(flags.tpu, flags.zone, flags.project, flags.internal_ip, flags.tunnel_through_iap),
        Job(stages, dict(flags.env), flags.grace),
        flags.recreate_command,
        flags.max_restarts,
        flags.poll_interval,
        flags.timeout,
    )
    if flags.dry_run:
        launch.show()
        return 0
    if not shutil.which("gcloud"):
        log("gcloud is not on the PATH. Install the Google Cloud CLI.")
        return BAD_INPUT
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, launch.request_stop)
    try:
        return launch.run(flags.attach)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [USER@]TPU [flags] -- COMMAND [ARGUMENT ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    add, route = parser.add_argument, parser.add_mutually_exclusive_group()
    add("tpu", metavar="[USER@]TPU", help="the pod's name")
    add("--zone", help="default: gcloud's")
    add("--project", help="default: gcloud's")
    route.add_argument("--internal-ip", action="store_true", help="as in gcloud")
    route.add_argument("--tunnel-through-iap", action="store_true", help="as in gcloud alpha")
    add("--install", action="store_true", help="first install this checkout on every host")
    add(
        "--install-command",
        metavar="SHELL",
        help=f"--install, by running this in the copied checkout (default: {INSTALL_COMMAND})",
    )
    add(
        "--env",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an environment variable for the hosts; repeat for more",
    )
    add("--recreate-command", metavar="SHELL", help="run this here when the pod is gone")
    add("--max-restarts", type=_count, default=5, metavar="N", help="default: %(default)s")
    add("--attach", type=_job_id, metavar="JOB", help="follow this job instead of starting one")
    add("--dry-run", action="store_true", help="print the commands and run none")
    for flag, default, purpose in (
        ("--timeout", 1800, "longest wait for a pod to be ready or a host to be within reach"),
        ("--grace", 120, "time for hosts to end after one has failed, and again after SIGTERM"),
        ("--poll-interval", 10, "pause between tries"),
    ):
        text = f"{purpose} (default: {default})"
        add(flag, type=_seconds, default=default, metavar="SECONDS", help=text)
    return parser


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _matching(word: str, pattern: str, wanted: str) -> str:
    if not re.fullmatch(pattern, word, re.ASCII | re.DOTALL):
        raise argparse.ArgumentTypeError(f"expected {wanted}, found {word!r}")
    return word


def _setting(word: str) -> list[str]:
    return _matching(word, r"[A-Za-z_]\w*=.*", "NAME=VALUE").split("=", 1)


def _count(word: str) -> int:
    return int(_matching(word, r"\d+", "a whole number, 0 or more"))


def _seconds(word: str) -> float:
    return float(_matching(word, r"\d*\.?\d+", "a number of seconds"))


def _job_id(word: str) -> str:
    return _matching(word, r"[\w-]+", "the job's name as the launcher printed it")
