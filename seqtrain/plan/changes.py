"""How a job differs from the checkpoint that it starts from, and which differences are refused."""

import logging
from dataclasses import dataclass, field

from seqtrain.checkpoint.names import CONFIG
from seqtrain.config.effects import Changes, Effect
from seqtrain.config.train import TrainSettings
from seqtrain.errors import InputError
from seqtrain.finetune.lora import without_adapters
from seqtrain.finetune.prune import pruned
from seqtrain.io import files
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.plan.data import JobData, is_same_data
from seqtrain.plan.start import Start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Differences:
    settings: Changes = field(default_factory=Changes)
    training_data: bool = False
    validation_data: bool = False

    def describe(self, effects: Effect) -> str:
        """Name the training data if it differs, and the changed settings with these effects."""
        data = ["its training data"] if self.training_data else []
        return ", ".join([*data, *map(str, self.settings.affecting(effects))])


def as_started_from(checkpoint: Checkpoint, settings: TrainSettings, start: Start) -> Checkpoint:
    """Prune the checkpoint as the flags ask, and merge its adapters if it is fine-tuned."""
    return pruned(
        without_adapters(checkpoint) if start.fine_tunes else checkpoint, settings, start.url
    )


def find_differences(settings: TrainSettings, start: Start, data: JobData) -> Differences:
    if start.checkpoint is None:
        return Differences()
    stored = as_started_from(start.checkpoint, settings, start)
    validation = stored.parts.get("validation", {}).get("fingerprint", "")
    return Differences(
        settings.diff(stored.settings),
        training_data=not is_same_data(stored.progress.data_fingerprint, data.fingerprint),
        validation_data=not is_same_data(validation, data.validation_fingerprint),
    )


def refuse_conflicts(
    differences: Differences, settings: TrainSettings, start: Start, data: JobData
) -> None:
    """Raise InputError for a job that cannot continue the checkpoint's run."""
    if (run := start.continued_run) is not None:
        _require_optimizer_flags(settings, start)
        _require_same_adapters(differences, settings, run, start.url)
    if start.resumes and differences.training_data and not start.reset_dataloader:
        _refuse_other_data(settings, start, data)
    if changes := settings.architecture_changes(differences.settings):
        # Weights of the right shapes would load, but compute something else, e.g. with other heads.
        problem = f"its weights belong to another model: {changes}."
        if start.resumes:
            remedy = "Give the model's flags as they were, or choose another --save-dir."
            raise InputError(problem, remedy, start.url)
        # Tying and untying embeddings is harmless, and a flag that names the option is deliberate.
        if any(
            not (change.name in settings.given or change.name.startswith("share_"))
            for change in changes
        ):
            raise InputError(problem, "Leave out --arch, or add the model's own flags.", start.url)
        logger.warning("%s: %s", start.url, problem)


def _require_optimizer_flags(settings: TrainSettings, start: Start) -> None:
    """A bare command would continue a run without a recipe at fairseq's default learning rate."""
    if settings.recipe or settings.given & {"optimizer", "lr", "lr_scheduler"}:
        return
    config = files.join(settings.save_dir, CONFIG)
    repeat = f", or --config {config}" if start.resumes and files.exists(config) else ""
    raise InputError(
        "this run has no recipe, and the command does not say how to train it.",
        f"To continue the run, give the flags that it had{repeat}. To start from its model, give "
        "--finetune-from-model and another --save-dir.",
        start.url,
    )


def _require_same_adapters(
    differences: Differences, settings: TrainSettings, run: Checkpoint, url: str
) -> None:
    changes = str(differences.settings.affecting(Effect.ADAPTERS))
    if settings.lora_rank and "lora_rank" not in run.settings:  # another toolkit's checkpoint
        changes = f"--lora-rank 0 -> {settings.lora_rank}"
    if changes:
        raise InputError(
            f"this run has other adapters than the command: {changes}.",
            "Give the --lora-* flags as they were, or start from it with --finetune-from-model "
            "in another --save-dir.",
            url,
        )


def _refuse_other_data(settings: TrainSettings, start: Start, data: JobData) -> None:
    """Refuse the changes of data that a run cannot resume with. --reset-dataloader skips this."""
    run = start.checkpoint
    assert run is not None
    model = run.vocabulary
    remedy = "Choose another --save-dir, with --finetune-from-model to start from this model."
    if model is not None and model.languages is None:
        before, now = (
            "{} to {}".format(*pair) for pair in (model.default_direction, data.directions[0])
        )
        if before != now:
            raise InputError(
                f"this run translates {before}, and the data is {now}.", remedy, start.url
            )
    digest = run.parts.get("text", {}).get("digest")
    if settings.valid_size and data.text and digest not in (None, data.text.digest):
        raise InputError(
            "the corpus has changed since this run began, so --valid-size would now hold out pairs "
            "that the model has been trained on.",
            f"Restore the corpus to resume the run. {remedy}",
            start.url,
        )
    if settings.finetune_from_model:
        problem = "this directory holds another job's run, which differs in its training data."
        raise InputError(problem, "Choose another --save-dir to fine-tune in.", settings.save_dir)
