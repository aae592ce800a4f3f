"""Opens the outputs that the options ask for, as one Reporter."""

from contextlib import ExitStack

from seqtrain.config.metrics import BasicLogOptions, LogOptions
from seqtrain.metrics.ci_report import TrainReporter
from seqtrain.metrics.console import Console
from seqtrain.metrics.entries import Entry, Reporter
from seqtrain.metrics.log import is_brief
from seqtrain.metrics.metrics_file import (
    MetricsFileWriter,
    last_start,
    locked,
    rewind,
    start_afresh,
)
from seqtrain.metrics.run_bar import RunBar
from seqtrain.metrics.trackers import TensorBoard, WeightsAndBiases


class Reporters(Reporter):
    """Passes each call on to several reporters."""

    def __init__(self, *reporters: Reporter) -> None:
        self._reporters = reporters

    def report(self, entry: Entry) -> None:
        for reporter in self._reporters:
            reporter.report(entry)

    def flush(self) -> None:
        for reporter in self._reporters:
            reporter.flush()

    def close(self) -> None:
        with ExitStack() as closing:  # A reporter that fails does not keep the others open.
            for reporter in self._reporters:
                closing.callback(reporter.close)


class _LockReleaser(Reporter):
    """Releases locks. It comes first among the reporters, so that it is closed last."""

    def __init__(self, locks: ExitStack) -> None:
        self._locks = locks

    def close(self) -> None:
        self._locks.close()


def open_reporters(
    options: LogOptions,
    *,
    metrics_path: str | None,
    resumed_at: int | None,
    run_id: str = "",
    held_directory: str | None = None,
) -> Reporter:
    """Open training's reporters. `resumed_at` is the checkpoint's update, or None for a new run."""
    locks = ExitStack()
    opened = [_LockReleaser(locks), open_verdict_reporters(options)]
    with ExitStack() as on_failure:
        on_failure.callback(lambda: Reporters(*opened).close())
        if metrics_path is not None:
            metrics_path = locks.enter_context(locked(metrics_path, held_directory))
        if options.wandb_project:
            opened.append(WeightsAndBiases(options.wandb_project))
        if options.tensorboard_logdir:
            opened.append(TensorBoard(options.tensorboard_logdir))
        if metrics_path is not None:  # This comes last, so that an error above leaves it alone.
            if resumed_at is None or _belongs_to_another_run(metrics_path, run_id):
                start_afresh(metrics_path)
            else:
                rewind(metrics_path, resumed_at)
            opened.insert(1, MetricsFileWriter(metrics_path))
        on_failure.pop_all()
    return Reporters(*opened)


def open_verdict_reporters(options: LogOptions) -> Reporter:
    """Open only the log and the CI reports, for a job that has nothing left to train."""
    console = Console(options, suppress_loss=options.suppress_loss_report)
    return Reporters(console, RunBar() if is_brief() else Reporter(), TrainReporter(options))


def open_validation_reporters(options: BasicLogOptions) -> Reporter:
    """Open the `validate` command's log, and the --metrics-file that it appends to."""
    if options.metrics_file is None:
        return Console(options)
    with ExitStack() as locks:
        path = locks.enter_context(locked(options.metrics_file))
        rewind(path, num_updates=None)
        writer = MetricsFileWriter(path)
        return Reporters(_LockReleaser(locks.pop_all()), writer, Console(options))


def _belongs_to_another_run(metrics_path: str, run_id: str) -> bool:
    """Return whether another job has used this --metrics-file since the checkpoint."""
    last = last_start(metrics_path) if run_id else None
    return last is not None and last.run_id not in ("", run_id)
