"""The commands of the example workflow in docs/ci.md run as they are written."""

import re
import shlex

import pytest

from tests.support.commands import ROOT, seqtrain

PAGE = (ROOT / "docs" / "ci.md").read_text()


def test_the_commands_of_the_workflow(data, tmp_path, monkeypatch, quick_starts):
    """They run with fewer updates, and without the set-ups that need processes of their own."""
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
