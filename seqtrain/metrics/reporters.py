"""Opens the outputs that the options ask for, as one Reporter."""

from contextlib import ExitStack

from seqtrain.config.metrics import BasicLogOptions, LogOptions
from seqtrain.metrics.ci_report import TrainReporter
from seqtrain.metrics.console import Console
from seqtrain.metrics.entries import Entry, Reporter
from seqtrain.metrics.record import Recorder, last_start, locked, rewind, start_afresh
from seqtrain.metrics.trackers import TensorBoard, WeightsAndBiases


class Reporters(Reporter):
    """Several reporters as one."""

    def __init__(self, *reporters: Reporter) -> None:
        self._reporters = reporters

    def report(self, entry: Entry) -> None:
        for reporter in self._reporters:
            reporter.report(entry)

    def flush(self) -> None:
        for reporter in self._reporters:
            reporter.flush()

    def close(self) -> None:
        with ExitStack() as closing:  # one that fails does not keep the others open
            for reporter in self._reporters:
                closing.callback(reporter.close)


class _Unlocking(Reporter):
    """Comes first among reporters, so that it closes after the record."""

    def __init__(self, locks: ExitStack) -> None:
        self._locks = locks

    def close(self) -> None:
        self._locks.close()


def open_reporters(
    options: LogOptions,
    *,
    record_path: str | None,
    resumed_at: int | None,
    run_id: str = "",
    held_directory: str | None = None,
) -> Reporter:
    """Training's reporters. `resumed_at` is the checkpoint's update, or None for a fresh run."""
    locks = ExitStack()
    opened = [_Unlocking(locks), open_verdict_reporters(options)]
    with ExitStack() as on_failure:
        on_failure.callback(lambda: Reporters(*opened).close())
        if record_path is not None:
            record_path = locks.enter_context(locked(record_path, held_directory))
        if options.wandb_project:
            opened.append(WeightsAndBiases(options.wandb_project))
        if options.tensorboard_logdir:
            opened.append(TensorBoard(options.tensorboard_logdir))
        if record_path is not None:  # last, so that a refusal above leaves the record alone
            if resumed_at is None or _is_of_another_run(record_path, run_id):
                start_afresh(record_path)
            else:
                rewind(record_path, resumed_at)
            opened.insert(1, Recorder(record_path))
        on_failure.pop_all()
    return Reporters(*opened)


def open_verdict_reporters(options: LogOptions) -> Reporter:
    """The log and the reports for CI, which are all that a job with nothing to train writes."""
    console = Console(options, suppress_loss=options.suppress_loss_report)
    return Reporters(console, TrainReporter(options))


def open_validation_reporters(options: BasicLogOptions) -> Reporter:
    """The `validate` command's: the log, and with --metrics-file a record to append to."""
    if options.metrics_file is None:
        return Console(options)
    with ExitStack() as locks:
        path = locks.enter_context(locked(options.metrics_file))
        rewind(path, num_updates=None)
        recorder = Recorder(path)
        return Reporters(_Unlocking(locks.pop_all()), recorder, Console(options))


def _is_of_another_run(record_path: str, run_id: str) -> bool:
    """As when another job has used this --metrics-file since the checkpoint."""
    last = last_start(record_path) if run_id else None
    return last is not None and last.run_id not in ("", run_id)
