"""A small job with all three dropouts, and `check` with its reports."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.commands import TINY, seqtrain

XLA_PYTHON = os.environ.get("SEQTRAIN_XLA_PYTHON", "")
needs_xla = pytest.mark.skipif(
    not XLA_PYTHON, reason="SEQTRAIN_XLA_PYTHON is not set; scripts/test sets it"
)

JOB = [
    *(*TINY, "--share-all-embeddings", "--lr-scheduler", "inverse_sqrt", "--warmup-updates", "20"),
    *("--criterion", "label_smoothed_cross_entropy", "--label-smoothing", "0.1"),
    *("--dropout", "0.1", "--attention-dropout", "0.1", "--activation-dropout", "0.1"),
]
PADDED = [*JOB, "--max-tokens", "96"]
PACKED = [*JOB, "--pack", "--input_shapes", "4x24"]


@dataclass
class Checked:
    out: str
    setups: list[dict]
    """From the JSON report, each with its case's outcome and message."""
    folder: Path

    def run_of(self, index):
        (run,) = (self.folder / "check-1").glob(f"{index + 1}-*")
        return run


def check(folder, across, *words, status=0):
    reports = [f"--json={folder}/r.json", f"--junit-xml={folder}/r.xml"]
    reports.append(f"--markdown={folder}/r.md")
    across = ",".join(across)
    done = seqtrain(
        "check", *words, "--across", across, "--save-dir", folder, *reports, status=status
    )
    report = json.loads((folder / "r.json").read_text())
    assert report["status"] == status
    setups = [setup | case for setup, case in zip(report["setups"], report["cases"], strict=False)]
    return Checked(done.out, setups, folder)
