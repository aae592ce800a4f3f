"""Makes the files that are copied to the hosts.

The bundle is a zip file with the agent, a description of the job and seqtrain's source. It stays on
the hosts, so it holds no secret. A stage's command and variables travel in a launch file, which is
JSON, so that no shell parses them.
"""

import configparser
import io
import json
import os
import re
import subprocess
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from seqtrain.config.pod import PodSettings
from seqtrain.errors import InputError
from seqtrain.pod import agent
from seqtrain.urls import redact

_ROOT = Path(__file__).resolve().parents[2]
"""This is a checkout, or the folder that the package is installed in."""
_PROJECT_FILES = (*agent.ENTRY_SCRIPTS, "setup.cfg", "pyproject.toml", "README.md", "LICENSE")

# Ubuntu ships `venv` in a package of its own, which only root could install.
_INSTALL_COMMAND = """\
set -e
if [ ! -x ../env/bin/pip ]; then
  rm -rf ../env
  if python3 -c "import ensurepip" 2> /dev/null; then
    python3 -m venv ../env
  else
    python3 -m pip install -q --upgrade --target ../virtualenv virtualenv
    PYTHONPATH=../virtualenv python3 -m virtualenv -q ../env
  fi
fi
../env/bin/pip install -q ".[tpu,gcs]"\
"""
_TRAIN_SCRIPT = """\
import sys

from seqtrain.cli.interrupts import exiting_at_ctrl_c

with exiting_at_ctrl_c():
    from seqtrain import cli_main, main_gpu, main_tpu, parse_args

if __name__ == "__main__":
    cli_main(sys.argv[1:] + {flags})
"""


@dataclass(frozen=True)
class PodJob:
    stages: dict[str, list[str]]
    """The commands that every host runs, in order: "install" if it was asked for, then "run"."""
    env: dict[str, str]
    grace: float
    """The number of seconds between SIGTERM and SIGKILL."""

    @classmethod
    def from_settings(cls, settings: PodSettings) -> "PodJob":
        stages = {}
        if settings.install or settings.install_command:
            stages["install"] = ["sh", "-c", settings.install_command or _INSTALL_COMMAND]
        stages["run"] = settings.command
        return cls(stages, settings.variables, settings.grace)


def make_bundle(job: PodJob) -> bytes:
    stages = {stage: redact(words) for stage, words in job.stages.items()}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        bundle.write(agent.__file__, "__main__.py")
        bundle.writestr("job.json", json.dumps({"stages": stages, "grace": job.grace}))
        if "install" in job.stages:
            for name, source in _source_tree().items():
                bundle.writestr(f"checkout/{name}", source)
    return content.getvalue()


def make_launch_file(job: PodJob, stage: str) -> bytes:
    return json.dumps({"command": job.stages[stage], "env": job.env}).encode()


def _source_tree() -> dict[str, bytes]:
    """Return only the files that pip needs to install this copy, and no data or keys near it."""
    project = {_ROOT / name for name in _PROJECT_FILES}
    if all(path.exists() for path in project):
        return _read_files(project | (_package_files_of_checkout() - _ignored_files()))
    installed = {path for path in _ROOT.glob("seqtrain/**/*") if path.suffix != ".pyc"}
    return _read_files(installed) | _project_files_of_installed_copy()


def _read_files(paths: set[Path]) -> dict[str, bytes]:
    files = filter(Path.is_file, sorted(paths))
    return {path.relative_to(_ROOT).as_posix(): path.read_bytes() for path in files}


def _package_files_of_checkout() -> set[Path]:
    setup = configparser.ConfigParser()
    setup.read(_ROOT / "setup.cfg", encoding="utf-8")
    patterns = ["**/*.py", *setup["options.package_data"]["seqtrain"].replace(",", " ").split()]
    return {path for pattern in patterns for path in (_ROOT / "seqtrain").glob(pattern)}


def _ignored_files() -> set[Path]:
    if not (_ROOT / ".git").exists():
        return set()
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "seqtrain"]
    try:
        names = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            "git could not list the ignored files, which must not go to the hosts.",
            "Make `git status` work there, or launch from an installed copy of seqtrain.",
            _ROOT,
        ) from error
    return {_ROOT / os.fsdecode(name) for name in names.split(b"\0")}


def _project_files_of_installed_copy() -> dict[str, bytes]:
    """seqtrain is not in a registry, so the hosts rebuild it from the installed files."""
    import tomli_w  # An installed copy has its dependencies.

    installed = metadata.distribution("seqtrain")
    required: list[str] = []
    extras: dict[str, list[str]] = {}
    for requirement in installed.requires or []:
        extra = re.search(r"""extra == ["'](.+?)["']""", requirement)
        (extras.setdefault(extra[1], []) if extra else required).append(requirement)
    pyproject = {
        "build-system": {"requires": ["setuptools>=64"], "build-backend": "setuptools.build_meta"},
        "project": {
            "name": "seqtrain",
            "version": installed.version,
            "requires-python": installed.metadata["Requires-Python"],
            "dependencies": required,
            "optional-dependencies": extras,
            "scripts": {entry.name: entry.value for entry in installed.entry_points},
        },
        "tool": {
            "setuptools": {
                "packages": {"find": {"include": ["seqtrain*"]}},
                "package-data": {"seqtrain": ["**/*"]},
            }
        },
    }
    return {
        "pyproject.toml": tomli_w.dumps(pyproject).encode(),
        "train.py": _TRAIN_SCRIPT.format(flags=[]).encode(),
        "train_tpu.py": _TRAIN_SCRIPT.format(flags=["--tpu", "--no-use-gpu"]).encode(),
    }
