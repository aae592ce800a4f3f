"""From a Trainer to a checkpoint, and back."""

import logging
from typing import TYPE_CHECKING

from seqtrain.checkpoint import identity
from seqtrain.checkpoint.start import Start
from seqtrain.config.multilingual import DirectionSamplingOptions
from seqtrain.config.options import flag_of, names_in
from seqtrain.config.search import EvalBleuOptions
from seqtrain.errors import InputError
from seqtrain.model.checkpoint import Checkpoint, OptimizerState
from seqtrain.model.state import checkpoint_state
from seqtrain.optim.precision import DynamicLossScaler
from seqtrain.train.changes import differences
from seqtrain.train.metrics import Meter

if TYPE_CHECKING:
    from seqtrain.train.trainer import Trainer

logger = logging.getLogger(__name__)

# A position counts batches, so it means nothing once one of these has changed.
_BATCH_ORDER = {
    "seed",
    "max_tokens",
    "batch_size",
    "required_batch_size_multiple",
    "input_shapes",
    "pack",
    "one_packed_shape",
    "max_source_positions",
    "max_target_positions",
    "truncate_source",
    "upsample_primary",
    "task",
    *names_in(DirectionSamplingOptions),
    "sentencepiece_enable_sampling",
    "sentencepiece_alpha",
}
_SCORING = names_in(EvalBleuOptions) - {"eval_bleu", "eval_bleu_print_samples", "add_metrics"}


def snapshot(trainer: "Trainer") -> Checkpoint:
    """Private CPU copies of all that a resume needs. Every worker must call this together."""
    cfg, state, model = trainer.cfg, trainer.state, trainer.model
    parts = {
        "schedule": trainer.scheduler.state_dict(),
        "gates": trainer.gates.state(),
        "meters": {**trainer.meters.state_dict(), "skipped": state.skipped},
        "data": {"multi_sentence_share": trainer.loader.multi_sentence_share},
        "validation": {"fingerprint": state.validation_fingerprint, "first": state.first_score},
    }
    if cfg.sized:
        parts["recipe"] = cfg.sized
    if isinstance(trainer.scaler, DynamicLossScaler):
        parts["loss_scale"] = trainer.scaler.state_dict()
    values, optimizer = trainer.params.gather_values(), trainer.optimizer.state_dict()
    average = trainer.ema and trainer.ema.state_dict()
    is_rank_0 = trainer.backend.group.rank == 0
    return Checkpoint(
        model=checkpoint_state(model, values) if is_rank_0 else {},
        ema=checkpoint_state(model, average) if is_rank_0 and average else None,
        settings=dict(cfg.flat),
        vocabulary=model.vocabulary,
        progress=state.progress(),
        optimizer=OptimizerState(cfg.optim.optimizer, state.optimizer_steps, optimizer),
        parts=parts,
        run_id=state.run_id,
    )


def restore(trainer: "Trainer", checkpoint: Checkpoint, start: Start) -> None:
    """All but the weights, less what the --reset-* flags drop."""
    cfg, state, stored = trainer.cfg, trainer.state, checkpoint.progress
    is_same_job = not differences(trainer, checkpoint)
    if not start.reset_optimizer:
        state.num_updates, state.steps = stored.num_updates, stored.steps
        _restore_optimizer(trainer, checkpoint, start.url)
        if not start.reset_lr_scheduler:
            trainer.scheduler.load_state_dict(checkpoint.parts.get("schedule", {}))
    if not (start.reset_optimizer or start.reset_meters):
        state.training_seconds = stored.training_seconds
        if is_same_job:
            trainer.gates.restore(checkpoint.parts.get("gates", {}))
        if not _validation_still_counts(trainer, checkpoint):
            trainer.gates.forget_validation()
        ranks_alike = not identity.changes(
            checkpoint.settings, cfg.flat, ["best_checkpoint_metric"]
        )
        if ranks_alike and _has_same_validation_data(trainer, checkpoint):
            state.best = stored.best
            state.first_score = checkpoint.parts.get("validation", {}).get("first")
            state.validations_without_gain = stored.validations_without_gain
    if not start.reset_dataloader:
        state.epoch, state.position = stored.epoch, stored.position
        if is_same_job and not start.reset_meters:
            trainer.meters.load_state_dict(checkpoint.parts.get("meters", {}))
        _note_changes(trainer, checkpoint)
    logger.info(
        f"loaded checkpoint {start.url} (epoch {state.epoch} @ {state.num_updates} updates)"
    )


