"""Opens the outputs that the options ask for, as one Reporter."""

from contextlib import ExitStack

from seqtrain.config.metrics import BasicLogOptions, LogOptions
from seqtrain.metrics.ci_report import TrainReporter
from seqtrain.metrics.console import Console
from seqtrain.metrics.entries import Entry, Reporter
from seqtrain.metrics.record import Recorder, rewind, start_afresh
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


def open_reporters(
    options: LogOptions, *, record_path: str | None, resumed_at: int | None
) -> Reporter:
    """Training's reporters. `resumed_at` is the checkpoint's update, or None for a fresh run."""
    opened: list[Reporter] = [
        Console(options, suppress_loss=options.suppress_loss_report),
        TrainReporter(options),
    ]
    with ExitStack() as on_failure:
        on_failure.callback(lambda: Reporters(*opened).close())
        if options.wandb_project:
            opened.append(WeightsAndBiases(options.wandb_project))
        if options.tensorboard_logdir:
            opened.append(TensorBoard(options.tensorboard_logdir))
        if record_path is not None:  # last, so that a refusal above leaves the record alone
            if resumed_at is None:
                start_afresh(record_path)
            else:
                rewind(record_path, resumed_at)
            opened.insert(0, Recorder(record_path))
        on_failure.pop_all()
    return Reporters(*opened)


def open_validation_reporters(options: BasicLogOptions) -> Reporter:
    """The `validate` command's: the log, and with --metrics-file a record to append to."""
    if options.metrics_file is None:
        return Console(options)
    rewind(options.metrics_file, num_updates=None)
    return Reporters(Recorder(options.metrics_file), Console(options))
