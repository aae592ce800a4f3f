"""The `validate` command: a checkpoint's loss on some subsets."""

import dataclasses
from contextlib import closing

import torch

from seqtrain.checkpoint.restore import load_model
from seqtrain.config.model import PositionLimits
from seqtrain.config.optim import CriterionOptions
from seqtrain.config.train import ValidateSettings
from seqtrain.data.directory import DataDirectory
from seqtrain.launch.start import single_backend
from seqtrain.metrics.reporters import open_validation_reporters
from seqtrain.train.validation import Subset, measure, validation_pairs

_DEFAULT_MAX_TOKENS = 4096


def validate(settings: ValidateSettings) -> None:
    data = DataDirectory(settings)
    loaded = load_model(
        settings.path, vocabulary=data.vocabulary, overrides=settings.model_overrides
    )
    data = data.remapped_to(loaded.vocabulary)
    backend = single_backend(settings)
    dtype = torch.float16 if settings.fp16 else torch.bfloat16 if settings.bf16 else torch.float32
    model = loaded.model.to(backend.device, dtype)

    own = model.options
    limits = PositionLimits(
        max_source_positions=min(settings.max_source_positions or 2**31, own.max_source_positions),
        max_target_positions=min(settings.max_target_positions or 2**31, own.max_target_positions),
    )
    sizes = settings.applied_to(settings)
    if not sizes.sizes_batches:
        sizes = dataclasses.replace(sizes, max_tokens=_DEFAULT_MAX_TOKENS)
    subsets = [
        Subset.batched(pairs, sizes, limits, backend, settings.seed)
        for pairs in validation_pairs(data, settings, limits)
    ]
    loss, progress = CriterionOptions.from_dict(loaded.settings), loaded.progress
    epoch = max(1, progress.epoch - (progress.position == 0))
    with closing(open_validation_reporters(settings)) as reporter:
        for subset in subsets:
            reporter.report(measure(model, backend, subset, loss, epoch, progress.num_updates))
        reporter.flush()
