"""Starting a job on a pod, and seeing it through."""

import json
import signal

import pytest

from tests.launch.processes import wait_for
from tests.pod.stand_in import AWAIT_GO, RECREATE, ROOT, lines_of

pytestmark = pytest.mark.slow


def test_every_hosts_output_comes_back_with_its_prefix(pod):
    out = pod.run(r'echo "I am $HOST"; echo warning >&2; echo "@exit 9"; printf "caf\351"')
    for host in (0, 1):
        assert lines_of(out, host) == [f"I am {host}", "warning", "@exit 9", "caf\udce9"]
    assert len(out.splitlines()) == 8


def test_arguments_and_variables_arrive_intact(pod):
    words = ["(0.9, 0.98)", '{"beam": 5}', "it's", "a  b", "", "$HOME `id` *;", "x\ny\\", "--", "ü"]
    code = "import json, os, sys; print(json.dumps([os.environ['NOTE'], *sys.argv[1:]]))"
    out = pod.run(["python3", "-c", code, *words], "--env", "NOTE=a='b' $c_d")
    assert json.loads(*lines_of(out, 1)) == ["a='b' $c_d", *words]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("exit 3", 3),
        ('[ "$HOST" = 0 ] && exit 4; sleep 0.3; exit 3', 3),
        ("exit $((2 * HOST))", 2),
        ("exit 255", 255),
        ("kill -KILL $$", 137),
        (["no-such-program"], 127),
    ],
    ids=str,
)
def test_the_exit_status_comes_back(pod, script, status):
    pod.run(script, status=status)


@pytest.mark.parametrize("status", [3, 4])
def test_a_failure_on_a_healthy_pod_is_not_retried(pod, status):
    script = f'echo x >> "$POD/ran-$HOST"; exit {status}'
    pod.run(script, "--recreate-command", RECREATE, "--grace", "0.5", status=status)
    assert len(pod.lines("ran-0")) == 1 and not pod.lines("recreated")


def test_a_host_that_outlives_a_failed_one_is_ended(pod):
    script = f"""[ "$HOST" = 0 ] && exit 4; trap '' TERM; {AWAIT_GO}; echo survived"""
    assert "survived" not in pod.run(script, "--grace", "0.2", status=4)


def test_the_checkout_is_installed_before_the_command_runs(pod):
    install = (
        "mkdir -p ../env/bin && cmp seqtrain/errors.py $ROOT/seqtrain/errors.py && ls && "
        "printf '#!/bin/sh\\necho installed' > ../env/bin/seqtrain && chmod +x ../env/bin/*"
    )
    out = pod.run(["seqtrain"], "--install-command", install, "--env", f"ROOT={ROOT}")
    for host in (0, 1):
        assert lines_of(out, host)[-1] == "installed"
        assert "setup.cfg" in lines_of(out, host) and "tests" not in lines_of(out, host)


def test_a_failed_install_starts_the_command_nowhere(pod):
    assert pod.run("echo ran", "--install-command", 'exit "$HOST"', status=1) == ""


def test_a_dry_run_prints_the_commands_and_runs_none(pod):
    out = pod.run(["seqtrain", "a b"], "--dry_run", "--install", "--recreate-command", RECREATE)
    assert "gcloud compute tpus tpu-vm ssh pod --worker=HOST" in out
    assert "seqtrain 'a b'" in out and "pip install" in out and RECREATE in out
    assert not pod.lines("calls") and not pod.lines("recreated")


@pytest.mark.parametrize("route", ["--internal-ip", "--tunnel-through-iap"])
def test_connection_flags_reach_gcloud(pod, route):
    pod.run("true", route, "--project", "p", tpu="me@pod")
    for call in map(json.loads, pod.lines("calls")):
        assert "--project=p" in call and ("describe" in call or route in call)


