from contextlib import nullcontext
from pathlib import Path

import pytest

from seqtrain.parity import runs
from tests.parity import faults
from tests.support.commands import seqtrain


@pytest.fixture
def quick_starts(monkeypatch):
    """Set-ups of one CPU worker run in this process, as importing torch costs more than they do.

    A checkout is one of `faults.checkout_with`, and its patch is applied here instead.
    """

    in_a_process = runs.run_module

    def run_module(setup, module, words, log):
        if (setup.device, setup.workers, setup.python) != ("cpu", 1, None):
            in_a_process(setup, module, words, log)
            return
        with getattr(faults, Path(setup.checkout).name)() if setup.checkout else nullcontext():
            seqtrain(*words)

    monkeypatch.setattr(runs, "run_module", run_module)
