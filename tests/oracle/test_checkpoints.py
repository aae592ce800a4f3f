"""Checkpoints cross between the real fairseq and us."""

import os

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.interop.fairseq.write import write_fairseq
from tests.checkpoint.tiny import assert_same_tensors
from tests.support.commands import ROOT, TINY, seqtrain
from tests.support.fairseq import RUN_COMMANDS, fairseq_commands, needs_fairseq

pytestmark = [needs_fairseq, pytest.mark.slow]

JOB = [*TINY, "--cpu", "--max-tokens", "100", "--num-workers", "0", "--max-update", "2"]
VARIANTS = {
    "bleu": [
        *("--eval-bleu", "--eval-bleu-args", '{"beam": 1, "max_len_b": 3}'),
        *("--best-checkpoint-metric", "bleu", "--store-ema"),
    ],
    "flat": ["--fp16", "--fp16-init-scale", "4", "--share-all-embeddings"],
    "apart": [
        *("--fp16", "--fp16-init-scale", "4", "--share-all-embeddings"),
        "--fp16-no-flatten-grads",
    ],
}

# fairseq's own reading of its file, saved again: the settings are then omegaconf's objects.
RESAVE = """
import gc, runpy, sys, torch
gc.disable()
from fairseq import checkpoint_utils
folder = sys.argv[1]
runpy.run_path(sys.argv[2], run_name="__main__")
state = checkpoint_utils.load_checkpoint_to_cpu(f"{folder}/bleu/checkpoint_last.pt")
torch.save(state, f"{folder}/omegaconf.pt")

in_old_layout = runpy.run_path(sys.argv[3])["in_old_layout"]
weights = {name: t for name, t in state["model"].items() if not name.endswith(("_weight", "_bias"))}
old = {**state, "cfg": None, "args": state["cfg"].model, "model": in_old_layout(weights)}
torch.save(old, f"{folder}/old.pt", _use_new_zipfile_serialization=False)
overrides = {"data": sys.argv[4]}
for name in ("old", "exported"):
    (model,), _ = checkpoint_utils.load_model_ensemble([f"{folder}/{name}.pt"], overrides)
    torch.save(dict(model.state_dict()), f"{folder}/{name}.as_fairseq_reads_it.pt")
"""


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    ours = ["--arch", "transformer_small", "--encoder-learned-pos", "--save-dir", folder / "ours"]
    seqtrain("train", data, *JOB, *ours)
    write_fairseq(load_checkpoint(folder / "ours/checkpoint_last.pt"), f"{folder}/exported.pt")
    variants = {
        **VARIANTS,
        "tuned": [
            *("--finetune-from-model", f"{folder}/exported.pt", "--lr", "0"),
            *("--encoder-learned-pos", "--encoder-normalize-before", "--decoder-normalize-before"),
            *("--encoder-ffn-embed-dim", "256", "--decoder-ffn-embed-dim", "256"),
        ],
    }
    jobs = [
        [os.devnull, "train", data, *JOB, *flags, "--save-dir", f"{folder}/{name}"]
        for name, flags in variants.items()
    ]
    scripts = RUN_COMMANDS, ROOT / "tests/support/old_fairseq.py"
    fairseq_commands(jobs, ["-c", RESAVE, folder, *scripts, data])
    return folder


def parameters(weights):
    return {name: t for name, t in weights.items() if name.endswith((".weight", ".bias"))}


def test_numpy_objects_and_omegaconf_settings_are_read(folder):
    plain = load_checkpoint(folder / "bleu/checkpoint_last.pt")
    assert (plain.progress.num_updates, plain.progress.position) == (2, 2)
    assert plain.settings["adam_betas"] == [0.9, 0.98] and isinstance(plain.progress.best, float)
    assert plain.ema.keys() == plain.model.keys()
    assert b"omegaconf" in (folder / "omegaconf.pt").read_bytes()
    wrapped = load_checkpoint(folder / "omegaconf.pt")
    assert wrapped.settings == plain.settings
    assert_same_tensors(wrapped.model, plain.model)


def test_flattened_fp16_moments_land_where_separate_ones_do(folder):
    flat, apart = (
        load_checkpoint(folder / f"{name}/checkpoint_last.pt") for name in ("flat", "apart")
    )
    assert flat.parts["loss_scale"] == {"scale": 4.0} and flat.optimizer.steps == 2
    assert flat.optimizer.tensors["decoder.layers.0.fc2.bias"]["exp_avg"].abs().min() > 0
    torch.testing.assert_close(flat.optimizer.tensors, apart.optimizer.tensors)


@pytest.mark.parametrize("name", ["old", "exported"])
def test_fairseq_and_we_read_the_same_weights(folder, name):
    theirs = torch.load(folder / f"{name}.as_fairseq_reads_it.pt", weights_only=True)
    ours = load_checkpoint(folder / f"{name}.pt").model
    assert_same_tensors(parameters(ours), parameters(theirs))


def test_fairseq_fine_tunes_from_an_export(folder):
    ours, theirs = (load_checkpoint(folder / f"{n}/checkpoint_last.pt") for n in ("ours", "tuned"))
    assert_same_tensors(parameters(theirs.model), parameters(ours.model))
