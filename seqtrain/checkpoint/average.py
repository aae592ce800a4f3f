"""The `average` command, which writes the mean of several checkpoints' weights."""

import dataclasses
import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from seqtrain.checkpoint.files import Tensors, load_checkpoint, write_checkpoint
from seqtrain.checkpoint.names import BY_EPOCH, BY_UPDATE, by_score, numbered
from seqtrain.config.checkpoint import AverageSettings
from seqtrain.config.model import ModelOptions
from seqtrain.errors import InputError
from seqtrain.finetune.lora import without_adapters
from seqtrain.io import files, outputs
from seqtrain.model.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def average(settings: AverageSettings) -> None:
    urls = _input_urls(settings)
    with outputs.exclusive(settings.output, sources=urls) as output:
        write_checkpoint(_mean(urls, settings), output)
    logger.info("wrote the average to %s", settings.output)


def _mean(urls: list[str], settings: AverageSettings) -> Checkpoint:
    logger.info("averaging %d checkpoints: %s", len(urls), ", ".join(urls))
    first = _load(urls[0], settings, "all")
    sums = {name: tensor.to(torch.float64, copy=True) for name, tensor in first.model.items()}
    for url in urls[1:]:
        other = _load(url, settings, "all" if settings.ema else "weights")
        _require_same_model(other, url, first, urls[0])
        for name, tensor in other.model.items():
            sums[name] += tensor
    mean = {name: (total / len(urls)).to(first.model[name].dtype) for name, total in sums.items()}
    # The first input's moving average, gate values and scores do not describe the mean.
    parts = {name: part for name, part in first.parts.items() if name not in ("gates", "scores")}
    optimizer = first.optimizer and dataclasses.replace(first.optimizer, weights=None)
    return dataclasses.replace(first, model=mean, ema=None, optimizer=optimizer, parts=parts)


def _load(url: str, settings: AverageSettings, tensors: Tensors) -> Checkpoint:
    # LoRA adapters are merged first, as the mean of products is not the product of means.
    checkpoint = without_adapters(load_checkpoint(url, tensors))
    if not settings.ema:
        return checkpoint
    if checkpoint.ema is None:
        remedy = "Leave out --ema, or train with --store-ema."
        raise InputError("this checkpoint holds no moving average of the weights.", remedy, url)
    return dataclasses.replace(checkpoint, model=checkpoint.ema)


def _input_urls(settings: AverageSettings) -> list[str]:
    """Return the checkpoints to average. Those of a save directory come newest or best first."""
    kinds = (
        (settings.num_epoch_checkpoints, BY_EPOCH, "checkpointE.pt"),
        (settings.num_update_checkpoints, BY_UPDATE, "checkpoint_E_U.pt"),
        (settings.num_best_checkpoints, by_score(), "checkpoint.best_METRIC_X.pt"),
    )
    directory, bound = settings.inputs[0], settings.checkpoint_upper_bound
    for count, pattern, example in kinds:
        if count is None:
            continue
        if not files.exists(directory):
            raise InputError("there is no such directory.", path=directory)
        ranked = numbered(files.list_names(directory), pattern)
        urls = [files.join(directory, name) for n, name in ranked if bound is None or n <= bound]
        if len(urls) < count:
            within = "" if bound is None else f" up to {bound}"
            found = f"{len(urls)} files named {example}{within}"
            problem = f"this directory holds {found}, not the {count} asked for."
            raise InputError(problem, path=directory)
        if settings.num_best_checkpoints and not _larger_is_better(urls[0]):
            urls.reverse()
        return urls[:count]
    for url in filter(files.is_directory, settings.inputs):
        remedy = "Name the checkpoints, or add --num-epoch-checkpoints N."
        raise InputError("this is a directory.", remedy, url)
    return settings.inputs


def _larger_is_better(url: str) -> bool:
    return bool(load_checkpoint(url, "none").settings.get("maximize_best_checkpoint_metric"))


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def _require_same_model(other: Checkpoint, url: str, first: Checkpoint, first_url: str) -> None:
    remedy = "Only checkpoints of one model can be averaged."
    if differing := _shapes(first.model).items() ^ _shapes(other.model).items():
        raise InputError(
            f"this checkpoint differs from {first_url} in {min(differing)[0]}.", remedy, url
        )
    options = ModelOptions.from_dict(other.settings)
    if changes := options.architecture_changes(options.diff(first.settings)):
        raise InputError(f"this checkpoint differs from {first_url} in {changes}.", remedy, url)
    expected, found = first.vocabulary, other.vocabulary
    if expected and found and not expected.has_dictionaries_of(found):
        raise InputError(f"this checkpoint has other dictionaries than {first_url}.", remedy, url)
    if (
        expected
        and found
        and expected.default_direction == found.default_direction[::-1] != found.default_direction
    ):
        raise InputError(
            f"this checkpoint translates in another direction than {first_url}.", remedy, url
        )
