"""From a checkpoint back to a run."""

import logging

from seqtrain.checkpoint.contents import Checkpoint
from seqtrain.checkpoint.start import Start
from seqtrain.config.options import flag_of
from seqtrain.config.train import TrainSettings
from seqtrain.errors import InputError
from seqtrain.train.meters import Meter
from seqtrain.train.run import Run

logger = logging.getLogger(__name__)

# A position counts batches, so it means nothing once one of these has changed.
_BATCH_ORDER = (
    *("seed", "max_tokens", "batch_size", "required_batch_size_multiple", "input_shapes", "pack"),
    *("max_source_positions", "max_target_positions", "truncate_source", "upsample_primary"),
    *("sentencepiece_enable_sampling", "sentencepiece_alpha"),
)


def restore(run: Run, checkpoint: Checkpoint, start: Start) -> None:
    """All but the weights, less what the --reset-* flags drop."""
    stored, progress = checkpoint.progress, run.progress
    if not start.reset_optimizer:
        progress.num_updates, progress.steps = stored.num_updates, stored.steps
        _restore_optimizer(run, checkpoint, start.url)
        if not start.reset_lr_scheduler:
            run.schedule.restore(checkpoint.parts.get("schedule", {}))
    if not (start.reset_optimizer or start.reset_meters):
        progress.training_seconds = stored.training_seconds
        run.gates.restore(checkpoint.parts.get("gates", {}))
        if not _validation_still_counts(run.settings, checkpoint):
            run.gates.forget_validation()
        metric = run.settings.best_checkpoint_metric
        if checkpoint.settings.get("best_checkpoint_metric", metric) == metric:
            progress.best = stored.best
            progress.validations_without_gain = stored.validations_without_gain
    if not start.reset_dataloader:
        progress.epoch, progress.position = stored.epoch, stored.position
        if not start.reset_meters:
            run.meters.restore(checkpoint.parts.get("meters", {}))
        _name_changes(run, checkpoint)
    logger.info(
        "loaded checkpoint %s (epoch %d @ %d updates)",
        *(start.url, progress.epoch, progress.num_updates),
    )


def _validation_still_counts(settings: TrainSettings, checkpoint: Checkpoint) -> bool:
    """Not if it was of another subset, or if this start may end without repeating it."""
    before = checkpoint.settings.get("valid_subset", settings.valid_subset)
    return (
        before.split(",")[0] == settings.valid_subset.split(",")[0]
        and not settings.disable_validation
        and settings.validate_after_updates <= checkpoint.progress.num_updates
    )


def _restore_optimizer(run: Run, checkpoint: Checkpoint, url: str) -> None:
    updater, stored = run.updater, checkpoint.optimizer
    if updater.loss_scale is not None and (scale := checkpoint.parts.get("loss_scale")):
        updater.loss_scale.restore(scale)
        run.meters.skipped = updater.skips_before = round(scale.get("skipped", 0))
    if updater.average is not None:
        updater.average.restore(checkpoint.ema or checkpoint.model)
    if stored is None:
        logger.warning("%s holds no optimiser state; the optimiser starts afresh", url)
    elif stored.name != run.settings.optimizer:
        raise InputError(
            f"it was trained with {stored.name}, but --optimizer is {run.settings.optimizer}.",
            "Add --reset-optimizer, or choose a new --save-dir.",
            url,
        )
    else:
        updater.restore(stored.steps, stored.tensors, url)


def _name_changes(run: Run, checkpoint: Checkpoint) -> None:
    progress, stored = run.progress, checkpoint.progress
    before, now = checkpoint.settings, run.settings.to_dict()
    changed = [name for name in now if name in before and before[name] != now[name]]
    if changed:
        changes = (f"{flag_of(name)} {before[name]} -> {now[name]}" for name in changed)
        logger.info("settings changed since the checkpoint: %s", ", ".join(changes))

    batches = run.backend.world_size * run.settings.batches_per_update(progress.epoch)
    if stored.world_size != run.backend.world_size or "update_freq" in changed:
        logger.info(
            "effective batch size: %d batches an update on %d workers; it was %d on %d",
            *(batches, run.backend.world_size),
            *(stored.world_size * stored.update_freq, stored.world_size),
        )

    reordering = [flag_of(name) for name in changed if name in _BATCH_ORDER]
    if stored.data_fingerprint not in ("", progress.data_fingerprint):
        logger.warning("the training data has changed since the checkpoint")
        reordering.append("the data")
    if reordering and progress.position:
        logger.warning(
            "epoch %d starts over, so that no pair is missed: a change in %s reorders its batches",
            *(progress.epoch, ", ".join(reordering)),
        )
        progress.position, run.meters.epoch = 0, Meter()
