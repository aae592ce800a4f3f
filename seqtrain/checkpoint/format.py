"""Our checkpoint format: the dictionary that torch.save writes."""

import json
import time
from dataclasses import asdict
from typing import Any

from seqtrain.config.model import ModelOptions
from seqtrain.errors import InputError
from seqtrain.model.checkpoint import Checkpoint, OptimizerState, Progress, stored_once
from seqtrain.text.vocabulary import Vocabulary

_FORMAT = "seqtrain"
_VERSION = 2
"""The newest that can be read. A file carries the oldest version that reads it right."""


def to_payload(checkpoint: Checkpoint) -> dict[str, Any]:
    vocabulary, optimizer = checkpoint.vocabulary, checkpoint.optimizer
    # A reader of version 1 would translate without the tokens and options that came later.
    is_plain = vocabulary is None or (
        vocabulary.follows_fairseq and not (vocabulary.languages or vocabulary.tags)
    )
    model = ModelOptions.from_dict(checkpoint.settings)
    is_plain &= model.sinusoid_layout == "fairseq" and not model.output_bias
    is_plain &= not checkpoint.settings.get("lora_rank")
    plain = {
        "format": _FORMAT,
        "version": 1 if is_plain else 2,
        "saved_at": time.time(),
        "run_id": checkpoint.run_id,
        "settings": checkpoint.settings,
        "vocabulary": None if vocabulary is None else vocabulary.to_state(),
        "progress": asdict(checkpoint.progress),
        "parts": checkpoint.parts,
    }
    # By way of JSON, so that nothing gets in that torch.load(weights_only=True) would refuse.
    payload = json.loads(json.dumps(plain))
    payload["model"] = stored_once(checkpoint.model)
    payload["ema"] = None if checkpoint.ema is None else stored_once(checkpoint.ema)
    payload["optimizer"] = optimizer and {
        "name": optimizer.name,
        "steps": int(optimizer.steps),
        "tensors": {name: stored_once(state) for name, state in optimizer.tensors.items()},
    }
    return payload


def is_from_seqtrain(payload: Any) -> bool:
    return isinstance(payload, dict) and payload.get("format") == _FORMAT


def from_payload(payload: dict[str, Any], url: str) -> Checkpoint:
    if payload["version"] > _VERSION:
        raise InputError(
            f"this checkpoint has format version {payload['version']}, and this seqtrain reads "
            f"up to version {_VERSION}.",
            "Upgrade seqtrain.",
            url,
        )
    # People drop the optimizer state by hand, to get a smaller file.
    vocabulary, optimizer = payload["vocabulary"], payload.get("optimizer")
    return Checkpoint(
        model={name: tensor.detach() for name, tensor in payload["model"].items()},
        settings=payload["settings"],
        vocabulary=None if vocabulary is None else Vocabulary.from_state(vocabulary),
        progress=Progress(**payload["progress"]),
        optimizer=None if optimizer is None else OptimizerState(**optimizer),
        parts=payload["parts"],
        ema=payload.get("ema"),
        run_id=payload["run_id"],
    )
