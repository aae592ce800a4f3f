"""A run's one result: the model that its save directory stands for, and that its gates judge."""

import logging

from seqtrain.checkpoint.names import BEST
from seqtrain.checkpoint.restore import load_model
from seqtrain.config.effects import Effect
from seqtrain.config.recipes import FINETUNE
from seqtrain.config.train import TrainSettings
from seqtrain.io import files
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.train.trainer import Trainer
from seqtrain.train.trend import Validated

logger = logging.getLogger(__name__)


def prefers_best(settings: TrainSettings) -> bool:
    """Whether the result is the best checkpoint, once there is one. Otherwise it is the last.

    A recipe for a new model ends at a learning rate of zero. Its last model then translates better
    than the one with the lowest loss, so the loss decides only if the user says so.
    """
    by_loss = (
        settings.best_checkpoint_metric == "loss" and "best_checkpoint_metric" not in settings.given
    )
    misleads = by_loss and settings.recipe not in (None, FINETUNE)
    return not (settings.no_save or settings.disable_validation or misleads)


def restore_best(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Take over the run's best checkpoint, which stays until training beats it.

    It is measured again if its stored score cannot be compared with this job's.
    """
    plan, state, stored = trainer.plan, trainer.state, checkpoint.progress
    start, differences, settings = plan.start, plan.differences, plan.settings
    url = files.join(settings.save_dir, BEST)
    is_comparable = not (
        start.reset_meters
        or differences.validation_data
        or differences.settings.affecting(Effect.RANKING | Effect.VALIDATION)
    )
    if is_comparable:
        history = checkpoint.parts.get("validation", {})
        state.best, state.first_score = stored.best, history.get("first")
        state.history = [Validated(*entry) for entry in history.get("history", ())]
    state.has_best_file = start.resumes and files.exists(url)
    if not start.reset_meters and (is_comparable or state.has_best_file):
        state.validations_without_gain = stored.validations_without_gain
    if not state.has_best_file or settings.disable_validation:
        return
    is_current = stored.best_is_result and settings.validate_after_updates <= stored.num_updates
    state.best_is_result = state.prefers_best and is_current
    gates_lack_it = state.best_is_result and trainer.gates.awaits_validation()
    if not is_comparable or state.best is None or start.displaces or gates_lack_it:
        best = load_model(url, vocabulary=plan.data.vocabulary, flags=settings)
        trainer.measure_best(best.model, best.progress)
        logger.info(
            f"{url} was measured again: its {settings.best_checkpoint_metric} is {state.best}"
        )
