"""The launcher beside a queued request, in each of the states that Google gives one."""

import pytest

from tests.pod.stand_in import lines_of

pytestmark = pytest.mark.slow

REQUESTS = "gcloud compute tpus queued-resources"
CREATE_POD = f"{REQUESTS} delete pod --zone z --force; {REQUESTS} create pod --zone z"
IMPATIENT = "--recreate-command", CREATE_POD, "--timeout", "0", "--grace", "0"
PROVISIONING = [
    *("- PROVISIONING", "CREATING PROVISIONING", "DELETING PROVISIONING"),
    *("UNAVAILABLE PROVISIONING", "CREATING PROVISIONING", "CREATING ACTIVE", "READY ACTIVE"),
]


@pytest.fixture(autouse=True)
def one_host(pod):
    pod.set("hosts", 1)


@pytest.mark.parametrize(
    "preemption",
    [
        ["READY SUSPENDING", "PREEMPTED SUSPENDING", *["- SUSPENDING"] * 3, "- SUSPENDED"],
        ["DELETING DELETING", *["- DELETING"] * 3, "- -"],
        [*["DELETING -"] * 3, "- -"],
    ],
    ids=["suspending", "deleting", "no request"],
)
def test_one_preemption_takes_one_restart_and_one_request(pod, preemption):
    pod.set("preemption", "\n".join(preemption))
    script = 'echo ran; mv "$POD/preemption" "$POD/timeline" 2>&- || exit 0; exit 143'
    out = pod.run(script, *IMPATIENT, "--max-restarts", "1")
    assert lines_of(out, 0) == ["ran", "ran"]
    assert pod.calls('"create"') == 1 and "not supported" not in pod.err


def test_provisioning_outlasts_the_timeout_and_a_first_pod_takes_no_restart(pod):
    pod.set("state")
    pod.set("provisioning", "\n".join(PROVISIONING))
    assert lines_of(pod.run("echo ran", *IMPATIENT, "--max-restarts", "0"), 0) == ["ran"]
    assert pod.calls('"create"') == pod.calls('"delete"') == 1


def test_attaching_to_a_job_whose_pod_is_queued_again_restarts_it(pod):
    pod.set("timeline", "\n".join([*["- WAITING_FOR_RESOURCES"] * 3, "READY ACTIVE"]))
    assert lines_of(pod.run("echo ran", "--attach", "old", *IMPATIENT), 0) == ["ran"]
    assert not pod.calls('"create"')


def test_requests_that_fail_take_no_restart(pod):
    pod.set("state")
    third_try = f'echo x >> tries; [ "$(wc -l < tries)" -ge 3 ] || exit 1; {CREATE_POD}'
    pod.run("true", "--recreate-command", third_try, "--max-restarts", "0")


@pytest.mark.parametrize(
    ("command", "status", "message"), [("false", 4, "kept failing"), ("typo", 2, "could not run")]
)
def test_a_recreate_command_that_cannot_succeed_ends_the_launch(pod, command, status, message):
    pod.set("state")
    pod.run("true", "--recreate-command", command, "--timeout", "0", status=status)
    assert message in pod.err


def test_a_pod_that_is_being_released_is_refused_without_a_recreate_command(pod):
    pod.set("queue", "my-request SUSPENDING")
    pod.run("true", status=2)
    assert "RELEASING (SUSPENDING)" in pod.err
