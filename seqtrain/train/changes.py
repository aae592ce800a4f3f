"""What is refused, and what is warned of, when a job differs from the run that it goes on with."""

import logging
from typing import TYPE_CHECKING

from seqtrain.checkpoint import identity
from seqtrain.checkpoint.start import Start
from seqtrain.config.finetune import LoraOptions
from seqtrain.config.optim import ScheduleOptions, StopOptions
from seqtrain.errors import InputError
from seqtrain.model.checkpoint import Checkpoint, Progress
from seqtrain.optim.schedules import Scheduler
from seqtrain.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from seqtrain.train.trainer import Trainer

logger = logging.getLogger(__name__)

_ENDS = ("max_epoch", "max_update", "total_num_update")
_DECAYING = ("hold_decay", "cosine", "polynomial_decay")
_JUMP = 1.5


def differences(trainer: "Trainer", checkpoint: Checkpoint) -> list[str]:
    """Those after which the checkpoint's metrics say nothing about this job."""
    found = []
    if checkpoint.run_id:  # fairseq has other defaults, and stores no metrics
        found = identity.changes(checkpoint.settings, trainer.cfg.flat, identity.TRAINING_SETTINGS)
    return found if _has_same_data(trainer.state, checkpoint) else ["its training data", *found]


def require_same_languages(
    checkpoint: Checkpoint, start: Start, state: Progress, data: Vocabulary
) -> None:
    """The same text may go by other names, and --reset-dataloader announces new text."""
    model = checkpoint.vocabulary
    if model is None or model.languages or not start.resumes or start.reset_dataloader:
        return
    before, now = (f"{each.source_lang} to {each.target_lang}" for each in (model, data))
    if before != now and not _has_same_data(state, checkpoint):
        raise InputError(
            f"this run translates {before}, and the data is {now}.",
            "Choose another --save-dir, with --finetune-from-model to start from this model.",
            start.url,
        )


def require_same_adapters(options: LoraOptions, checkpoint: Checkpoint, url: str) -> None:
    """For a job that takes over the optimiser's state."""
    before = LoraOptions.from_dict(checkpoint.settings).to_dict()
    if changed := identity.changes(before, options.to_dict(), before):
        raise InputError(
            f"this run has other adapters than the command: {', '.join(changed)}.",
            "Give the --lora-* flags as they were, or start from it with --finetune-from-model "
            "in another --save-dir.",
            url,
        )


def check_architecture(trainer: "Trainer", checkpoint: Checkpoint, start: Start) -> None:
    """Weights of the right shapes load, and compute something else with other heads."""
    if not (changed := identity.architecture_changes(checkpoint.settings, trainer.cfg.flat)):
        return
    problem = f"its weights belong to another model: {', '.join(changed)}."
    if start.resumes:
        remedy = "Give the model's flags as they were, or choose another --save-dir."
        raise InputError(problem, remedy, start.url)
    logger.warning("%s: %s", start.url, problem)


def is_past_its_end(options: StopOptions, state: Progress) -> bool:
    epochs_begun = state.epoch - (state.position == 0)
    return 0 < options.max_update < state.num_updates or 0 < options.max_epoch < epochs_begun


def require_same_finished_job(trainer: "Trainer", checkpoint: Checkpoint, url: str) -> None:
    """A job with nothing left to train ends well only if the checkpoint is its own result."""
    cfg, state = trainer.cfg, trainer.state
    if not checkpoint.run_id or (state.steps == 0 and state.epoch == 1):
        return
    found = differences(trainer, checkpoint)
    found += identity.changes(checkpoint.settings, cfg.flat, identity.HARDWARE_SETTINGS)
    if is_past_its_end(cfg.optim, state):
        # A script that trains in stages runs the earlier ones again when it is requeued.
        if _has_same_data(state, checkpoint) and not trainer.gates.verdicts():
            logger.warning("%s was trained beyond this command's end, by another command", url)
            return
        found.append("its length")
    if found:
        raise InputError(
            "this job would train nothing, as another has reached its end here. "
            f"That one differs in {', '.join(found)}.",
            "Choose another --save-dir, or raise --max-epoch or --max-update to train on.",
            url,
        )


def warn_of_a_jump_in_the_rate(trainer: "Trainer", checkpoint: Checkpoint) -> bool:
    """A decay that ends later is higher now. Returns whether that undoes a finished one."""
    state = trainer.state
    moved = identity.changes(checkpoint.settings, trainer.cfg.flat, _ENDS)
    if not (moved and checkpoint.run_id and checkpoint.settings.get("lr_scheduler") in _DECAYING):
        return False
    old = ScheduleOptions.from_dict(checkpoint.settings)
    # At the last update that was made, as cosine starts a new cycle after it.
    share = state.position / trainer.loader.batches_in(state.epoch)
    at = max(0, state.num_updates - 1), state.epoch, share
    before, now = Scheduler(old).learning_rate(*at), trainer.scheduler.learning_rate(*at)
    if now <= _JUMP * before:
        return False
    logger.warning(
        f"the learning rate jumps from {before:.3g} to {now:.3g}, because {', '.join(moved)} "
        "moves the end of its decay. The model may get worse until it has decayed again"
    )
    return 0 < old.max_update <= state.num_updates or 0 < old.max_epoch < state.epoch


def _has_same_data(state: Progress, checkpoint: Checkpoint) -> bool:
    return identity.is_same_data(checkpoint.progress.data_fingerprint, state.data_fingerprint)
