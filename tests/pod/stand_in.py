"""The pod launcher as a user runs it, against the stand-in gcloud."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAUNCHER = [sys.executable, "-S", ROOT / "scripts" / "launch_tpu_pod"]  # -S: no site-packages
RECREATE = 'rm -rf "$POD"/host*; echo x >> "$POD/recreated"; echo READY > "$POD/state"'
# The loop is bounded, so that a failing test leaves nothing running.
AWAIT_GO = 'for i in $(seq 600); do [ -e "$POD/go" ] && break; sleep 0.05; done'


class StandInPod:
    """Two hosts behind the stand-in gcloud, which comes first on the PATH."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "state").write_text("READY")
        (folder / "bin").mkdir()
        for name, words in {
            "gcloud": [Path(__file__).with_name("gcloud.py")],
            "python3": [],
        }.items():
            command = shlex.join(map(str, [sys.executable, "-S", *words]))
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        self.env = {"POD": str(folder), "PATH": f"{folder / 'bin'}:{os.defpath}"}

        self.launcher = LAUNCHER

    def _launch(self, *words):
        return subprocess.Popen(
            [*self.launcher, "--zone", "z", "--poll-interval", "0.05", "--timeout", "60", *words],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="surrogateescape",
        )

    def start(self, script, *flags, tpu="pod"):
        command = ["sh", "-c", script] if isinstance(script, str) else script
        return self._launch("--grace", "30", *flags, tpu, "--", *command)

    def output(self, launcher, status=0):
        out, self.err = launcher.communicate(timeout=120)
        assert launcher.returncode == status and "Traceback" not in self.err, out + self.err
        return out

    def run(self, script, *flags, status=0, **where):
        return self.output(self.start(script, *flags, **where), status)

    def begin(self, action, *flags):
        return self._launch(action, "pod", *flags)

    def ask(self, action, *flags, status=0):
        return self.output(self.begin(action, *flags), status)

    def set(self, name, text=""):
        """Write one of the files that control the stand-in."""
        (self.folder / "new").write_text(str(text))
        (self.folder / "new").replace(self.folder / name)

    def calls(self, word):
        return sum(word in call for call in self.lines("calls"))

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []


def lines_of(out, host):
    return re.findall(rf"^\[host {host}\] (.*)$", out, re.MULTILINE)
