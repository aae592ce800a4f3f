"""The `check` command: one job under several set-ups, each compared with the first."""

import itertools
import logging
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from seqtrain.config.options import flag_of
from seqtrain.config.parity import CheckSettings, Setup
from seqtrain.errors import GateError, InputError
from seqtrain.metrics.curves import QUANTITIES
from seqtrain.metrics.log import logging_to
from seqtrain.metrics.reports import Case, Outcome, Report, check_destinations, conclude
from seqtrain.parity import layers
from seqtrain.parity.comparison import Comparison, compare_curves, details_of
from seqtrain.parity.job import Job
from seqtrain.parity.layers import Finding
from seqtrain.parity.runs import CannotRun, Crashed, FairseqRun, OwnRun, Refused, Run, require_tools

logger = logging.getLogger(__name__)

HEADING = (
    "set-up",
    "verdict",
    "updates",
    "loss gap",
    "gnorm gap",
    "first difference",
    "first layer",
)


@dataclass
class Result:
    setup: Setup
    verdict: Literal["reference", "agrees", "differs", "crashed", "cannot run"] = "reference"
    reason: str = "the others are held against this one"
    updates: int | None = None
    comparison: Comparison | None = None
    layer: Finding | None = None
    diagnosis: str = ""
    seconds: float = 0.0

    @property
    def outcome(self) -> Outcome:
        if self.verdict == "cannot run":
            return "skipped" if self.setup.optional else "error"
        if self.verdict == "crashed":
            return "error"
        return "failed" if self.verdict == "differs" else "passed"

    @property
    def message(self) -> str:
        return "; ".join(filter(None, [self.reason.rstrip("."), self.diagnosis]))


def report_of(results: Sequence[Result], job: Job, folder: Path | None) -> Report:
    ran = [result for result in results if result.outcome != "skipped"]
    failed = [result.setup.name for result in ran if result.outcome != "passed"]
    cases = [Case(r.setup.name, r.outcome, r.message, r.seconds) for r in results]
    if failed:
        summary = f"{len(failed)} of {len(results)} set-ups failed: {', '.join(failed)}."
    elif not ran:
        summary = "no set-up could run."
        cases.append(Case("set-ups", "error", summary))
    elif len(ran) == 1:
        summary = "the optional set-ups cannot run here, so nothing was compared."
    else:
        summary = f"{len(ran)} set-ups agree."
    notes = [f"{r.setup.name}: {r.message}." for r in results if r.outcome != "passed"]
    if job.workers > 1:
        notes.append(f"Each update takes {job.workers} times the batches that one worker's would.")
    if any(r.setup.device == "fairseq" and r.comparison for r in results):
        notes.append("fairseq and its reference ran without dropout.")
    if folder is not None:
        notes.append(f"Logs and records are in {folder}.")
    return Report(
        command="check",
        status=GateError.exit_status if failed or not ran else 0,
        summary=summary,
        cases=cases,
        table=[HEADING, *map(_row, results)],
        notes=notes,
        details={"setups": list(map(_details, results))},
    )


def _row(result: Result) -> tuple[str, ...]:
    comparison, layer = result.comparison, result.layer
    gaps = [comparison.largest(quantity) if comparison else None for quantity in ("loss", "gnorm")]
    first = comparison.first_beyond if comparison else []
    return (
        result.setup.name,
        "skipped" if result.outcome == "skipped" else result.verdict,
        "-" if result.updates is None else str(result.updates),
        *(f"{gap.size:.2g}" if gap else "-" for gap in gaps),
        f"{first[0].quantity} at {first[0].place}" if first else "-",
        f"{layer.name} ({layer.kind})" if layer else "-",
    )


def _details(result: Result) -> dict[str, Any]:
    return {
        "name": result.setup.name,
        "verdict": result.verdict,
        "optional": result.setup.optional,
        "first_layer": result.layer and vars(result.layer),
        "diagnosis": result.diagnosis,
        "comparison": result.comparison and details_of(result.comparison),
    }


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
