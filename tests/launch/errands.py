"""`python -m tests.launch.errands TASK FOLDER` supervises two children that need no torch."""

import os
import sys
import time
from functools import partial
from pathlib import Path

from seqtrain.cli.main import exit_status_of
from seqtrain.errors import GateError, Interrupted
from seqtrain.launch.supervisor import supervise


def report_for_duty(folder, rank):
    (folder / f"{rank}.part").write_text(str(os.getpid()))
    (folder / f"{rank}.part").rename(folder / f"{rank}.pid")


def save_at_a_signal(folder, rank, lifeline):
    report_for_duty(folder, rank)
    while not lifeline.received_signal():
        time.sleep(0.01)
    time.sleep(0.3)  # long enough for a signal that came twice to end the process
    (folder / f"{rank}.saved").touch()
    raise Interrupted(lifeline.received_signal())


def hang(folder, rank, lifeline):
    report_for_duty(folder, rank)
    while not lifeline.received_signal():
        time.sleep(0.01)
    (folder / f"{rank}.signalled").touch()
    time.sleep(1000)


def fail_a_gate(folder, rank, lifeline):
    raise GateError("the gate failed.")


def hit_a_bug(folder, rank, lifeline):
    time.sleep(1000 * (1 - rank))
    raise KeyError("a bug")


if __name__ == "__main__":
    task = partial(globals()[sys.argv[1]], Path(sys.argv[2]))
    sys.exit(exit_status_of(lambda: supervise(task, range(2), patience=1.5)))