def _has_same_validation_data(trainer: "Trainer", checkpoint: Checkpoint) -> bool:
    """Version 0.1 and fairseq store no fingerprint of it."""
    before = checkpoint.parts.get("validation", {}).get("fingerprint", "")
    return identity.is_same_data(before, trainer.state.validation_fingerprint)


def _validation_still_counts(trainer: "Trainer", checkpoint: Checkpoint) -> bool:
    """Not if it was of other text or scored otherwise, or if this start may never repeat it."""
    options = trainer.cfg.validation
    before = checkpoint.settings.get("valid_subset", options.valid_subset)
    is_scored_alike = not identity.changes(checkpoint.settings, trainer.cfg.flat, _SCORING)
    return (
        before.split(",")[0] == options.valid_subset.split(",")[0]
        and _has_same_validation_data(trainer, checkpoint)
        and (is_scored_alike or not options.eval_bleu)
        and not options.disable_validation
        and options.validate_after_updates <= checkpoint.progress.num_updates
    )


def _restore_optimizer(trainer: "Trainer", checkpoint: Checkpoint, url: str) -> None:
    scale, stored = checkpoint.parts.get("loss_scale"), checkpoint.optimizer
    if scale and isinstance(trainer.scaler, DynamicLossScaler):
        trainer.scaler.load_state_dict(scale)
        trainer.state.skipped = round(scale.get("skipped", 0))
    if trainer.ema is not None:
        trainer.ema.load_state_dict(checkpoint.ema or checkpoint.model)
    if stored is None:
        logger.warning("%s holds no optimiser state; the optimiser starts afresh", url)
        return
    if stored.name != (chosen := trainer.cfg.optim.optimizer):
        raise InputError(
            f"it was trained with {stored.name}, but --optimizer is {chosen}.",
            "Add --reset-optimizer, or choose a new --save-dir.",
            url,
        )
    trainer.optimizer.load_state_dict(stored.tensors, url)
    trainer.state.optimizer_steps = stored.steps


def _note_changes(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    """Log what differs from the stored run, and start the epoch over if its order has changed."""
    state, stored, workers = trainer.state, checkpoint.progress, trainer.backend.world_size
    before, now = checkpoint.settings, trainer.cfg.flat
    changed = [name for name in now if name in before and before[name] != now[name]]
    if changed:
        changes = (f"{flag_of(name)} {before[name]} -> {now[name]}" for name in changed)
        logger.info("settings changed since the checkpoint: %s", ", ".join(changes))
    if stored.world_size != workers or "update_freq" in changed:
        batches = workers * trainer.cfg.optim.batches_per_update(state.epoch)
        logger.info(
            f"effective batch size: {batches} batches an update on {workers} workers; "
            f"it was {stored.world_size * stored.update_freq} on {stored.world_size}"
        )
    reordering = [flag_of(name) for name in changed if name in _BATCH_ORDER]
    if not identity.is_same_data(stored.data_fingerprint, state.data_fingerprint):
        logger.warning("the training data has changed since the checkpoint")
        reordering.append("the data")
    if not _has_same_validation_data(trainer, checkpoint):
        logger.warning("the validation data has changed, so the best score so far is dropped")
    if reordering and state.position:
        logger.warning(
            f"epoch {state.epoch} starts over, so that no pair is missed: "
            f"a change in {', '.join(reordering)} reorders its batches"
        )
        state.position, trainer.meters.epoch = 0, Meter()
