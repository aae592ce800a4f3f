"""The flags of `seqtrain pod`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from seqtrain.config.conditions import Condition
from seqtrain.config.declarations import REQUIRED, option
from seqtrain.config.options import Options
from seqtrain.config.parser import build, parse_given
from seqtrain.errors import InputError

ACTIONS = ("status", "logs", "stop")
_A_NEW_JOB = Condition(
    "a command to run; it means nothing with status, logs or stop",
    ("target",),
    lambda settings: not settings.action,
)


@dataclass(kw_only=True)
class PodSettings(Options):
    """Run a command on every host of a TPU pod."""

    examples = """
        seqtrain pod my-pod --install -- \\
            seqtrain train gs://BUCKET/data --tpu --save-dir gs://BUCKET/run
        seqtrain pod status my-pod  # the pod's state, and the job's on each host
        seqtrain pod logs my-pod    # the job's output so far
        seqtrain pod stop my-pod    # let training save, and wait for the end
    """
    common_flags = ("zone", "project", "install", "env")

    target: list[str] = option(
        REQUIRED,
        "the pod's name; a command to run on it follows the flags, after --",
        positional=True,
        metavar="[status|logs|stop] [USER@]TPU",
    )
    zone: str | None = option(None, "the pod's zone (default: gcloud's)")
    project: str | None = option(None, "the pod's project (default: gcloud's)")
    internal_ip: bool = option(
        False, "connect to the hosts' internal addresses", excludes="tunnel_through_iap"
    )
    tunnel_through_iap: bool = option(
        False, "connect through Identity-Aware Proxy, with gcloud's alpha commands"
    )
    install: bool = option(
        False, "first install this copy of seqtrain on every host", needs=_A_NEW_JOB
    )
    install_command: str | None = option(
        None,
        "like --install, but run this command in the copied source tree",
        metavar="SHELL",
        needs=_A_NEW_JOB,
    )
    env: list[str] = option(
        [],
        "an environment variable for the hosts, by default with its value here; repeat for more",
        metavar="NAME[=VALUE]",
        nargs=1,
        needs=_A_NEW_JOB,
    )
    recreate_command: str | None = option(
        None,
        "when the pod is gone, run this command locally and restart the job",
        metavar="SHELL",
        needs=_A_NEW_JOB,
    )
    max_restarts: int = option(5, "how often to restart the job", at_least=0, needs=_A_NEW_JOB)
    attach: str | None = option(
        None,
        "follow this job instead of starting one; with status, logs or stop, the job to act on",
        aliases=["--job"],
        metavar="JOB",
    )
    follow: bool = option(
        False,
        "with logs, keep printing until the job ends",
        needs=Condition(
            "`seqtrain pod logs`", ("target",), lambda settings: settings.action == "logs"
        ),
    )
    dry_run: bool = option(False, "print the commands and run none", needs=_A_NEW_JOB)
    timeout: float = option(
        1800.0,
        "longest wait for a host to be reachable or for --recreate-command to succeed; time in "
        "which the pod is queued, provisioned, repaired or deleted does not count",
        metavar="SECONDS",
        at_least=0,
    )
    grace: float = option(
        120.0,
        "time for hosts to end after one has failed, and again after SIGTERM",
        metavar="SECONDS",
        at_least=0,
        needs=_A_NEW_JOB,
    )
    poll_interval: float = option(10.0, "pause between attempts", metavar="SECONDS", at_least=0)
    command: list[str] = field(default_factory=list)
    """The words after --."""

    @property
    def tpu(self) -> str:
        return self.target[-1]

    @property
    def action(self) -> str | None:
        return self.target[0] if len(self.target) > 1 else None

    @property
    def variables(self) -> dict[str, str]:
        parts = (word.partition("=") for word in self.env)
        return {name: value if equals else os.environ[name] for name, equals, value in parts}

    def check(self) -> None:
        # No message quotes --env, or a word that a stray space may have split from it.
        for number, word in enumerate(self.env, 1):
            if not (re.match(r"[A-Za-z_]\w*=", word, re.ASCII) or word in os.environ):
                raise InputError(
                    f"--env number {number} is neither NAME=VALUE nor a variable that is set here.",
                    "Write NAME=VALUE as one word, or export NAME first.",
                )
        if self.target[:-1] not in ([], *([action] for action in ACTIONS)):
            found = f"{len(self.target)} words" if self.env else repr(" ".join(self.target))
            raise InputError(
                f"expected a pod's name, found {found}.",
                "Put status, logs or stop before the name, and a command to run after --.",
            )
        if self.action and self.command:
            raise InputError(f"`seqtrain pod {self.action}` runs no command.", "Leave it out.")
        if self.tpu in ACTIONS and not (self.action or self.command):
            raise InputError(f"`seqtrain pod {self.tpu}` needs the pod's name.")
        if not (self.action or self.command):
            raise InputError("there is nothing to run.", "Give the command after --.")
        if self.attach is not None and not re.fullmatch(r"[\w-]+", self.attach, re.ASCII):
            raise InputError(
                f"--attach is {self.attach!r}, which is not a job's name.",
                f"`seqtrain pod status {self.tpu}` prints it.",
            )


def parse_pod_settings(argv: Sequence[str]) -> PodSettings:
    split = argv.index("--") if "--" in argv else len(argv)
    given = parse_given(PodSettings, argv[:split], "pod")
    return build(PodSettings, {**given, "command": list(argv[split + 1 :])})
