"""The all-gather and its failures, with workers as threads around a real store."""

import pickle
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from seqtrain.backends.base import SingleProcess
from seqtrain.errors import GateError, InputError, Interrupted, RunError, SeqtrainError
from seqtrain.launch.failures import Failure, WorkersLost, error_from_exit_code
from seqtrain.launch.group import StoreGroup
from seqtrain.launch.rendezvous import Address, announce_failure, connect, serve


@pytest.fixture
def store():
    return serve(Address())


def outcomes(store, size, work, *, ranks=None, timeout=30, **group_options):
    """Run `work` on each worker, and return what each one returned or raised."""
    group_options.setdefault("abort", lambda error: None)

    def worker(rank):
        try:
            with StoreGroup(store, rank, size, timeout, **group_options) as group:
                return work(group)
        except Exception as error:
            return error

    ranks = range(size) if ranks is None else ranks
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(worker, ranks))


def test_every_worker_gets_every_value_in_the_order_of_ranks(store):
    def value(rank, turn):
        return {"rank": rank, "text": f'],["é\n{turn}', "list": [None, 0.1 * turn]}

    seen = outcomes(store, 12, lambda group: [group.gather(value(group.rank, t)) for t in range(5)])
    assert seen == [[[value(rank, turn) for rank in range(12)] for turn in range(5)]] * 12


def test_a_group_of_one_treats_values_as_a_larger_group_does(store):
    value = {1: (2, 3)}
    assert outcomes(store, 1, lambda group: group.gather(value)) == [SingleProcess().gather(value)]


def test_the_values_together_may_exceed_the_stores_limit_of_8_mib(store):
    sizes = outcomes(store, 3, lambda group: [len(text) for text in group.gather("x" * 3_000_000)])
    assert sizes == [[3_000_000] * 3] * 3


def test_gathers_leave_no_keys_behind(store):
    def work(group):
        for _ in range(300):
            group.gather(0)

    assert outcomes(store, 3, work) == [None] * 3
    assert store.num_keys() < 15


def test_a_restarted_job_is_not_confused_by_the_keys_of_the_last(store):
    def fail(group):
        group.gather("old")
        raise RunError("the first attempt failed.")

    outcomes(store, 3, fail)
    assert outcomes(store, 2, lambda group: group.gather("new"), ranks=[1, 0]) == [["new"] * 2] * 2


def test_the_store_of_one_host_listens_on_loopback_only(store):
    with socket.socket() as other:
        other.bind(("127.0.0.2", store.port))  # taken, if the store listened on all addresses
        assert other.getsockname()[1] == store.port


def test_a_taken_port_is_named(store):
    with pytest.raises(RunError, match=f"cannot meet at 127.0.0.1:{store.port}"):
        serve(Address(port=store.port))


@pytest.mark.parametrize(("present", "named"), [([0, 2], "ranks 1, 3 did"), ([1], "rank 0 did")])
def test_workers_that_never_join_are_logged_and_named(store, caplog, present, named):
    for error in outcomes(store, 4, None, ranks=present, timeout=0.6):
        assert error.exit_status == 4 and f"{named} not join" in str(error)
    assert "waiting" in caplog.text


def test_a_rank_0_that_never_opens_the_store_is_named():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(WorkersLost, match=r"rank 0 did not join at 127\.0\.0\.1"):
            connect(Address(*unanswered.getsockname()), timeout=0.2)


def test_a_signal_ends_the_wait_for_missing_workers(store):
    (stop,) = outcomes(store, 2, None, ranks=[0], timeout=1.5, received_signal=lambda: 15)
    assert stop.exit_status == 143


def test_two_workers_of_one_rank_are_refused(store):
    for error in outcomes(store, 3, None, ranks=[0, 1, 1], timeout=5):
        assert "its own --distributed-rank" in str(error)


def test_a_death_before_all_have_joined_ends_the_wait(store):
    announce_failure(Address(store.host, store.port), WorkersLost([2], "was killed"))
    assert [error.ranks for error in outcomes(store, 3, None, ranks=[0, 1])] == [[2], [2]]


def test_all_workers_of_a_lost_host_are_named_also_to_one_that_is_blocked(store):
    released, aborted = threading.Event(), []

    def abort(error):
        aborted.append(error.ranks)
        released.set()

    def work(group):
        group.gather(0)
        if group.rank >= 2:
            group._heartbeat.stop()
        if group.rank >= 1:
            released.wait(60)  # as if in a collective
        group.gather(0)

    rank_0, *_ = outcomes(store, 4, work, timeout=2, abort=abort)
    assert rank_0.exit_status == 4 and "ranks 2, 3 sent no heartbeat" in str(rank_0)
    assert aborted[0] == [2, 3]


