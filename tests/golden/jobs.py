"""The jobs whose curves lie beside this file. `python -m tests.golden.jobs` rewrites them."""

import json
import os
import tempfile
from pathlib import Path

from tests.parity.jobs import PACKED, PADDED
from tests.support.commands import record, seqtrain
from tests.support.corpora import make_data

FOLDER = Path(__file__).absolute().parent

# In the long job GELU, as rounding can tip a ReLU, and curves then drift apart.
JOBS = {
    "packed": [*PACKED, "--activation-fn=gelu", "--max-update=100", "--validate-interval=5"],
    "padded": [
        *(*PADDED, "--encoder-normalize-before", "--decoder-normalize-before"),
        *("--clip-norm=1", "--weight-decay=0.01", "--max-update=25"),
    ],
}
ON_ONE_WORKER = ["--cpu", "--update-freq=2", "--no-save"]
KEPT = ("kind", "num_updates", "loss", "nll_loss", "gnorm", "lr", "ntokens", "nsentences", "subset")
KEPT_OF_RUN = ("kind", "backend", "world_size", "precision", "data_fingerprint")


def golden(name):
    return FOLDER / f"{name}.jsonl"


def rewrite(scratch):
    """Times, paths and versions are left out, so that a rewrite shows only what changed."""
    data = make_data(scratch, "--joined-dictionary")
    for name, words in JOBS.items():
        run = scratch / name
        seqtrain("train", data, *words, *ON_ONE_WORKER, "--save-dir", run)
        lines = [{key: record(run, "run")[0][key] for key in KEPT_OF_RUN}]
        for line in record(run, "train") + record(run, "valid"):
            lines.append({key: line[key] for key in KEPT if key in line})
        golden(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        print("wrote", os.path.relpath(golden(name)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rewrite(Path(folder))
