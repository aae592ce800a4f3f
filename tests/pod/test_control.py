"""`seqtrain pod status`, `logs` and `stop`."""

import re

import pytest

from tests.pod.stand_in import AWAIT_GO, lines_of
from tests.support.commands import seqtrain

SAVES = f"exec 2>&-; trap 'echo saved; exit 143' TERM; echo begun; {AWAIT_GO}; echo ended"


def abandoned_job(pod, *flags, lines=2):
    """Start a job, kill its launcher, and return the job's name."""
    with pod.start(SAVES, *flags) as launcher:
        job = launcher.stderr.readline().split()[-1]
        assert all(launcher.stdout.readline() for _ in range(lines))
        launcher.kill()
    return job


@pytest.mark.slow
def test_a_running_job_is_shown_read_and_stopped_though_a_later_one_has_ended(pod):
    job = abandoned_job(pod, "--install-command", "echo installed", "--env", "KEY=secret", lines=4)
    pod.run("echo other")
    other = re.search(r"--attach (\S+)", pod.err)[1]

    head, title, *hosts = pod.ask("status").splitlines()
    assert head == "pod: READY, 2 hosts" and hosts == ["  host 0: running", "  host 1: running"]
    assert title.startswith(f"job {job}: sh -c ") and "secret" not in title
    assert lines_of(pod.ask("logs"), 1) == ["installed", "begun"]
    assert lines_of(pod.ask("logs", "--job", other), 1) == ["other"]

    assert pod.ask("stop").count("ended with status 143") == 2
    assert lines_of(pod.ask("logs", "--job", job), 0) == ["installed", "begun", "saved"]
    assert f"job {other}:" in pod.ask("status")


@pytest.mark.slow
def test_logs_can_follow_a_job_to_its_end(pod):
    abandoned_job(pod)
    reader = pod.begin("logs", "--follow")
    assert "begun" in reader.stdout.readline()
    pod.set("go")
    assert reader.stdout.read().count("ended") == 2
    pod.output(reader)


@pytest.mark.slow
def test_a_stopped_job_is_not_restarted_by_its_launcher(pod):
    launcher = pod.start(SAVES, "--recreate-command", "true", "--grace", "1")
    assert launcher.stdout.readline() and launcher.stdout.readline()
    pod.ask("stop")
    assert "begun" not in pod.output(launcher, 143)


@pytest.mark.slow
def test_a_host_out_of_reach_is_named_and_the_others_are_shown(pod):
    pod.run("exit 3", status=3)
    pod.set("unreachable-1")
    assert pod.ask("status", status=4).endswith("  host 0: ended with status 3\n")
    assert "out of reach: 1" in pod.err


@pytest.mark.slow
def test_a_pod_without_a_job_or_a_node(pod, monkeypatch):
    for name, value in pod.env.items():
        monkeypatch.setenv(name, value)

    def ask(*words, status=0):
        return seqtrain("pod", *words, "pod", "--zone", "z", status=status)

    assert ask("status").out == "pod: READY, 2 hosts\nno job\n"
    assert "has started no job" in ask("stop", status=2).err
    assert "has no job typo" in ask("logs", "--job", "typo", status=2).err
    (pod.folder / "state").unlink()
    assert "NOT_FOUND" in ask("status", status=2).err
    pod.set("queue", "pod PROVISIONING")
    assert ask("status").out == "pod: QUEUED (PROVISIONING)\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs TARGET"),
        ("pod", "Give the command after --"),
        ("status", "needs the pod's name"),
        ("pod status", "before the name"),
        ("pod ls -- -l", "before the name"),
        ("stop pod -- ls", "runs no command"),
        ("stop pod --dry-run", "--dry-run needs a command to run"),
        ("status pod --follow", "needs `seqtrain pod logs`"),
        ("pod --internal-ip --tunnel-through-iap -- ls", "exclude each other"),
    ],
)
def test_a_mistake_is_explained(line, message, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert message in seqtrain("pod", *line.split(), status=2).err
