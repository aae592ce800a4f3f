"""Reports to TensorBoard and to Weights & Biases, under fairseq's tags and keys."""

import os
import socket
import sys
import time
from contextlib import ExitStack
from typing import Any

from seqtrain.errors import RunError, import_extra
from seqtrain.io import files
from seqtrain.io.appending import GrowingFile, open_for_appending
from seqtrain.metrics.console import Summary, tagged_stats
from seqtrain.metrics.entries import Entry, Reporter, ResultEntry, RunEntry, SaveEntry
from seqtrain.urls import redact

_TENSORBOARD_FLAG = "--tensorboard-logdir"


class TensorBoard(Reporter):
    """Writes one folder of events for each tag.

    The tensorboard package only encodes the events. Its own writer appends, and in a bucket that
    would replace the file.
    """

    def __init__(self, logdir: str) -> None:
        self._events = import_extra("tensorboard.compat.proto.event_pb2", _TENSORBOARD_FLAG)
        self._records = import_extra("tensorboard.summary.writer.record_writer", _TENSORBOARD_FLAG)
        self._logdir = logdir
        self._first_update = 0
        self._files: dict[str, GrowingFile] = {}
        self._open("train")
        self._files["train"].wait()  # If a bucket refuses the file, we learn it before training.

    def report(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry):
            self._first_update = entry.num_updates + 1
            self._mark_start("train")
        elif isinstance(entry, Summary):
            tag, stats = tagged_stats(entry)
            if tag not in self._files:
                self._open(tag)
                self._mark_start(tag)
            step = stats.pop("num_updates")
            values = [{"tag": key, "simple_value": value} for key, value in stats.items()]
            self._add_event(tag, step=step, summary={"value": values})
        elif isinstance(entry, SaveEntry):
            for file in self._files.values():
                file.wait()

    def close(self) -> None:
        with ExitStack() as closing:
            for file in self._files.values():
                closing.callback(file.close)

    def _open(self, tag: str) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{socket.gethostname()}"
        url = files.join(files.join(self._logdir, tag), name)
        self._files[tag] = open_for_appending(url, "events", _TENSORBOARD_FLAG)
        self._add_event(tag, file_version="brain.Event:2")

    def _mark_start(self, tag: str) -> None:
        """Make TensorBoard hide what an earlier start wrote from this update on."""
        start = {"status": self._events.SessionLog.START}
        self._add_event(tag, step=self._first_update, session_log=start)

    def _add_event(self, tag: str, **fields: Any) -> None:
        event = self._events.Event(wall_time=time.time(), **fields)
        self._records.RecordWriter(self._files[tag]).write(event.SerializeToString())


class WeightsAndBiases(Reporter):
    """Keeps one W&B run for a job, however often the job resumes."""

    def __init__(self, project: str) -> None:
        self._wandb = import_extra("wandb", "--wandb-project")
        self._project = project
        self._run: Any = None
        self._argv = sys.argv
        self._status = 1  # A run that ends without a result has crashed.

    def report(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry):
            self._start(entry)
        elif isinstance(entry, Summary) and self._run is not None:
            tag, stats = tagged_stats(entry)
            step = {"num_updates": stats.pop("num_updates")}
            self._run.log(step | {f"{tag}/{key}": value for key, value in stats.items()})
        elif isinstance(entry, ResultEntry) and self._run is not None:
            self._status = entry.status
            self._run.summary.update({f"gates/{v.gate}": v.passed for v in entry.verdicts})

    def close(self) -> None:
        try:
            if self._run is not None:
                self._run.finish(exit_code=self._status)
        finally:
            self._run, sys.argv = None, self._argv

    def _start(self, entry: RunEntry) -> None:
        settings = redact(entry.settings)
        sys.argv = redact(self._argv)  # W&B records the command line, and has no setting for it.
        folder = os.path.basename(str(settings.get("save_dir", "")).rstrip("/"))
        run_id = os.environ.get("WANDB_RUN_ID") or entry.run_id or None
        try:
            self._run = self._wandb.init(
                project=self._project,
                name=os.environ.get("WANDB_NAME") or folder or None,
                id=run_id,
                resume="allow" if run_id and entry.num_updates else None,
                config=settings,
            )
        except self._wandb.errors.Error as error:
            raise RunError(
                f"Weights & Biases did not start: {error}",
                "Run `wandb login`, or set WANDB_MODE=offline to keep the metrics on disk.",
            ) from None
        # W&B drops what is logged below its own last step, as the first updates after a resume are.
        self._run.define_metric("num_updates")
        self._run.define_metric("*", step_metric="num_updates")