def test_a_slow_rank_0_is_not_taken_for_dead(store):
    def work(group):
        time.sleep(2.5 if group.rank == 0 else 0)
        return group.gather(group.rank)

    assert outcomes(store, 2, work, timeout=1.5) == [[0, 1]] * 2


def test_heartbeat_timeout_limits_a_slow_worker_too(store):
    def work(group):
        if group.rank == 0:
            block_until_the_job_fails(group)
        return group.gather(group.rank)

    for error in outcomes(store, 2, work, timeout=4, straggler_timeout=0.5):
        assert "rank 0 made no progress" in str(error)


def block_until_the_job_fails(group):
    group._heartbeat._failed.wait(60)


def keep_working(_group):
    deadline = time.monotonic() + 2.5
    while time.monotonic() < deadline:
        time.sleep(0.003)
        time.sleep(0.003)


@pytest.mark.parametrize(
    ("rank_0_does", "is_stuck"), [(block_until_the_job_fails, True), (keep_working, False)]
)
def test_a_step_is_stuck_only_if_no_worker_moves(store, rank_0_does, is_stuck):
    def work(group):
        with group.may_wait():
            if group.rank == 0:
                rank_0_does(group)
            return group.gather(0)

    for outcome in outcomes(store, 2, work, timeout=1.5, collective_timeout=1.2):
        assert "collective is stuck" in str(outcome) if is_stuck else outcome == [0, 0]


def test_a_request_returns_on_all_workers_at_one_step(store):
    collective = threading.Barrier(3)

    def work(group):
        step, requests = 0, []
        while not requests:
            step += 1
            collective.wait(60)
            requests = group.poll("stop" if group.rank == 2 and step >= 5 else None)
        return step, requests

    first, *others = outcomes(store, 3, work, timeout=4)
    assert others == [first, first] and first[0] > 5 and first[1] == ["stop"]


@pytest.mark.parametrize(
    "error",
    [InputError("bad.", "Fix it.", "a.txt", 7), GateError("too slow."), RunError("disk full.")],
)
def test_one_workers_error_becomes_everyones(store, error):
    def work(group):
        if group.rank == 1:
            raise error
        group.gather(0)

    assert [(type(e), str(e)) for e in outcomes(store, 3, work)] == [(type(error), str(error))] * 3


def test_a_bug_keeps_its_traceback_and_ends_the_others(store):
    rank_0, rank_1 = outcomes(store, 2, lambda group: group.gather(1 / (1 - group.rank)))
    assert isinstance(rank_1, ZeroDivisionError)
    assert rank_0.exit_status == 1 and "rank 1 failed with ZeroDivisionError" in str(rank_0)


def test_a_last_save_that_fails_is_reported_in_place_of_the_signal(store):
    def work(group):
        if group.rank == 1:
            raise Interrupted(signal.SIGTERM)
        time.sleep(0.1)
        raise RunError("disk full.")

    assert [error.exit_status for error in outcomes(store, 2, work)] == [4, 4]


def test_a_worker_that_ends_early_does_not_leave_the_others_waiting(store):
    rank_0, _ = outcomes(store, 2, lambda group: group.rank or group.gather(0))
    assert "rank 1 ended before the other workers" in str(rank_0)


@pytest.mark.parametrize(
    "error", [WorkersLost([3, 4], "died"), Interrupted(10, "Saved."), SeqtrainError("a bug")]
)
def test_errors_survive_json_and_pickling(error):
    by_store = Failure.decode(Failure(error, 1).encode().encode()).error
    for copy in (by_store, pickle.loads(pickle.dumps(error))):
        assert (str(copy), copy.exit_status) == (str(error), error.exit_status)


@pytest.mark.parametrize(
    ("exit_code", "ranks", "status", "message"),
    [
        (7, [3], 4, "the worker of rank 3 ended with status 7."),
        (-11, [0, 1], 4, "the workers of ranks 0, 1 were killed by SIGSEGV."),
        (-9, [], 4, "a process of the job was killed by SIGKILL.\nThe system may have run out"),
        (-40, [3], 4, "the worker of rank 3 was killed by signal 40."),
        (130, [3], 130, "stopped by SIGINT."),
    ],
)
def test_how_a_process_died_is_named(exit_code, ranks, status, message):
    error = error_from_exit_code(exit_code, ranks)
    assert error.exit_status == status and str(error).startswith(message)
