"""The `check` command: one job under several set-ups, each held against the first."""

import itertools
import logging
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from seqtrain.checking.job import Job
from seqtrain.checking.outcomes import Result, report_of
from seqtrain.checking.processes import CannotRun, Crashed, Refused, require_tools
from seqtrain.checking.runs import FairseqRun, OwnRun, Run
from seqtrain.config.check import CheckSettings, Setup
from seqtrain.config.options import flag_of
from seqtrain.errors import InputError
from seqtrain.reporting import layers
from seqtrain.reporting.comparison import compare_curves
from seqtrain.reporting.curves import QUANTITIES
from seqtrain.reporting.log import logging_to
from seqtrain.reporting.reports import check_destinations, conclude

logger = logging.getLogger(__name__)

DROPOUTS = ("dropout", "attention_dropout", "activation_dropout")


def check(settings: CheckSettings, training_words: Sequence[str]) -> None:
    job = Job.across(settings.setups, training_words)
    check_destinations(settings)
    with logging_to(sys.stderr), _workplace(settings.save_dir) as folder:
        checker = _Checker(settings, job, folder)
        results = [checker.judge(number, setup) for number, setup in enumerate(settings.setups, 1)]
    conclude(report_of(results, job, folder if settings.save_dir else None), settings)


class _Checker:
    def __init__(self, settings: CheckSettings, job: Job, folder: Path) -> None:
        self._settings, self._job, self._folder = settings, job, folder
        self._reference: OwnRun | None = None
        """The first set-up that ran."""
        self._midway = max(job.settings.max_update // 2, 1)

    def judge(self, number: int, setup: Setup) -> Result:
        logger.info("set-up %d of %d: %s", number, len(self._settings.setups), setup.name)
        folder = self._folder / f"{number}-{re.sub(r'[^a-zA-Z0-9]+', '-', setup.name)[:40]}"
        result, began = Result(setup), time.monotonic()
        try:
            require_tools(setup)
            self._run(result, folder)
        except CannotRun as error:
            is_plain = setup.device in ("cpu", "cuda") and not setup.optional
            if isinstance(error, Refused) and number == 1 and is_plain:
                raise InputError(error.problem) from None  # the job itself is at fault
            result.verdict, result.reason = "cannot run", error.problem
        except Crashed as error:
            result.verdict, result.reason = "crashed", error.problem
        result.seconds = time.monotonic() - began
        return result

    def _run(self, result: Result, folder: Path) -> None:
        setup, reference = result.setup, self._reference
        if setup.device == "fairseq":
            reference = self._reference_without_dropout()
            self._compare(result, reference, FairseqRun(reference, setup, folder))
            return
        run = OwnRun(self._job, setup, folder, self._midway)
        if reference is not None:
            self._compare(result, reference, run)
            return
        result.updates = run.curve().end
        self._reference = run
        if not setup.resume:  # else the others stop where it did
            self._midway = max(result.updates // 2, 1)

    def _reference_without_dropout(self) -> OwnRun:
        """fairseq draws other masks, so it gets a reference of its own."""
        reference = self._reference
        if reference is None:
            raise CannotRun("no set-up before it ran, so there are no weights to start from")
        if not any(reference.curve().settings[name] for name in DROPOUTS):
            return reference
        job = self._job.with_flags(*(f"{flag_of(name)}=0" for name in DROPOUTS))
        return OwnRun(job, reference.setup, reference.folder / "without-dropout", self._midway)

    def _compare(self, result: Result, reference: Run, run: Run) -> None:
        curve = run.curve()
        comparison = result.comparison = compare_curves(reference.curve(), curve, self._settings)
        result.updates = curve.end
        result.verdict = "agrees" if comparison.passed else "differs"
        result.reason = comparison.summary
        first = next(iter(comparison.first_beyond), None)
        if first is None or first.quantity not in QUANTITIES:  # a validation has no probe
            return
        logger.info("%s differs; running update %d again", result.setup.name, first.update)
        try:
            ours, theirs = reference.summaries(first.update), run.summaries(first.update)
        except (InputError, Crashed) as error:
            result.diagnosis = f"running update {first.update} again failed: {error}"
            return
        tolerance = comparison.tolerances.layers
        result.layer = layers.first_layer(ours, theirs, tolerance)
        result.diagnosis = f"in update {first.update}, {layers.explain(ours, theirs, tolerance)}"


@contextmanager
def _workplace(save_dir: str | None) -> Iterator[Path]:
    """Always an empty folder: a set-up must not resume what an earlier check left."""
    if save_dir is None:
        with tempfile.TemporaryDirectory(prefix="seqtrain-check-") as temporary:
            yield Path(temporary)
        return
    names = (Path(save_dir, f"check-{number}") for number in itertools.count(1))
    folder = next(name for name in names if not name.exists())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        problem = f"cannot make a folder here: {error.strerror}."
        raise InputError(problem, "Choose another --save-dir.", save_dir) from None
    yield folder
