"""Writes the zip file that is copied to the hosts, with the agent, the job and seqtrain's source.

The job's commands are stored as JSON, so no shell parses them.
"""

import json
import re
import zipfile
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from seqtrain.config.pod import PodSettings
from seqtrain.pod import agent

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
        return cls(stages, dict(word.split("=", 1) for word in settings.env), settings.grace)


def write_bundle(job: PodJob, path: Path) -> None:
    path.touch(mode=0o600)  # --env may hold a secret.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        bundle.write(agent.__file__, "__main__.py")
        bundle.writestr("job.json", json.dumps(asdict(job)))
        if "install" in job.stages:
            for name, content in _source_tree().items():
                bundle.writestr(f"checkout/{name}", content)


def _source_tree() -> dict[str, bytes]:
    """Return only the files that pip needs to install this copy, and no data or keys near it."""
    paths = [
        path for path in _ROOT.glob("seqtrain/**/*") if path.is_file() and path.suffix != ".pyc"
    ]
    project = [_ROOT / name for name in _PROJECT_FILES]
    is_checkout = all(path.exists() for path in project)
    tree = {
        path.relative_to(_ROOT).as_posix(): path.read_bytes()
        for path in sorted(paths + project if is_checkout else paths)
    }
    return tree if is_checkout else tree | _project_files_of_installed_copy()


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
