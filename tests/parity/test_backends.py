"""One job is one computation on every backend, and it is the stored one."""

import pytest

from seqtrain.parity import layers, runs
from tests.golden.jobs import JOBS, golden
from tests.parity.jobs import PADDED, XLA_PYTHON, check, needs_xla
from tests.support.commands import curve, record, seqtrain
from tests.support.fairseq import needs_fairseq

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_starts")]

# Tiny graphs gain nothing from optimisation, and compiling is most of their cost.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)


def test_two_cpu_workers(data, tmp_path):
    assert_100_updates_agree("cpu", "cpu:2+--probe-layers=3", data, tmp_path)


@needs_xla
def test_two_xla_replicas(data, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", QUICK_COMPILES)
    assert_100_updates_agree("xla", "xla:2+--probe-layers=3+--max-compiles=30", data, tmp_path)


def assert_100_updates_agree(backend, setup, data, tmp_path):
    """The job has all three dropouts. tests/xla/test_check.py runs it with SPMD."""
    stored = golden("packed")
    across = ["cpu+--probe-layers=3", f"{setup}+--golden={stored}"]
    checked = check(tmp_path, across, data, *JOBS["packed"])
    one, two = checked.run_of(0), checked.run_of(1)
    (run,) = record(two, "run")
    assert (run["backend"], run["world_size"]) == (backend, 2)
    assert len(curve(two)) == 100
    assert curve(two) == pytest.approx(curve(one), abs=1e-3)
    assert curve(two)[-1] < curve(two)[0] - 1

    gates = {gate["gate"]: gate for gate in record(two, "result")[0]["gates"]}
    assert gates["golden"]["passed"]
    if backend != "cpu":
        assert gates["max_compiles"]["value"] >= record(two, "train")[-1]["compiles"] > 0
    seqtrain("compare", stored, two)

    if "--probe-layers" in setup:  # no layer may differ
        ours, theirs = (layers.read_summaries(run / layers.FILE_NAME) for run in (one, two))
        assert layers.first_layer(ours, theirs, 1e-4) is None


@needs_xla
def test_another_version_of_torch(data, tmp_path):
    checked = check(tmp_path, ["cpu", f"python={XLA_PYTHON}"], data, *PADDED, "--max-update=20")
    (run,) = record(checked.run_of(1), "run")
    assert run["versions"]["torch"].startswith("2.9")


@needs_fairseq
def test_the_real_fairseq_agrees_unless_it_computes_something_else(data, tmp_path, monkeypatch):
    # Without this, fairseq spends a third of its start in the garbage collector.
    monkeypatch.setattr(runs, "_RUN_MODULE", f"import gc; gc.disable(); {runs._RUN_MODULE}")
    across = ["cpu", "fairseq", "fairseq+--activation-fn=tanh"]
    words = [*JOBS["padded"], "--encoder-layers=2"]
    checked = check(tmp_path, across, data, *words, status=3)
    _, same, other = checked.setups
    assert (same["verdict"], same["comparison"]["updates"]) == ("agrees", 25), checked.out
    assert other["first_layer"]["name"] == "encoder.layers.0"
    assert "batches differ" not in other["diagnosis"]
    assert "weights differ" not in other["diagnosis"]
    assert "without dropout" in checked.out