@pytest.mark.parametrize("gcloud_does", ["give up", "retry"])
def test_a_dropped_connection_costs_no_line_and_starts_nothing_twice(pod, gcloud_does):
    (pod.folder / "drop-1").write_text(gcloud_does)
    await_drop = AWAIT_GO.replace('-e "$POD/go"', '! -e "$POD/drop-1"')
    script = (
        f'echo x >> "$POD/ran-$HOST"; echo first; echo second; {await_drop}; echo third; exit 3'
    )
    assert lines_of(pod.run(script, status=3), 1) == ["first", "second", "third"]
    assert len(pod.lines("ran-1")) == 1 and not (pod.folder / "drop-1").exists()


def test_the_job_outlives_the_launcher_and_can_be_attached_to(pod):
    script = f'echo x >> "$POD/ran-$HOST"; echo begun; {AWAIT_GO}; echo ended; exit 3'
    with pod.start(script) as launcher:
        job = launcher.stderr.readline().split()[-1]
        assert launcher.stdout.readline() and launcher.stdout.readline()
        launcher.kill()
    (pod.folder / "go").touch()
    assert lines_of(pod.run(script, "--attach", job, status=3), 0) == ["begun", "ended"]
    assert len(pod.lines("ran-0")) == 1


def test_attaching_to_an_unknown_job_starts_nothing(pod):
    flags = ["--attach", "typo", "--recreate-command", RECREATE, "--grace", "0"]
    assert pod.run("echo ran", *flags, status=4) == "" and "no such job" in pod.err


def test_ctrl_c_lets_every_host_save(pod):
    launcher = pod.start(f"trap 'echo saved; exit 143' TERM; echo begun; {AWAIT_GO}")
    assert launcher.stdout.readline() and launcher.stdout.readline()
    launcher.send_signal(signal.SIGINT)
    out, _ = launcher.communicate(timeout=120)
    assert launcher.returncode == 130 and lines_of(out, 0)[-1] == lines_of(out, 1)[-1] == "saved"


def test_a_host_out_of_reach_ends_the_wait(pod):
    (pod.folder / "unreachable").touch()
    pod.run("true", "--timeout", "0.5", status=4)
    assert "Connection timed out" in pod.err and "may still run" in pod.err


def preempting(times, how):
    """A job that counts its starts in shared storage, and loses its pod in the first `times`."""
    return f"""
        echo x >> "$POD/starts-$HOST"; echo "start $(wc -l < "$POD/starts-$HOST")"
        [ "$(wc -l < "$POD/starts-$HOST")" -gt {times} ] && exit 0
        until cmp -s "$POD/starts-0" "$POD/starts-1"; do sleep 0.05; done
        [ "$HOST" = 1 ] && exit 4
        {how}
    """


@pytest.mark.parametrize(
    "how",
    [
        pytest.param('rm "$POD/state"; exit 143', id="deleted"),
        pytest.param('(sleep 0.5; echo PREEMPTED > "$POD/state") & exit 143', id="state is late"),
        pytest.param(
            'echo PREEMPTED > "$POD/state"; touch "$POD/drop-0"; echo more; sleep 0.3', id="cut off"
        ),
    ],
)
def test_after_a_preemption_the_pod_is_recreated_and_the_job_installed_and_resumed(pod, how):
    flags = ["--recreate-command", RECREATE, "--install-command", "echo installed"]
    out = pod.run(preempting(1, how), *flags)
    assert lines_of(out, 0) == ["installed", "start 1", "installed", "start 2"]
    assert len(pod.lines("recreated")) == 1


def test_restarts_have_a_limit(pod):
    script = preempting(9, 'echo PREEMPTED > "$POD/state"; exit 143')
    pod.run(script, "--recreate-command", RECREATE, "--max-restarts", "2", status=4)
    assert len(pod.lines("recreated")) == 2 and len(pod.lines("starts-0")) == 3
    assert "--max-restarts" in pod.err


def test_a_preemption_without_a_recreate_command_ends_the_job(pod):
    pod.run(preempting(1, 'echo PREEMPTED > "$POD/state"; exit 143'), status=4)
    assert "--recreate-command" in pod.err


def test_a_job_lost_to_a_reboot_restarts_on_the_same_pod(pod):
    out = pod.run(preempting(1, "kill -KILL $PPID"), "--recreate-command", RECREATE, "--grace", "1")
    assert lines_of(out, 0) == ["start 1", "start 2"] and not pod.lines("recreated")


