"""TensorBoard and Weights & Biases, under fairseq's tags and keys."""

import os
import time
from typing import Any

from seqtrain.errors import InputError, RunError, import_extra
from seqtrain.metrics.console import Summary, tagged_stats
from seqtrain.metrics.entries import Entry, Reporter, ResultEntry, RunEntry


class TensorBoard(Reporter):
    """One folder of events for each tag, written with the tensorboard package alone."""

    def __init__(self, logdir: str) -> None:
        purpose = "--tensorboard-logdir"
        self._events = import_extra("tensorboard.compat.proto.event_pb2", purpose)
        self._writing = import_extra("tensorboard.summary.writer.event_file_writer", purpose)
        self._logdir = logdir
        self._first_update = 0
        try:
            self._writers = {"train": self._writing.EventFileWriter(os.path.join(logdir, "train"))}
        except OSError as error:
            problem = f"cannot write events here: {error.strerror or error}."
            raise InputError(problem, "Choose another --tensorboard-logdir.", logdir) from None

    def report(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry):
            self._first_update = entry.num_updates + 1
            self._mark_start(self._writers["train"])
        elif isinstance(entry, Summary):
            tag, stats = tagged_stats(entry)
            event = self._events.Event(wall_time=time.time(), step=stats.pop("num_updates"))
            for key, value in stats.items():
                event.summary.value.add(tag=key, simple_value=value)
            self._writer(tag).add_event(event)

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _writer(self, tag: str) -> Any:
        if tag not in self._writers:
            self._writers[tag] = self._writing.EventFileWriter(os.path.join(self._logdir, tag))
            self._mark_start(self._writers[tag])
        return self._writers[tag]

    def _mark_start(self, writer: Any) -> None:
        """TensorBoard then hides what an earlier start wrote from this update on."""
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        writer.add_event(
            self._events.Event(wall_time=time.time(), step=self._first_update, session_log=start)
        )


class WeightsAndBiases(Reporter):
    """One run for a job, over all of its starts."""

    def __init__(self, project: str) -> None:
        self._wandb = import_extra("wandb", "--wandb-project")
        self._project = project
        self._run: Any = None
        self._status = 1  # a run that ends without a result has crashed

    def report(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry):
            self._start(entry)
        elif isinstance(entry, Summary) and self._run is not None:
            tag, stats = tagged_stats(entry)
            step = stats.pop("num_updates")
            self._run.log({f"{tag}/{key}": value for key, value in stats.items()}, step=step)
        elif isinstance(entry, ResultEntry) and self._run is not None:
            self._status = entry.status
            self._run.summary.update({f"gates/{v.gate}": v.passed for v in entry.verdicts})

    def close(self) -> None:
        if self._run is not None:
            self._run.finish(exit_code=self._status)
            self._run = None

    def _start(self, entry: RunEntry) -> None:
        folder = os.path.basename(str(entry.settings.get("save_dir", "")).rstrip("/"))
        run_id = os.environ.get("WANDB_RUN_ID") or entry.run_id or None
        try:
            self._run = self._wandb.init(
                project=self._project,
                name=os.environ.get("WANDB_NAME") or folder or None,
                id=run_id,
                resume="allow" if run_id and entry.num_updates else None,
                config=entry.settings,
            )
        except self._wandb.errors.Error as error:
            raise RunError(
                f"Weights & Biases did not start: {error}",
                "Run `wandb login`, or set WANDB_MODE=offline to keep the metrics on disk.",
            ) from None
