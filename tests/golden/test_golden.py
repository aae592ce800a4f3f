"""After a deliberate change to the computation, run `python -m tests.golden.jobs`.

tests/parity/test_backends.py holds the other backends to the same curves.
"""

import pytest

from tests.golden.jobs import JOBS, ON_ONE_WORKER, golden
from tests.support.commands import seqtrain


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", JOBS)
def test_the_cpu_follows_the_stored_curve(name, precision, data, tmp_path):
    last = 25 if precision == "bf16" else None
    stop = [f"--stop-at-update={last}"] if last else ["--golden", golden(name)]
    words = [*JOBS[name], *ON_ONE_WORKER, "--precision", precision, "--save-dir", tmp_path]
    seqtrain("train", data, *words, *stop)
    seqtrain("compare", golden(name), tmp_path, *([f"--last-update={last}"] if last else []))
