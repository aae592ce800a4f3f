"""A checkpoint that fairseq 0.12.2 loads."""

import argparse
from typing import Any

from seqtrain.checkpoint import keys
from seqtrain.checkpoint.contents import Checkpoint
from seqtrain.checkpoint.files import stored_once, write_archive
from seqtrain.config.model import ModelOptions, NgramOptions
from seqtrain.errors import InputError


def export_fairseq(checkpoint: Checkpoint, output: str) -> None:
    """Weights and settings, for decoding and for --finetune-from-model."""
    arguments = _arguments(checkpoint)
    weights = {name: t for name, t in checkpoint.model.items() if not keys.is_marker(name)}
    history = {"lr_scheduler_state": {}, "num_updates": checkpoint.progress.num_updates}
    payload = {
        "args": argparse.Namespace(**arguments),
        "model": stored_once({**keys.markers(arguments), **weights}),
        "optimizer_history": [history],
        "extra_state": {"train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0}},
    }
    write_archive(payload, output)


def _arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.settings
    model = ModelOptions.from_dict(settings).to_dict()
    if model.get("encoder_char_ngrams"):
        raise InputError("fairseq has nothing like this model's --encoder-char-ngrams.")
    if model["activation_fn"] == "swish":
        raise InputError("fairseq 0.12.2 crashes on this model's --activation-fn swish.")
    ours_alone = NgramOptions().to_dict()
    arguments = {name: value for name, value in model.items() if name not in ours_alone}
    vocabulary = checkpoint.vocabulary
    for name in ("source_lang", "target_lang"):
        arguments[name] = getattr(vocabulary, name) if vocabulary else settings.get(name)
    return {
        **arguments,
        "task": "translation",
        "arch": "transformer",  # Every size is spelt out, and fairseq lacks some of our names.
        "left_pad_source": settings.get("left_pad_source", True),
        "left_pad_target": settings.get("left_pad_target", False),
        # This keeps fairseq off its fused encoder, which fails on padded batches since torch 2.
        # It changes no result.
        "checkpoint_activations": True,
    }
