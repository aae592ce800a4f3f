"""Runs commands in new processes, which are forked from a server that has imported torch.

Importing torch and torch_xla takes longer than most tests do. For the same reason, a supervisor
inside such a process forks its workers. A test of how workers start must use `spawn_workers` or
`tests.launch.processes.started`.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from multiprocessing.context import ForkProcess
from unittest import mock

from seqtrain.cli.exit_status import exit_status_of
from seqtrain.cli.main import main
from seqtrain.launch.supervisor import Supervisor
from tests.launch.processes import free_port
from tests.support.commands import child_environment

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.launch.preload"])


def _start_server():
    with mock.patch.dict(os.environ, child_environment()):
        forkserver.ensure_running()


def _make_supervisors_fork():
    all_forked, wait = multiprocessing.get_context("fork").Event(), Supervisor.wait

    class Worker(ForkProcess):
        def run(self):
            # The store's thread must be idle at each fork, or a child could inherit a held lock.
            all_forked.wait()
            super().run()

    def release_and_wait(*args, **kwargs):
        all_forked.set()
        wait(*args, **kwargs)

    multiprocessing.get_context("spawn").Process = Worker
    Supervisor.wait = release_and_wait


def _prepare(environment, spawn_workers=False):
    os.environ.update({name: str(value) for name, value in environment.items()})
    if not spawn_workers:
        _make_supervisors_fork()


def _run(command, words, environment, spawn_workers, log):
    os.setsid()
    _prepare(environment, spawn_workers)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(exit_status_of(lambda: command([str(word) for word in words])))


@contextlib.contextmanager
def forked_pool(**environment):
    """Yield an executor with one forked process, which is killed if the test times out."""
    _start_server()
    with ProcessPoolExecutor(1, _CONTEXT, _prepare, ({**os.environ, **environment},)) as pool:
        pid = pool.submit(os.getpid).result()
        try:
            yield pool
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise


def call_in_fork(function, *args, **environment):
    """Call a function in a forked process, and return its result or raise its error."""
    with forked_pool(**environment) as pool:
        return pool.submit(function, *args).result()


def seqtrain_command(words):
    sys.exit(main(words))


def seqtrain_fork(log, *words, status=0):
    """Run a seqtrain command in a forked process, and return its output."""
    with Fork(log, seqtrain_command, words) as fork:
        return fork.output(status)


class Fork:
    """Runs `command(words)` as the leader of a new process group, as a shell starts a job."""

    def __init__(self, log, command, words, environment=None, *, spawn_workers=False):
        log.write_text("")
        self.log = log
        arguments = command, words, {**os.environ, **(environment or {})}, spawn_workers, log
        self.process = _CONTEXT.Process(target=_run, args=arguments)

    def __enter__(self):
        _start_server()
        self.process.start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def output(self, status):
        """Wait for the command to end, check its exit status, and return its output."""
        self.process.join(500)
        output = self.log.read_text()
        assert self.process.exitcode == status, output[-4000:]
        return output


def by_flags(rank, size, port):
    """Like the next two functions, return the flags and the variables that place one worker."""
    place = ["--distributed-world-size", size, "--distributed-rank", rank]
    return [*place, "--distributed-init-method", f"tcp://127.0.0.1:{port}"], {}


def by_slurm(rank, size, port):
    step = {"STEP_NUM_TASKS": size, "STEP_NUM_NODES": 1, "STEP_NODELIST": "localhost"}
    variables = {"JOB_ID": 7, "PROCID": rank, "LOCALID": rank, **step}
    return ["--distributed-port", port], {f"SLURM_{k}": v for k, v in variables.items()}


def by_variables(rank, size, port):
    """Place each worker on a host of its own, with torchrun's variables."""
    return [], {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


@contextlib.contextmanager
def job(folder, command, words=(), *, placed, size, ranks=None):
    """Start the processes of one job, and yield them in the order of their ranks."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        forks = []
        for rank in range(size) if ranks is None else ranks:
            flags, environment = placed(rank, size, port)
            log = folder / f"rank{rank}of{size}.out"
            forks.append(stack.enter_context(Fork(log, command, [*words, *flags], environment)))
        yield forks
