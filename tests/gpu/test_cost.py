"""Budgets of kernels, bytes, tiles and host waits for an update of Transformer big."""

import os

import pytest
import torch

from tests.gpu.jobs import needs_simulation

pytestmark = needs_simulation

BIG = """
    --arch transformer_vaswani_wmt_en_de_big --share-all-embeddings --optimizer adam --lr 0.0005
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 3584
"""


def count(flags, priced=1, fairseq_python=None):
    from tests.simulated_gpu import cost

    workload = cost.Workload(pairs=20_000, scanned=20, priced=priced)
    return cost.count(f"{BIG} {flags}".split(), workload, fairseq_python)


def test_fairseqs_usual_flags():
    report = count("--fp16", 3, os.environ.get("SEQTRAIN_FAIRSEQ_PYTHON"))
    assert 0.8 * 3584 < report["tokens"] <= 3584
    assert report["kernels"] <= 700 and report["gigabytes"] <= 26 and report["host_waits"] == 0
    # Adam alone reads four fp32 numbers for each of 209M weights, and writes three.
    assert report["gigabytes"] > 7 * 4 * 0.209
    assert report["useful_scores"] >= 0.3 and report["workspace_gigabytes"] == 0
    if report["fairseq"]:
        # Our whole update does less than fairseq's forward and backward passes alone.
        theirs, update = report["fairseq"]["phases"].values()
        assert report["kernels"] < theirs["kernels"] and report["gigabytes"] < theirs["gigabytes"]
        # By its source, fairseq's update moves 104 bytes for each weight.
        assert update["gigabytes"] == pytest.approx(104 * 0.21, rel=0.01)


def test_packed_batches_are_two_replays():
    report = count("--pack --bf16 --max-tokens 32768")
    assert report["kernels"] <= 650 and report["gigabytes"] <= 125 and report["host_waits"] == 0
    assert report["launches"] <= 10  # the graphs' inputs and the metrics


@pytest.mark.parametrize(
    ("flags", "kernels"),
    [
        ("--memory-efficient-bf16 --store-ema --clip-tensor-norm 1", 700),
        ("--fp16 --optimizer adafactor", 1300),
        ("--bf16 --optimizer muon", 1000),
    ],
)
def test_other_updates(flags, kernels):
    report = count(flags)
    assert report["kernels"] <= kernels and report["host_waits"] == 0


@pytest.mark.parametrize(
    ("name", "longest", "tile", "workspace_rows"),
    [
        ("_flash_attention_backward", "max_{}", 128, 4 * 128),
        ("_efficient_attention_backward", "max_seqlen_{}", 64, 0),
    ],
)
def test_torchs_attention_is_counted_on_its_own_tiles(name, longest, tile, workspace_rows):
    from tests.simulated_gpu.attention_tiles import of_torchs_kernel

    rows, starts = torch.empty(120 * 29, 16, 64, device="meta"), torch.arange(121).int() * 29
    given = {"query": rows, "key": rows, "query_starts": starts, "key_starts": starts}
    work = of_torchs_kernel(name, given | {longest.format(side): 29 for side in "qk"})
    assert (work.useful_scores, work.scores) == (120 * 16 * 29**2, 120 * 16 * tile**2)
    assert work.workspace == 120 * workspace_rows * 1024 * 4
