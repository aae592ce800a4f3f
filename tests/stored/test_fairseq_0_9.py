"""Checkpoints that fairseq 0.9.0 wrote. It has the TPU fork's layout and formulas.

It ran JOB on version_1/data with --label-smoothing 0.1 and its default clipping, and logged
validations.jsonl.
"""

import json
from pathlib import Path

import pytest

from tests.support.commands import record, seqtrain

HERE = Path(__file__).parent
JOB = """--cpu --arch transformer --encoder-embed-dim 8 --encoder-ffn-embed-dim 8 --encoder-layers 1
    --decoder-layers 1 --encoder-attention-heads 2 --decoder-attention-heads 2 --dropout 0
    --share-all-embeddings --optimizer adam --adam-betas (0.9,0.98) --lr 0.005 --min-lr 1e-09
    --lr-scheduler inverse_sqrt --warmup-updates 10 --warmup-init-lr 1e-07 --max-tokens 200
    --criterion label_smoothed_cross_entropy --left-pad-source False
    --max-update 61 --save-interval-updates 11"""


@pytest.mark.parametrize(("name", "update"), [("checkpoint_2_11.pt", 11), ("checkpoint2.pt", 14)])
def test_a_run_goes_on_as_it_did_there_under_the_documented_flags(tmp_path, name, update):
    data = HERE / "version_1/data"
    symbols = 4 + len((data / "dict.tgt.txt").read_text().splitlines())
    its_numerics = "--clip-norm", 25, "--label-smoothing", 0.1 * (symbols - 1) / symbols
    flags = "--restore-file", HERE / "fairseq_0_9" / name, "--save-dir", tmp_path, "--no-save"
    seqtrain("train", data, *JOB.split(), *its_numerics, *flags)

    lines = map(json.loads, (HERE / "fairseq_0_9/validations.jsonl").read_text().splitlines())
    expected = {int(line["valid_num_updates"]): float(line["valid_loss"]) for line in lines}
    found = {entry["num_updates"]: entry["loss"] for entry in record(tmp_path, "valid")}
    assert found == pytest.approx({u: x for u, x in expected.items() if u > update}, abs=0.001)
