"""The save directory of a running job."""

import dataclasses
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType

from seqtrain.checkpoint.contents import Checkpoint, Progress
from seqtrain.checkpoint.files import write_checkpoint
from seqtrain.checkpoint.names import BEST, SaveReason, names_due, names_surplus
from seqtrain.config.checkpoint import LAST, CheckpointOptions
from seqtrain.errors import InputError, RunError, SeqtrainError
from seqtrain.io import files
from seqtrain.io.lock import Lock, lock_directory

__all__ = ["SaveDirectory", "SaveReason"]

logger = logging.getLogger(__name__)

_OUR_TEMPORARIES = (".checkpoint", ".config.toml.", ".metrics.")


class SaveDirectory:
    """Held by the one worker that writes. Saves run in the background, one at a time."""

    def __init__(self, options: CheckpointOptions, holds_record: bool = False) -> None:
        self._options, self._holds_record = options, holds_record
        self._lock: Lock | None = None
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._saving: Future[None] | None = None

    def __enter__(self) -> "SaveDirectory":
        if self._options.no_save and not self._holds_record:
            return self
        directory = self._options.save_dir
        try:
            self._lock = lock_directory(directory)  # Its file also proves that we can write here.
        except RunError as error:
            if not isinstance(error.__cause__, files.USER_ERRORS):
                raise
            remedy = "Choose another --save-dir, or pass --no-save and --metrics-file."
            raise InputError(error.problem, remedy, directory) from error
        for name in files.list_names(directory):
            if name.startswith(_OUR_TEMPORARIES) and name.endswith(files.PARTIAL_SUFFIX):
                files.remove(self._url(name))  # Left by a job that was killed in a write.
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
        """Start writing, once the save before is done. Nobody may change the tensors any more."""
        if self._options.no_save:
            return
        self.wait()
        if self._options.no_save_optimizer_state:
            checkpoint = dataclasses.replace(checkpoint, optimizer=None)
        self._saving = self._writer.submit(self._write, checkpoint, reason)

    def finish_first_save(self, url: str, progress: Progress) -> None:
        """Give the checkpoint that the job resumes from the names that a kill has cost it.

        A later save that is cut off is done again, because checkpoint_last.pt is still the old one.
        """
        options = self._options
        if options.no_save or options.no_last_checkpoints or files.exists(self._url(LAST)):
            return
        is_best = progress.best is not None and not progress.validations_without_gain
        if is_best and not files.exists(self._url(BEST)):
            files.copy(url, self._url(BEST))
        files.copy(url, self._url(LAST))

    def raise_failure(self) -> None:
        """Raise the error of a save that has failed by now, without waiting."""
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
        names = names_due(options, reason, files.list_names(options.save_dir))
        if not names:
            return
        first, *others = map(self._url, names)
        write_checkpoint(checkpoint, first)
        for url in others:
            files.copy(first, url)
        logger.info(
            "saved checkpoint %s (epoch %d @ %d updates, score %s) (writing took %.2f seconds)",
            ", ".join([first, *names[1:]]),
            reason.epoch,
            reason.num_updates,
            reason.metric,
            time.monotonic() - started,
        )
        for name in names_surplus(options, reason, files.list_names(options.save_dir)):
            try:
                files.remove(self._url(name))
            except RunError as error:
                logger.warning("%s stays, since removing it failed: %s", name, error.__cause__)
