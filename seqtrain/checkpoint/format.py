"""Our checkpoint format: the dictionary that torch.save writes."""

import json
import time
from dataclasses import asdict
from typing import Any

from seqtrain.migrations import current_version, migrate
from seqtrain.model.checkpoint import Checkpoint, OptimizerState, Progress, stored_once
from seqtrain.text.vocabulary import Vocabulary
from seqtrain.urls import redact

_FORMAT = "seqtrain"
_KIND = "checkpoint"


def to_payload(checkpoint: Checkpoint) -> dict[str, Any]:
    vocabulary, optimizer = checkpoint.vocabulary, checkpoint.optimizer
    plain = {
        "format": _FORMAT,
        "version": current_version(_KIND),
        "saved_at": time.time(),
        "run_id": checkpoint.run_id,
        "settings": checkpoint.settings,
        "vocabulary": None if vocabulary is None else vocabulary.to_state(),
        "progress": asdict(checkpoint.progress),
        "parts": checkpoint.parts,
    }
    # The round trip through JSON keeps out anything that torch.load(weights_only=True) would
    # refuse.
    payload = json.loads(json.dumps(without_credentials(plain)))
    payload["model"] = stored_once(checkpoint.model)
    payload["ema"] = None if checkpoint.ema is None else stored_once(checkpoint.ema)
    payload["optimizer"] = optimizer and {
        "name": optimizer.name,
        "steps": int(optimizer.steps),
        "tensors": {name: stored_once(state) for name, state in optimizer.tensors.items()},
        "weights": optimizer.weights and stored_once(optimizer.weights),
    }
    return payload


def without_credentials(payload: dict[str, Any]) -> dict[str, Any]:
    return payload | redact({key: payload[key] for key in ("settings", "parts")})


def is_from_seqtrain(payload: Any) -> bool:
    return isinstance(payload, dict) and payload.get("format") == _FORMAT


def progress_in(payload: dict[str, Any], url: str) -> Progress:
    return Progress(**migrate(_KIND, payload, payload["version"], url)["progress"])


def from_payload(payload: dict[str, Any], url: str) -> Checkpoint:
    payload = migrate(_KIND, payload, payload["version"], url)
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
