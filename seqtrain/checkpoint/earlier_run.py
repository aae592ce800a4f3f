"""Sets aside an earlier run's files, before another job in its save directory replaces them."""

import logging
import posixpath

from seqtrain.checkpoint.names import BEST, BY_EPOCH, BY_UPDATE, RUN_FILES, is_model, numbered
from seqtrain.config.checkpoint import LAST
from seqtrain.io import files
from seqtrain.metrics.log import HEADLINE
from seqtrain.model.checkpoint import Progress

logger = logging.getLogger(__name__)


class EarlierRun:
    """The files of the run that a new job displaces.

    The models stay until the job's first save, so a job that is killed sooner can restart.
    """

    def __init__(
        self, save_dir: str, folder: str, start_url: str, rollback: Progress | None
    ) -> None:
        """`rollback` is where the job resumes, if that is an older checkpoint of this run."""
        self._save_dir, self._rollback = save_dir, rollback
        self._folder = files.join(save_dir, folder)
        directory, name = posixpath.split(start_url)
        self._start = name if files.same_place(directory or ".", save_dir) else None
        """The name of the checkpoint that the job starts from, if that is one of these."""

    def keep_run_files(self) -> None:
        """Copy the metrics and the configuration, which the job replaces as it starts."""
        message = f"the earlier run's files in {self._save_dir} are kept in {self._folder}"
        logger.info("%s", message, extra=HEADLINE)
        for name in set(RUN_FILES) & set(files.list_names(self._save_dir)):
            if not files.exists(files.join(self._folder, name)):  # An earlier attempt copied it.
                files.copy(files.join(self._save_dir, name), files.join(self._folder, name))

    def before_first_save(self) -> None:
        """Move the models. Those that a restart would need are copied instead."""
        names = list(filter(is_model, files.list_names(self._save_dir)))
        needed = {LAST, self._start}
        if (progress := self._rollback) is not None:
            later = [name for n, name in numbered(names, BY_EPOCH) if n >= progress.epoch]
            later += [name for n, name in numbered(names, BY_UPDATE) if n > progress.num_updates]
            names = [name for name in names if name in (LAST, BEST, *later)]
            needed.add(BEST)
        for name in names:
            keep = files.copy if name in needed else files.move
            keep(files.join(self._save_dir, name), files.join(self._folder, name))

    def after_first_save(self, written: list[str]) -> None:
        """Remove the copied models that the save did not replace, as they are not this run's."""
        stale = {LAST} if self._rollback else {LAST, self._start}
        for name in stale.difference(written):
            if name is not None and is_model(name):
                files.remove(files.join(self._save_dir, name))