def test_a_job_lost_to_a_repair_that_outlasts_the_timeout_restarts_on_the_same_pod(pod):
    pod.set("hosts", 1)
    pod.set("drop-0")
    script = """[ -e "$POD/ran" ] && exit 0; touch "$POD/ran"; rm "$HOME"/*.pyz
        printf '%s -\\n' REPAIRING REPAIRING READY > "$POD/timeline"; echo first; echo second"""
    pod.run(script, "--recreate-command", RECREATE, "--timeout", "0", "--grace", "0")
    assert "a host lost the job; restart 1" in pod.err and not pod.lines("recreated")


def test_a_missing_pod_is_refused_or_created_on_a_later_try(pod):
    (pod.folder / "state").unlink()
    pod.run("echo ran", status=2)
    assert "NOT_FOUND" in pod.err
    second_try = f'[ -e "$POD/tried" ] || {{ touch "$POD/tried"; exit 1; }}; {RECREATE}'
    assert lines_of(pod.run("echo ran", "--recreate-command", second_try), 0) == ["ran"]


def test_a_pod_whose_repair_failed_is_recreated(pod):
    pod.set("state", "UNKNOWN")
    assert lines_of(pod.run("echo ran", "--recreate-command", RECREATE), 0) == ["ran"]


def test_a_host_in_two_networks_counts_once(pod):
    pod.set("networks", 2)
    assert sorted(pod.run("echo ran").splitlines()) == ["[host 0] ran", "[host 1] ran"]


def test_an_ssh_agent_with_other_keys_ends_the_launch_at_once(pod):
    pod.set("other-keys")
    pod.run("echo ran", "--recreate-command", RECREATE, status=2)
    assert "ssh-add" in pod.err and pod.calls('"scp"') == 1


@pytest.mark.parametrize("name", ["pod", "my-request"])
def test_a_queued_pod_is_awaited_beyond_the_timeout_and_keeps_its_place(pod, name):
    (pod.folder / "state").unlink()
    pod.set("queue", f"{name} WAITING_FOR_RESOURCES")
    launcher = pod.start("echo ran", "--recreate-command", RECREATE, "--timeout", "0")
    wait_for(lambda: pod.calls("tpu-vm") > 4 or launcher.poll() is not None)
    pod.set("state", "READY")
    pod.set("queue", f"{name} ACTIVE")
    assert lines_of(pod.output(launcher), 1) == ["ran"] and not pod.lines("recreated")
    assert pod.err.count("pod is QUEUED (WAITING_FOR_RESOURCES)") == 1


def test_a_suspended_request_is_made_again_once_and_then_awaited(pod):
    (pod.folder / "state").unlink()
    pod.set("queue", "pod SUSPENDED")
    request = 'echo x >> "$POD/recreated"; echo pod WAITING_FOR_RESOURCES > "$POD/queue"'
    launcher = pod.start("echo ran", "--recreate-command", request, "--timeout", "0")
    assert any("is QUEUED" in line for line in iter(launcher.stderr.readline, ""))
    pod.set("state", "READY")
    assert lines_of(pod.output(launcher), 0) == ["ran"] and len(pod.lines("recreated")) == 1


@pytest.mark.parametrize(("error", "status"), [("UNAVAILABLE", 2), ("PERMISSION_DENIED", 0)])
def test_only_a_queue_that_may_hold_the_pod_prevents_creating_it(pod, error, status):
    (pod.folder / "state").unlink()
    pod.set("queue-error", error)
    pod.run("true", "--recreate-command", RECREATE, status=status)
    assert len(pod.lines("recreated")) == (status == 0)


@pytest.mark.parametrize(
    "flags", [["--env", "x"], ["--attach", "a; b"], ["--max-restarts", "-1"], ["--grace", "nan"]]
)
def test_bad_flags_are_refused(pod, flags):
    pod.run("true", *flags, status=2)
    assert pod.err.startswith("error: ") and flags[0] in pod.err and not pod.lines("calls")
