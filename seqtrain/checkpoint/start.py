"""Which checkpoint a job starts from, and how much of it counts."""

import logging
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seqtrain.checkpoint.files import (
    checkpoint_at,
    good_checkpoints,
    is_checkpoint,
    load_checkpoint,
    may_exist,
)
from seqtrain.checkpoint.identity import is_same_data
from seqtrain.config.checkpoint import LAST, RESETS, CheckpointOptions
from seqtrain.config.options import flag_of
from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.io.archive import DamagedCheckpoint
from seqtrain.model.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# A requeued job repeats these. It may well change its workers, its batch size or its end.
_IDENTIFYING_OPTIONS = (
    "restore_file",
    "finetune_from_model",
    *RESETS,
    "source_lang",
    "target_lang",
    "train_subset",
    "seed",
    "arch",
    "dropout",
    "criterion",
    "label_smoothing",
    "optimizer",
    "weight_decay",
    "lr",
    "lr_scheduler",
    "warmup_updates",
)


@dataclass(frozen=True)
class Start:
    url: str
    resumes: bool
    """The job goes on with the run that its save directory holds."""
    reset_optimizer: bool = False
    reset_lr_scheduler: bool = False
    reset_meters: bool = False
    reset_dataloader: bool = False


def find_start(
    options: CheckpointOptions, settings: Mapping[str, Any], data_fingerprint: str = ""
) -> Start | None:
    """None means afresh. `settings` are all of the job's, by name."""
    if not _start_flags(options):
        last = files.join(options.save_dir, LAST)
        if files.exists(last) and not options.no_last_checkpoints:
            return Start(last, resumes=True)
    url, latest = latest_checkpoint(options) or ("", None)
    if latest is not None:
        changed = _differences(settings, latest, data_fingerprint)
        # A fine-tuning run goes on under other settings, as any run does.
        is_same_finetuning = _is_same_finetuning(options, latest, data_fingerprint)
        if not changed or (is_same_finetuning and posixpath.basename(url) == LAST):
            if flags := _start_flags(options):
                logger.info(
                    "resuming from %s, this job's own checkpoint, and ignoring %s; to start "
                    "over, choose a new --save-dir",
                    url,
                    ", ".join(flags),
                )
            return Start(url, resumes=True)
        if options.finetune_from_model and not (is_same_finetuning or options.no_save):
            raise InputError(
                f"this holds another job's run, which differs in {', '.join(changed)}.",
                "Choose another --save-dir to fine-tune in.",
                options.save_dir,
            )
        if _start_flags(options):
            logger.info("%s is from another command, which differs in %s", url, ", ".join(changed))
    start = _as_asked(options)
    if (
        latest is not None
        and not options.no_save
        and not (start and _is_inside(options, start.url))
    ):
        logger.warning(
            "not resuming from %s; this run will write over the checkpoints there",
            url,
        )
    return start


def _is_same_finetuning(options: CheckpointOptions, stored: Checkpoint, fingerprint: str) -> bool:
    """Of the same model, on the same data."""
    base, before = options.finetune_from_model, stored.settings.get("finetune_from_model")
    if not (base and before and files.same_place(base, before)):
        return False
    return is_same_data(stored.progress.data_fingerprint, fingerprint)


def _restores_last(options: CheckpointOptions) -> bool:
    names = (options.save_dir, files.join(options.save_dir, LAST))
    return options.restore_file == LAST or any(
        files.same_place(options.restore_file, name) for name in names
    )


def _start_flags(options: CheckpointOptions) -> list[str]:
    """The flags that ask for something else than to resume."""
    names = [name for name in ("finetune_from_model", *RESETS) if getattr(options, name)]
    return [flag_of(name) for name in names + ([] if _restores_last(options) else ["restore_file"])]


def _is_inside(options: CheckpointOptions, url: str) -> bool:
    directory, name = posixpath.split(url)
    return is_checkpoint(name) and files.same_place(directory or ".", options.save_dir)


def latest_checkpoint(options: CheckpointOptions) -> tuple[str, Checkpoint] | None:
    """The newest checkpoint of the save directory, without its tensors, after its URL."""
    last = files.join(options.save_dir, LAST)
    if options.no_last_checkpoints or not files.exists(last):
        newest = next(good_checkpoints(options.save_dir, tensors="none"), None)
        if newest is None:
            for name in filter(is_checkpoint, files.list_names(options.save_dir)):
                load_checkpoint(files.join(options.save_dir, name))  # Says what is wrong with it.
        return newest
    try:
        return last, load_checkpoint(last, "none")
    except DamagedCheckpoint:
        if _restores_last(options) or not _is_inside(options, options.restore_file):
            raise
        logger.warning("%s is damaged; going back to %s", last, options.restore_file)
        return None


def _differences(settings: Mapping[str, Any], stored: Checkpoint, fingerprint: str) -> list[str]:
    """How the command that wrote a checkpoint differs from this one."""
    if stored.vocabulary is None:
        return ["being fairseq's"]
    changed = [
        flag_of(name)
        for name in _IDENTIFYING_OPTIONS
        if name in settings and settings[name] != stored.settings.get(name)
    ]
    has_same_data = is_same_data(stored.progress.data_fingerprint, fingerprint)
    return changed if has_same_data else [*changed, "its data"]


def _as_asked(options: CheckpointOptions) -> Start | None:
    if options.finetune_from_model:
        _require(options, "--finetune-from-model", options.finetune_from_model)
        return Start(
            checkpoint_at(options.finetune_from_model),
            resumes=False,
            reset_optimizer=True,
            reset_lr_scheduler=True,
            reset_meters=True,
            reset_dataloader=True,
        )
    if _restores_last(options):
        url = files.join(options.save_dir, LAST)
        if not files.exists(url):
            return None
    else:
        _require(options, "--restore-file", options.restore_file)
        url = checkpoint_at(options.restore_file, prefer=LAST)
    resumes = _is_inside(options, url) and not options.reset_optimizer
    return Start(
        url,
        resumes,
        reset_optimizer=options.reset_optimizer,
        reset_lr_scheduler=options.reset_lr_scheduler,
        reset_meters=options.reset_meters,
        reset_dataloader=options.reset_dataloader,
    )


def _require(options: CheckpointOptions, flag: str, url: str) -> None:
    if may_exist(url):
        return
    beside = files.join(options.save_dir, url)
    remedy = f"Correct the path, or leave {flag} out to start afresh."
    if not files.is_remote(url) and files.exists(beside):
        remedy = f"The path is not taken relative to --save-dir. Did you mean {beside}?"
    raise InputError(f"{flag} names a file that does not exist.", remedy, url)
