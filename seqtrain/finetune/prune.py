"""Drops a checkpoint's layers, for --encoder-layers-to-keep and --decoder-layers-to-keep."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from seqtrain.config.model import LayerSelection
from seqtrain.errors import InputError
from seqtrain.model.checkpoint import Checkpoint

_Value = TypeVar("_Value")


def pruned(checkpoint: Checkpoint, selection: LayerSelection, url: str) -> Checkpoint:
    """Return the checkpoint with only the kept layers, in order and renumbered from 0."""
    for side, kept in selection.kept_layers.items():
        count, option = checkpoint.settings[f"{side}_layers"], f"{side}_layers_to_keep"
        if checkpoint.settings.get(option) == kept:
            continue  # This checkpoint comes from the pruned run itself.
        if max(kept) >= count:
            raise InputError(
                f"--{side}-layers-to-keep names layer {max(kept)}, but the {side} has {count}.",
                "Layers count from 0.",
                url,
            )
        optimizer, order = checkpoint.optimizer, sorted(kept)
        if optimizer is not None:
            weights = optimizer.weights and _renumbered(optimizer.weights, side, order)
            optimizer = replace(
                optimizer, tensors=_renumbered(optimizer.tensors, side, order), weights=weights
            )
        checkpoint = replace(
            checkpoint,
            model=_renumbered(checkpoint.model, side, order),
            ema=checkpoint.ema and _renumbered(checkpoint.ema, side, order),
            optimizer=optimizer,
            settings={**checkpoint.settings, f"{side}_layers": len(kept)},
            parts={name: part for name, part in checkpoint.parts.items() if name != "scores"},
        )
    return checkpoint


def _renumbered(by_name: Mapping[str, _Value], side: str, kept: Sequence[int]) -> dict[str, _Value]:
    found = {}
    for name, value in by_name.items():
        if not (match := re.fullmatch(rf"{side}\.layers\.(\d+)\.(.+)", name)):
            found[name] = value
        elif int(match[1]) in kept:
            found[f"{side}.layers.{kept.index(int(match[1]))}.{match[2]}"] = value
    return found
