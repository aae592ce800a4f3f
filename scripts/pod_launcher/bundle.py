"""The one file that goes to the hosts: the agent, the job, and the checkout.

The job's commands are inside it as JSON, so no shell parses them.
"""

import json
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

from pod_launcher import agent

CHECKOUT = Path(__file__).resolve().parents[2]
INSTALLED = ("seqtrain/**/*", "train*.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE")
"""What an install needs. Data, checkpoints and keys in the checkout are not copied."""


@dataclass(frozen=True)
class Job:
    stages: dict[str, list[str]]
    """The commands that every host runs, in order: perhaps "install", then "run"."""
    env: dict[str, str]
    grace: float
    """Seconds between SIGTERM and SIGKILL."""


def bundle_name(job_id: str) -> str:
    return f"seqtrain-{job_id}.pyz"


def write_bundle(job: Job, path: Path) -> None:
    path.touch(mode=0o600)  # --env may hold a secret
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        bundle.write(agent.__file__, "__main__.py")
        bundle.writestr("job.json", json.dumps(asdict(job)))
        for pattern in INSTALLED if "install" in job.stages else ():
            for file in sorted(CHECKOUT.glob(pattern)):
                if file.is_file() and file.suffix != ".pyc":
                    bundle.write(file, "checkout" / file.relative_to(CHECKOUT))
