import json

import pytest

from tests.support.commands import TINY, curve, seqtrain

JOB = (*TINY, "--cpu", "--max-tokens", 64, "--disable-validation")


def test_the_table_and_the_trace_cover_ten_updates(data, tmp_path):
    job = ("train", data, *JOB, "--max-update", 15)
    log = seqtrain(*job, "--profile", "--save-dir", tmp_path / "a").out
    table = (tmp_path / "a" / "profile.txt").read_text()
    heading, phases, operations = table.split("\n\n")
    assert heading == "mean of 10 update(s)" and table.strip() in log
    shares = [float(line.split()[-1].rstrip("%")) for line in phases.splitlines()[1:]]
    assert len(shares) == 4 and sum(shares) == pytest.approx(100, abs=0.3)
    assert "aten::" in operations
    events = json.loads((tmp_path / "a" / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "backward" for event in events) == 10

    seqtrain(*job, "--save-dir", tmp_path / "b")
    assert curve(tmp_path / "a") == curve(tmp_path / "b")


def test_a_run_too_short_to_time_says_so(data, tmp_path):
    outcome = seqtrain("train", data, *JOB, "--max-update", 2, "--profile", "--save-dir", tmp_path)
    assert "--profile timed nothing" in outcome.out + outcome.err
