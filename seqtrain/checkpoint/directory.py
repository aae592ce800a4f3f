"""The save directory of a running job: its lock, its saves, and the --keep-* rules."""

import dataclasses
import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import TracebackType

from seqtrain.checkpoint.earlier_run import EarlierRun
from seqtrain.checkpoint.files import copy_checkpoint, write_checkpoint
from seqtrain.checkpoint.names import BEST, BY_EPOCH, BY_UPDATE, by_score, finished_name, numbered
from seqtrain.config.checkpoint import LAST, CheckpointOptions
from seqtrain.errors import USER_ERRORS, InputError, RunError, SeqtrainError
from seqtrain.io import files
from seqtrain.io.lock import LOCK_NAME, Lock, lock_directory
from seqtrain.model.checkpoint import Checkpoint, Progress

logger = logging.getLogger(__name__)

_OUR_TEMPORARIES = (
    ".checkpoint",
    ".config.",
    ".metrics.",
    ".layers.json.",
    ".profile.txt.",
    ".trace.json.",
    f".{LOCK_NAME}.",
)


@dataclass(frozen=True)
class SaveReason:
    """The point of training at which a checkpoint is saved, which decides its file names."""

    epoch: int
    num_updates: int
    end_of_epoch: bool
    metric: float | None = None
    """The value of --best-checkpoint-metric, if these weights were validated."""
    is_best: bool = False
    is_precaution: bool = False
    """Whether a signal or --save-interval-minutes asked for the save, so the job can resume."""


