"""A stand-in for `runs.run_module` that does not import torch again for each set-up."""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from seqtrain.parity.runs import _interpreter, run_module
from tests.launch.forks import Fork, seqtrain_command
from tests.parity import faults
from tests.support.commands import ROOT, seqtrain


def checkout_with(fault, folder):
    """Make a checkout whose name tells `run_module_quickly` which of `faults` to plant."""
    (folder / fault).mkdir()
    (folder / fault / "seqtrain").symlink_to(ROOT / "seqtrain")
    return folder / fault


def _with_fault(checkout, command, words):
    with getattr(faults, Path(checkout).name)() if checkout else nullcontext():
        command(words)


def run_module_quickly(setup, module, words, log):
    """One CPU worker runs in this process, and other set-ups of this interpreter in a fork."""
    if _interpreter(setup) != sys.executable:
        run_module(setup, module, words, log)
    elif (setup.device, setup.workers) == ("cpu", 1):
        _with_fault(setup.checkout, lambda words: seqtrain(*words), words)
    else:
        log.parent.mkdir(parents=True, exist_ok=True)
        with Fork(log, partial(_with_fault, setup.checkout, seqtrain_command), words) as fork:
            fork.output(0)
