"""Decides where a training job's log goes, and how much of it a terminal shows."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from seqtrain.config.train import TrainSettings
from seqtrain.io import files
from seqtrain.metrics.log import briefly, logging_to

_FILE_NAME = "train.log"


def log_file(settings: TrainSettings) -> str | None:
    """A brief log needs a file for its details."""
    if settings.log_file or not _reads_briefly(settings):
        return settings.log_file
    return files.join(settings.save_dir, _FILE_NAME)


@contextmanager
def training_log(settings: TrainSettings, file: str | None) -> Iterator[None]:
    with briefly(_reads_briefly(settings)), logging_to(sys.stdout, file):
        yield


def _reads_briefly(settings: TrainSettings) -> bool:
    """Scripts parse the lines of fairseq's commands, and of those that name a format."""
    is_fairseqs = "optimizer" in settings.given and "recipe" not in settings.given
    wants_lines = is_fairseqs or settings.log_format or settings.no_progress_bar
    has_file = settings.log_file or not (settings.no_save or files.is_remote(settings.save_dir))
    return bool(has_file and not wants_lines and sys.stdout.isatty() and sys.stderr.isatty())