class SaveDirectory:
    """Only the worker that writes holds this. Saves run in the background, one at a time."""

    def __init__(self, options: CheckpointOptions, holds_metrics_file: bool = False) -> None:
        self._options, self._holds_metrics_file = options, holds_metrics_file
        self._lock: Lock | None = None
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._saving: Future[None] | None = None
        self._earlier: EarlierRun | None = None

    def __enter__(self) -> "SaveDirectory":
        if self._options.no_save and not self._holds_metrics_file:
            return self
        directory = self._options.save_dir
        try:
            # This also proves that the directory is writable.
            self._lock = lock_directory(directory)
        except RunError as error:
            if not isinstance(error.__cause__, USER_ERRORS):
                raise
            remedy = "Choose another --save-dir, or pass --no-save and --metrics-file."
            raise InputError(error.problem, remedy, directory) from error
        for name in files.list_names(directory):
            if name.startswith(_OUR_TEMPORARIES) and name.endswith(files.PARTIAL_SUFFIX):
                files.remove(self._url(name))  # A job that was killed while writing left this.
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self.wait()
        except SeqtrainError as failure:
            if error is None:
                raise
            logger.error("%s", failure)
        finally:
            self._writer.shutdown()
            if self._lock is not None:
                self._lock.release()

    def save(self, checkpoint: Checkpoint, reason: SaveReason) -> None:
        """Start writing once the previous save is done. The tensors must not change afterwards."""
        if self._options.no_save:
            return
        self.wait()
        if self._options.no_save_optimizer_state:
            checkpoint = dataclasses.replace(checkpoint, optimizer=None)
        self._saving = self._writer.submit(self._write, checkpoint, reason)

    def set_aside(self, earlier: EarlierRun) -> None:
        """Keep the files of another run. Its models move at this job's first save."""
        earlier.keep_run_files()
        self._earlier = earlier

    def finish_first_save(self, url: str, progress: Progress) -> None:
        """If the job was killed during its first save, write the file names that are missing.

        A later save that is cut off is repeated, because checkpoint_last.pt is still the old one.
        """
        options = self._options
        if options.no_save or options.no_last_checkpoints or files.exists(self._url(LAST)):
            return
        is_best = progress.best is not None and not progress.validations_without_gain
        if is_best and not files.exists(self._url(BEST)):
            copy_checkpoint(url, self._url(BEST))
        copy_checkpoint(url, self._url(LAST))

    def keep_finished(self, url: str, num_updates: int) -> None:
        """Copy a finished run's checkpoint to a name that no save or --keep-* rule touches."""
        if not self._options.no_save:
            kept = self._url(finished_name(num_updates))
            copy_checkpoint(url, kept)
            logger.warning("the finished model is kept as %s", kept)

    def raise_failure(self) -> None:
        """Raise the error of a background save that has already failed, without waiting."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _url(self, name: str) -> str:
        return files.join(self._options.save_dir, name)

    def _write(self, checkpoint: Checkpoint, reason: SaveReason) -> None:
        started = time.monotonic()
        options = self._options
        if self._lock is not None:
            self._lock.confirm()
        if self._earlier is not None:
            self._earlier.before_first_save()
        names = _names_to_write(options, reason, files.list_names(options.save_dir))
        if not names:
            return
        first, *others = map(self._url, names)
        write_checkpoint(checkpoint, first)
        for url in others:
            files.copy(first, url)
        if self._earlier is not None:
            self._earlier.after_first_save(names)
            self._earlier = None
        logger.info(
            "saved checkpoint %s (epoch %d @ %d updates, score %s) (writing took %.2f seconds)",
            ", ".join([first, *names[1:]]),
            reason.epoch,
            reason.num_updates,
            reason.metric,
            time.monotonic() - started,
        )
        for name in _names_to_remove(options, reason, files.list_names(options.save_dir)):
            try:
                files.remove(self._url(name))
            except RunError as error:
                logger.warning(
                    "%s was not deleted, since removing it failed: %s", name, error.__cause__
                )


def _names_to_write(
    options: CheckpointOptions, reason: SaveReason, present: list[str]
) -> list[str]:
    """Return the file names of this save, in the order to write them.

    checkpoint_last.pt comes last, so a job that is killed before then repeats the whole save.
    """
    epoch, updates = reason.epoch, reason.num_updates
    due = []
    ends_interval = reason.end_of_epoch and epoch % options.save_interval == 0
    if ends_interval and not options.no_epoch_checkpoints:
        due.append(f"checkpoint{epoch}.pt")
    every = options.save_interval_updates
    needs_a_name = reason.is_precaution and options.no_last_checkpoints and not due
    if needs_a_name or (every and updates and updates % every == 0):
        due.append(f"checkpoint_{epoch}_{updates}.pt")
    if reason.is_best:
        due.append(BEST)
    if reason.metric is not None and options.keep_best_checkpoints > 0:
        # The update number keeps equal scores apart, which fairseq's random digit may fail to do.
        name = f"checkpoint.best_{options.best_checkpoint_metric}_{reason.metric:.3f}{updates}.pt"
        if name in _best_first(options, {*present, name})[: options.keep_best_checkpoints]:
            due.append(name)
    if not options.no_last_checkpoints:
        due.append(LAST)
    return due


def _names_to_remove(
    options: CheckpointOptions, reason: SaveReason, present: list[str]
) -> list[str]:
    """Return the files that the --keep-* flags do not keep.

    Files with numbers beyond this save's date from before a reset or a rollback. They are ignored,
    or they would push out the checkpoint that was just written.
    """
    surplus = []
    if options.keep_last_epochs > 0:
        epochs = [name for e, name in numbered(present, BY_EPOCH) if e <= reason.epoch]
        surplus += epochs[options.keep_last_epochs :]
    if options.keep_interval_updates > 0:
        spared = options.keep_interval_updates_pattern
        updates = [
            name
            for update, name in numbered(present, BY_UPDATE)
            if update <= reason.num_updates and not (spared > 0 and update % spared == 0)
        ]
        surplus += updates[options.keep_interval_updates :]
    if options.keep_best_checkpoints > 0:
        surplus += _best_first(options, present)[options.keep_best_checkpoints :]
    return surplus


def _best_first(options: CheckpointOptions, names: Iterable[str]) -> list[str]:
    ranked = [name for _, name in numbered(names, by_score(options.best_checkpoint_metric))]
    return ranked if options.maximize_best_checkpoint_metric else ranked[::-1]
