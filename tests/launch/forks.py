"""Commands in processes of their own, forked from one that has imported torch for them all."""

import contextlib
import multiprocessing
import os
import signal
import sys

from seqtrain.cli.main import exit_status_of
from tests.launch.processes import free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "tests.launch.jobs",
        "tests.launch.forks",
        "seqtrain.launch.native",
        "seqtrain.backends.fsdp",
        "torch._dynamo",  # which FSDP2 imports at its first forward pass
    ]
)


def _run(command, words, environment, log):
    os.setsid()
    os.environ.update({name: str(value) for name, value in environment.items()})
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(exit_status_of(lambda: command([str(word) for word in words])))


class Fork:
    """`command(words)`, as the first of a new process group."""

    def __init__(self, log, command, words, environment=None):
        log.write_text("")
        self.log = log
        arguments = command, words, {**os.environ, **(environment or {})}, log
        self.process = _CONTEXT.Process(target=_run, args=arguments)

    def __enter__(self):
        self.process.start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def output(self, status):
        """Wait for the end, which must come with this status."""
        self.process.join(500)
        output = self.log.read_text()
        assert self.process.exitcode == status, output[-4000:]
        return output


def by_flags(rank, size, port):
    """The flags and variables with which each way of starting a job places a worker."""
    place = ["--distributed-world-size", size, "--distributed-rank", rank]
    return [*place, "--distributed-init-method", f"tcp://127.0.0.1:{port}"], {}


def by_slurm(rank, size, port):
    step = {"STEP_NUM_TASKS": size, "STEP_NUM_NODES": 1, "STEP_NODELIST": "localhost"}
    variables = {"JOB_ID": 7, "PROCID": rank, "LOCALID": rank, **step}
    return ["--distributed-port", port], {f"SLURM_{k}": v for k, v in variables.items()}


def by_variables(rank, size, port):
    """Each on a host of its own, as torchrun describes it."""
    return [], {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


@contextlib.contextmanager
def job(folder, command, words=(), *, placed, size, ranks=None):
    """The processes of one job, by rank."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        forks = []
        for rank in range(size) if ranks is None else ranks:
            flags, environment = placed(rank, size, port)
            log = folder / f"rank{rank}of{size}.out"
            forks.append(stack.enter_context(Fork(log, command, [*words, *flags], environment)))
        yield forks
