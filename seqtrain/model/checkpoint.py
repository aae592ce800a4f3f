"""What a checkpoint holds, whichever format it was read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqtrain.model.state import TABLES
from seqtrain.text.vocabulary import Vocabulary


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
