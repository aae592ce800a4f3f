"""The tolerances and the commands in docs/ci.md are those of the code."""

import re
import shlex

import pytest

from seqtrain.metrics.tolerances import DEFAULTS
from tests.support.commands import ROOT, seqtrain

PAGE = (ROOT / "docs" / "ci.md").read_text()


@pytest.mark.parametrize("field", ["loss", "gnorm", "lr", "weights"])
def test_the_table_of_tolerances(field):
    cells = " | ".join(f"{getattr(DEFAULTS[p], field):g}" for p in ("fp32", "fp16", "bf16"))
    assert f"`--{field.replace('weights', 'weight')}-tolerance` | {cells} |" in PAGE


def test_the_commands_of_the_workflow(data, tmp_path, monkeypatch, quick_starts):
    """With fewer updates, and without the set-ups that need processes of their own."""
    yaml = pytest.importorskip("yaml")
    (job,) = yaml.safe_load(PAGE.split("```yaml")[1].split("```")[0])["jobs"].values()
    lines = [line for step in job["steps"] for line in step.get("run", "").splitlines()]
    commands = re.findall(r"`(seqtrain train \$JOB.*?)`", PAGE)
    commands += [line for line in lines if line.startswith("seqtrain ")]
    assert len(commands) == 4
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci" / "data").symlink_to(data)
    for command in commands:
        command = command.replace("$JOB", job["env"]["JOB"] + " --max-update=2")
        seqtrain(*shlex.split(re.sub(r",cpu:2|,cuda\+optional", "", command))[1:])
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written >= {"train.xml", "train.md", "check.xml", "check.md", "curves.html"}
