"""The contents of a checkpoint, whichever format it was read from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqtrain.model.state import ALL_EMBEDDINGS
from seqtrain.text.vocabulary import Vocabulary

_DIGESTED_VALUES = 4096


@dataclass
class Progress:
    """The counters of a run that a checkpoint stores."""

    epoch: int = 1
    position: int = 0
    """The number of this epoch's batches that are consumed. After epoch E, it is 0 in E + 1."""
    num_updates: int = 0
    steps: int = 0
    """The number of updates, plus the steps that were skipped for overflow."""
    training_seconds: float = 0.0
    best: float | None = None
    best_is_result: bool = False
    """Whether the run's result is its best checkpoint. Otherwise it is the newest one."""
    validations_without_gain: int = 0
    world_size: int = 1
    update_freq: int = 1
    data_fingerprint: str = ""


@dataclass
class OptimizerState:
    name: str
    steps: int
    tensors: dict[str, dict[str, Tensor]]
    """Tensors by parameter, then by kind, such as exp_avg. A tied matrix has its first name."""
    weights: dict[str, Tensor] | None = None
    """The weights that it steps, if the checkpoint's model is their average."""


@dataclass
class Checkpoint:
    model: dict[str, Tensor]
    """The weights under fairseq's keys, and any adapters. All but LoRA's frozen ones are fp32."""
    settings: dict[str, Any]
    """The settings, in a flat dictionary by option name."""
    vocabulary: Vocabulary | None
    """The vocabulary, or None in fairseq's checkpoints, which hold no dictionaries."""
    progress: Progress = field(default_factory=Progress)
    optimizer: OptimizerState | None = None
    parts: dict[str, Any] = field(default_factory=dict)
    """The JSON state of each other component, such as schedule, loss_scale, gates and meters."""
    ema: dict[str, Tensor] | None = None
    run_id: str = ""


def stored_once(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Make equal embedding matrices one tensor, which torch.save then writes once."""
    stored = {name: _compact(tensor) for name, tensor in weights.items()}
    matrices = [name for name in ALL_EMBEDDINGS if name in stored]
    for index, name in enumerate(matrices):
        equal = (stored[key] for key in matrices[:index] if torch.equal(stored[key], stored[name]))
        stored[name] = next(equal, stored[name])
    return stored


def _compact(tensor: Tensor) -> Tensor:
    """Copy a view, since torch.save would write its whole underlying buffer."""
    tensor = tensor.detach().cpu()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Hash the start of every tensor, which tells a model from the same model trained again."""
    digest = hashlib.sha256()
    for _, tensor in sorted(weights.items()):
        digest.update(tensor.flatten()[:_DIGESTED_VALUES].float().numpy().tobytes())
    return digest.hexdigest()[:16]
