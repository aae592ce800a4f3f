"""Finds the checkpoint that a job starts from: its save directory's, or the one that flags name."""

import logging
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from seqtrain.checkpoint.files import checkpoint_at, good_checkpoints, load_checkpoint, may_exist
from seqtrain.checkpoint.names import EARLIER_RUNS, is_checkpoint
from seqtrain.config.checkpoint import LAST, RESETS, CheckpointOptions
from seqtrain.config.conditions import flag_of
from seqtrain.config.effects import Effect
from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.io.archive import DamagedCheckpoint
from seqtrain.plan.data import is_same_data, prepare_data
from seqtrain.plan.settings import gather_sources
from seqtrain.plan.start import Start, StartKind

logger = logging.getLogger(__name__)


def find_start(flags: Mapping[str, Any]) -> Start:
    """A job that finds its own run resumes it, so a scheduler can requeue any command as it is."""
    options = CheckpointOptions.from_dict(flags)
    start_flags = _start_flags(options)
    if (run := _run_in_save_dir(options)) is None:
        start = _start_as_asked(options)
        is_damaged = _is_in_save_dir(options, start.url)
        return replace(start, displaces=f"{EARLIER_RUNS}/damaged") if is_damaged else start
    if posixpath.basename(run.url) == LAST and not start_flags:
        return run

    if not (differences := _differences(flags, options, run)):
        if start_flags:
            logger.info(
                f"resuming from {run.url}, this job's own checkpoint, and ignoring "
                f"{', '.join(start_flags)}; to start over, choose a new --save-dir"
            )
        return run
    if options.finetune_from_model and not options.no_save:
        raise InputError(
            f"this directory holds another job's run, which differs in {differences}.",
            "Choose another --save-dir to fine-tune in.",
            options.save_dir,
        )
    logger.info(f"{run.url} is from another command, which differs in {differences}")
    start, earlier = _start_as_asked(options), run.checkpoint
    if earlier is None or (start.resumes and files.same_place(start.url, run.url)):
        return start
    name = f"{earlier.run_id[:8] or 'fairseq'}-at-{earlier.progress.steps}"
    return replace(start, displaces=f"{EARLIER_RUNS}/{name}")


def _start_flags(options: CheckpointOptions) -> list[str]:
    """List the flags that ask for something other than to resume."""
    names = [name for name in ("finetune_from_model", *RESETS) if getattr(options, name)]
    return [flag_of(name) for name in names + ([] if _restores_last(options) else ["restore_file"])]


def _run_in_save_dir(options: CheckpointOptions) -> Start | None:
    """Return the start that would resume the save directory's newest checkpoint, if it has one."""
    last = files.join(options.save_dir, LAST)
    if files.exists(last) and not options.no_last_checkpoints:
        try:
            return Start(StartKind.RESUME, last, load_checkpoint(last, "none"))
        except DamagedCheckpoint:
            if _restores_last(options) or not _is_in_save_dir(options, options.restore_file):
                raise
            logger.warning("%s is damaged; going back to %s", last, options.restore_file)
            return None
    for url, checkpoint in good_checkpoints(options.save_dir, tensors="none"):
        return Start(StartKind.RESUME, url, checkpoint)
    for name in filter(is_checkpoint, files.list_names(options.save_dir)):
        load_checkpoint(files.join(options.save_dir, name))  # This raises, and says what is wrong.
    return None


def _differences(flags: Mapping[str, Any], options: CheckpointOptions, run: Start) -> str:
    """Say why the run was not started by this command. The result is empty if it was."""
    stored = run.checkpoint
    assert stored is not None
    if stored.vocabulary is None:
        return "being fairseq's"
    if options.finetune_from_model:  # Its other settings may change, as in any resumed run.
        base = stored.settings.get("finetune_from_model")
        is_same = base and files.same_place(base, options.finetune_from_model)
        return "" if is_same else "--finetune-from-model"
    sources = gather_sources(flags, run)
    if changes := sources.merged().diff(stored.settings).affecting(Effect.IDENTITY):
        return ", ".join(flag_of(change.name) for change in changes)
    fingerprint = prepare_data(sources, run).fingerprint
    return "" if is_same_data(stored.progress.data_fingerprint, fingerprint) else "its data"


def _start_as_asked(options: CheckpointOptions) -> Start:
    if options.finetune_from_model:
        url = checkpoint_at(_existing(options, "finetune_from_model"))
        return Start(StartKind.FINE_TUNE, url, load_checkpoint(url, "none"), True, True, True)
    if not _restores_last(options):
        url = checkpoint_at(_existing(options, "restore_file"), newest=True)
    elif not files.exists(url := files.join(options.save_dir, LAST)):
        return Start(StartKind.FRESH)
    kind = StartKind.RESUME if _is_in_save_dir(options, url) else StartKind.RESTORE
    return Start(
        StartKind.FINE_TUNE if options.reset_optimizer else kind,
        url,
        load_checkpoint(url, "none"),
        options.reset_lr_scheduler,
        options.reset_meters,
        options.reset_dataloader,
    )


def _restores_last(options: CheckpointOptions) -> bool:
    names = (options.save_dir, files.join(options.save_dir, LAST))
    return options.restore_file == LAST or any(
        files.same_place(options.restore_file, name) for name in names
    )


def _is_in_save_dir(options: CheckpointOptions, url: str) -> bool:
    directory, name = posixpath.split(url)
    return is_checkpoint(name) and files.same_place(directory or ".", options.save_dir)


def _existing(options: CheckpointOptions, name: str) -> str:
    """Return the path that this option names, unless there is no such file."""
    url, flag = getattr(options, name), flag_of(name)
    if may_exist(url):
        return url
    beside = files.join(options.save_dir, url)
    remedy = f"Correct the path, or leave {flag} out to start afresh."
    if not files.is_remote(url) and files.exists(beside):
        remedy = f"The path is not taken relative to --save-dir. Did you mean {beside}?"
    raise InputError(f"{flag} names a file that does not exist.", remedy, url)
