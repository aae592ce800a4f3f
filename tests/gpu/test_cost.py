"""Budgets of kernels, bytes and host waits for one update of Transformer big."""

import os

import pytest

from tests.gpu.jobs import needs_simulation

pytestmark = needs_simulation

BIG = """
    --arch transformer_vaswani_wmt_en_de_big --share-all-embeddings --optimizer adam --lr 0.0005
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 3584
"""


def count(flags):
    from tests.simulated_gpu import cost

    return cost.count(f"{BIG} {flags}".split())


def test_fairseqs_usual_flags():
    from tests.simulated_gpu.cost import fairseq_beside

    report, _, trainer = count("--fp16")
    assert report["tokens"] == 120 * 29
    assert report["kernels"] <= 700 and report["gigabytes"] <= 26 and report["host_waits"] == 0
    # Adam alone reads four fp32 numbers for each of 209M weights, and writes three.
    assert report["gigabytes"] > 7 * 4 * 0.209
    if python := os.environ.get("SEQTRAIN_FAIRSEQ_PYTHON"):
        # Our whole update does less than fairseq's forward and backward passes alone.
        theirs = fairseq_beside(report, trainer, python)["pass"]
        assert report["kernels"] < theirs["kernels"] and report["gigabytes"] < theirs["gigabytes"]


def test_packed_batches_are_two_replays():
    report, counter, _ = count("--pack --bf16 --max-tokens 32768")
    assert report["kernels"] <= 650 and report["gigabytes"] <= 125 and report["host_waits"] == 0
    assert counter.launches <= 10  # the graphs' inputs and the metrics


@pytest.mark.parametrize(
    ("flags", "kernels"),
    [
        ("--memory-efficient-bf16 --store-ema --clip-tensor-norm 1", 700),
        ("--fp16 --optimizer adafactor", 1300),
        ("--bf16 --optimizer muon", 1000),
    ],
)
def test_other_updates(flags, kernels):
    report, *_ = count(flags)
    assert report["kernels"] <= kernels and report["host_waits"] == 0
