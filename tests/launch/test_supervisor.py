"""Child processes under a real supervisor: signals, deaths and errors."""

import os
import signal
import threading
from contextlib import contextmanager
from functools import partial

import pytest

from seqtrain.launch.signals import STOP_SIGNALS, StopSignals
from tests.launch import supervised_tasks as tasks
from tests.launch.forks import Fork
from tests.launch.processes import is_running, wait_for

pytestmark = pytest.mark.slow


def supervisor_of(task, folder, **options):
    return Fork(folder / "out", partial(tasks.supervise, task, folder), [], **options)


@contextmanager
def supervised(task, folder, **options):
    with supervisor_of(task, folder, **options) as parent:
        files = [folder / f"{rank}.pid" for rank in range(2)]
        wait_for(lambda: all(file.exists() for file in files))
        yield parent, [int(file.read_text()) for file in files]


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_signal_to_the_parent_lets_every_child_save(tmp_path, number):
    with supervised(tasks.save_at_a_signal, tmp_path) as (parent, _):
        parent.send_signal(number)
        assert parent.output(128 + number) == f"stopped by {number.name}.\n"
    assert len(list(tmp_path.glob("*.saved"))) == 2


def test_a_signal_to_one_child_lets_every_child_save(tmp_path):
    with supervised(tasks.save_at_a_signal, tmp_path) as (parent, children):
        os.kill(children[1], signal.SIGUSR1)
        parent.output(128 + signal.SIGUSR1)
    assert len(list(tmp_path.glob("*.saved"))) == 2


def test_a_failed_save_is_reported_in_place_of_the_earlier_signal(tmp_path):
    with supervised(tasks.fail_to_save, tmp_path) as (parent, _):
        parent.send_signal(signal.SIGTERM)
        assert parent.output(4) == "error: disk full.\n"


def test_one_ctrl_c_counts_once_though_it_reaches_parent_and_children(tmp_path):
    with supervised(tasks.save_at_a_signal, tmp_path, spawn_workers=True) as (parent, _):
        os.killpg(parent.process.pid, signal.SIGINT)
        assert parent.output(130) == "stopped by SIGINT.\n"
    assert len(list(tmp_path.glob("*.saved"))) == 2


@pytest.mark.parametrize("to_parent", [True, False])
def test_a_second_sigint_ends_everything(tmp_path, to_parent):
    with supervised(tasks.hang, tmp_path) as (parent, children):
        target = parent.process.pid if to_parent else children[1]
        os.kill(target, signal.SIGINT)
        wait_for((tmp_path / "1.signalled").exists)
        os.kill(target, signal.SIGINT)
        assert "without saving" in parent.output(130)
        wait_for(lambda: not any(map(is_running, children)))


def test_workers_do_not_outlive_a_killed_parent(tmp_path):
    with supervised(tasks.hang, tmp_path) as (parent, children):
        assert all(map(is_running, children))
        parent.send_signal(signal.SIGKILL)
        wait_for(lambda: not any(map(is_running, children)))


def test_workers_abort_also_while_their_parent_is_frozen(tmp_path):
    with supervised(tasks.abort_on_request, tmp_path) as (parent, children):
        parent.send_signal(signal.SIGSTOP)
        (tmp_path / "abort").touch()
        wait_for(lambda: not any(map(is_running, children)))
        parent.send_signal(signal.SIGCONT)
        assert "error: " in parent.output(4)


def test_workers_step_and_save_while_their_parent_is_frozen(tmp_path):
    with supervised(tasks.step_until_a_signal, tmp_path) as (parent, children):
        parent.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        wait_for(lambda: len(list(tmp_path.glob("*.stepped"))) == 2)
        os.kill(children[0], signal.SIGTERM)
        wait_for((tmp_path / "0.saved").exists)
        parent.send_signal(signal.SIGCONT)
        parent.output(128 + signal.SIGTERM)
    assert (tmp_path / "1.saved").exists()


def test_a_killed_child_is_named_and_a_stuck_one_is_ended(tmp_path):
    with supervised(tasks.hang, tmp_path) as (parent, children):
        os.kill(children[1], signal.SIGKILL)
        assert "rank 1 was killed by SIGKILL" in parent.output(4)
        assert not is_running(children[0])


def test_an_error_of_all_children_is_printed_once(tmp_path):
    with supervisor_of(tasks.fail_a_gate, tmp_path) as parent:
        assert parent.output(3) == "error: the gate failed.\n"


def test_a_bug_shows_one_traceback(tmp_path):
    with supervisor_of(tasks.hit_a_bug, tmp_path) as parent:
        output = parent.output(1)
    assert output.count("Traceback") == 1 and "rank 1 failed with KeyError" in output


def test_the_first_signal_counts_and_handlers_are_restored():
    before = [signal.getsignal(number) for number in STOP_SIGNALS]
    with StopSignals() as signals:
        assert signals.received() == 0
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)
        assert signals.received() == signal.SIGUSR1
    assert [signal.getsignal(number) for number in STOP_SIGNALS] == before
    assert signal.set_wakeup_fd(-1) == -1


def test_training_may_run_off_the_main_thread():
    received = []

    def work():
        with StopSignals() as signals:
            received.append(signals.received())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert received == [0]
