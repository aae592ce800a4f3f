"""One worker's part in a training job, from its settings to its verdict."""

import logging
import platform
import sys
from contextlib import ExitStack, closing, suppress
from functools import partial

from seqtrain import __version__
from seqtrain.backends.base import Backend
from seqtrain.checkpoint.directory import SaveDirectory
from seqtrain.checkpoint.start import Start
from seqtrain.config.file import config_text
from seqtrain.config.resolve import choices_that_repeat
from seqtrain.config.train import TrainSettings
from seqtrain.data.directory import DataDirectory
from seqtrain.errors import GateError, Interrupted, SeqtrainError
from seqtrain.io import files
from seqtrain.metrics.entries import Reporter, ResultEntry, RunEntry
from seqtrain.metrics.gates import require
from seqtrain.metrics.log import logging_to, muted
from seqtrain.metrics.record import FILE_NAME
from seqtrain.metrics.reporters import Reporters, open_reporters
from seqtrain.train.calendar import Calendar
from seqtrain.train.feed import Feed
from seqtrain.train.layer_probe import LayerProbe, stop_when_asked, stops_at_once
from seqtrain.train.ledger import Ledger
from seqtrain.train.loop import Hook, train_until_stop
from seqtrain.train.memory import explaining_memory_errors
from seqtrain.train.profiling import Profiling
from seqtrain.train.run import Moment, Run
from seqtrain.train.saving import Saving
from seqtrain.train.setup import set_up
from seqtrain.train.validation import Validation

logger = logging.getLogger(__name__)

_REPORTED_PACKAGES = ("torch", "torch_xla", "numpy", "sentencepiece", "sacrebleu")


def train(settings: TrainSettings, backend: Backend) -> None:
    leads = backend.group.rank == 0
    with ExitStack() as stack:
        stack.enter_context(logging_to(sys.stdout, settings.log_file if leads else None))
        if not leads:
            stack.enter_context(muted())
        stack.enter_context(explaining_memory_errors(settings, backend.group.rank))
        data = DataDirectory(settings.data_options)
        directory = None
        if leads:
            holds_record = not settings.metrics_file
            directory = stack.enter_context(SaveDirectory(settings, holds_record))
        run, data, start = set_up(settings, backend, data)
        feed, validation = Feed(run, data), Validation(run, data)
        feed.current_epoch()  # so that bad data is refused before anything is written
        if directory is not None and start is not None and start.resumes:
            directory.finish_first_save(start.url, run.progress)

        if leads:
            outputs = stack.enter_context(closing(_open_outputs(run, start)))
            run.reporter = Reporters(outputs, run.gates)
        try:
            with explaining_memory_errors(settings, backend.group.rank):
                run.reporter.report(_run_entry(run))
                _train(run, feed, validation, directory)
            require(run.gates.verdicts())
        except SeqtrainError as error:
            with suppress(SeqtrainError):  # a full disk must not hide what went wrong first
                _report_result(run, error)
            raise
        _report_result(run, None)


def _train(run: Run, feed: Feed, validation: Hook, directory: SaveDirectory | None) -> None:
    ledger = Ledger(run)
    calendar = Calendar(run, ledger)
    if reason := calendar.reason_to_finish(calendar.is_out_of_time(run.progress.training_seconds)):
        logger.info("nothing was trained, as this job had finished already: %s", reason)
        return
    if stops_at_once(run, Saving(run, directory)):
        return
    # The order matters: validation finds the metric, and what follows may stop or veto the save.
    hooks: list[Hook] = [
        Profiling(run),
        ledger.log,
        validation,
        calendar.reconsider,
        ledger.sum_up_epoch,
        ledger.watchdog.vet,
        partial(stop_when_asked, run, ledger),
        Saving(run, directory),
        LayerProbe(run, ledger),
        partial(_report_runtime_metrics, run),
    ]
    end = train_until_stop(run, feed, ledger, calendar, hooks)
    if directory is not None:
        directory.wait()
    if not end.finish:
        saved = "" if run.settings.no_save else "The same command resumes from here."
        raise Interrupted(end.signal, saved)
    logger.info("done training in %.1f seconds: %s", run.wall(), end.finish)


def _open_outputs(run: Run, start: Start | None) -> Reporter:
    settings = run.settings
    if not settings.no_save:
        text = config_text(choices_that_repeat(settings))
        files.write_bytes(
            files.join(settings.save_dir, "config.toml"), text.encode(errors="replace")
        )
    return open_reporters(
        settings,
        record_path=settings.metrics_file or files.join(settings.save_dir, FILE_NAME),
        resumed_at=run.progress.num_updates if start and start.resumes else None,
    )


def _run_entry(run: Run) -> RunEntry:
    settings, backend = run.settings, run.backend
    loaded = {name: sys.modules[name] for name in _REPORTED_PACKAGES if name in sys.modules}
    versions = {name: str(getattr(module, "__version__", "")) for name, module in loaded.items()}
    return RunEntry(
        settings=settings.to_dict(),
        versions={"seqtrain": __version__, "python": platform.python_version(), **versions},
        backend=backend.name,
        world_size=backend.world_size,
        data_fingerprint=run.progress.data_fingerprint,
        num_updates=run.progress.num_updates,
        precision=run.weights.precision.name,
        portable_randomness=run.has_portable_randomness,
        run_id=run.run_id,
    )


def _report_result(run: Run, error: SeqtrainError | None) -> None:
    judged = error is None or isinstance(error, GateError)
    entry = ResultEntry(
        status=0 if error is None else error.exit_status,
        num_updates=run.progress.num_updates,
        verdicts=run.gates.verdicts() if judged else [],
        error=None if error is None else str(error),
    )
    run.reporter.report(entry)
    run.reporter.flush()


def _report_runtime_metrics(run: Run, moment: Moment) -> None:
    if run.settings.metrics_debug and (moment.ends_epoch or moment.finish):
        logger.info("runtime metrics:\n%s", run.backend.debug_report())
