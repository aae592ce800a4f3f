"""What a checkpoint holds, and the dictionary that seqtrain stores it as."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from seqtrain.config.finetune import LoraOptions
from seqtrain.config.model import ModelOptions
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.model.lora import merge_adapters
from seqtrain.model.state import TABLES

_FORMAT = "seqtrain"
_VERSION = 2
"""The newest that can be read. A file carries the oldest version that reads it right."""


@dataclass
class Progress:
    """How far a run has come."""

    epoch: int = 1
    position: int = 0
    """Batches of this epoch that are consumed. After epoch E, epoch is E + 1 and this is 0."""
    num_updates: int = 0
    steps: int = 0
    """Updates, and those that were skipped for overflow."""
    training_seconds: float = 0.0
    best: float | None = None
    validations_without_gain: int = 0
    world_size: int = 1
    update_freq: int = 1
    data_fingerprint: str = ""


@dataclass
class OptimizerState:
    name: str
    steps: int
    tensors: dict[str, dict[str, Tensor]]
    """By parameter, then by kind, such as exp_avg. A tied table goes under its first name."""


@dataclass
class Checkpoint:
    model: dict[str, Tensor]
    """The weights under fairseq's keys, and any adapters. All but LoRA's frozen ones are fp32."""
    settings: dict[str, Any]
    """Flat, by option name."""
    vocabulary: Vocabulary | None
    """None in fairseq's checkpoints, which hold no dictionaries."""
    progress: Progress = field(default_factory=Progress)
    optimizer: OptimizerState | None = None
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """States of JSON types, by owner: schedule, loss_scale, gates, meters."""
    ema: dict[str, Tensor] | None = None
    run_id: str = ""

    def merged(self) -> "Checkpoint":
        """With any LoRA adapters added into the weights, and then without their optimiser."""
        lora = LoraOptions.from_dict(self.settings)
        if not lora.lora_rank:
            return self
        return replace(
            self,
            model=merge_adapters(self.model, lora.lora_scale),
            ema=self.ema and merge_adapters(self.ema, lora.lora_scale),
            settings=self.settings | LoraOptions().to_dict(),
            optimizer=None,
        )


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


def stored_once(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights with equal tables as one tensor, which torch.save then writes once."""
    stored = {name: _compact(tensor) for name, tensor in weights.items()}
    tables = [name for name in TABLES if name in stored]
    for index, name in enumerate(tables):
        equal = (stored[t] for t in tables[:index] if torch.equal(stored[t], stored[name]))
        stored[name] = next(equal, stored[name])
    return stored


def _compact(tensor: Tensor) -> Tensor:
    """torch.save would write all of the buffer that a view looks into."""
    tensor = tensor.detach().cpu()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
