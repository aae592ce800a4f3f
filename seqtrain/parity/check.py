"""`seqtrain check` runs one job under several set-ups, and compares each with the first."""

import itertools
import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from seqtrain.config.conditions import flag_of
from seqtrain.config.parity import CheckSettings, Setup
from seqtrain.errors import GateError, InputError
from seqtrain.io.outputs import temporary_directory
from seqtrain.metrics.ci_report import Case, Outcome, Report, check_destinations, conclude
from seqtrain.metrics.log import logging_to
from seqtrain.metrics.points import QUANTITIES
from seqtrain.parity import layers
from seqtrain.parity.comparison import Comparison, compare_curves
from seqtrain.parity.job import Job
from seqtrain.parity.layers import LayerGap
from seqtrain.parity.runs import CannotRun, Crashed, FairseqRun, Refused, SeqtrainRun, require_tools
from seqtrain.urls import redact

logger = logging.getLogger(__name__)

_DROPOUTS = (
    "dropout",
    "attention_dropout",
    "activation_dropout",
    "encoder_layerdrop",
    "decoder_layerdrop",
)
_HEADING = (
    "set-up",
    "verdict",
    "updates",
    "loss gap",
    "gnorm gap",
    "first difference",
    "first layer",
)


def check(settings: CheckSettings, train_args: Sequence[str]) -> None:
    job = Job.across(settings.setups, train_args)
    check_destinations(settings)
    with logging_to(sys.stderr), _empty_folder(settings.save_dir) as folder:
        checker = _Checker(settings, job, folder)
        results = [checker.check_setup(n, setup) for n, setup in enumerate(settings.setups, 1)]
    conclude(_report(results, job, folder if settings.save_dir else None), settings)


@contextmanager
def _empty_folder(save_dir: str | None) -> Iterator[Path]:
    """Make a new folder, so that no set-up resumes from an earlier check's checkpoints."""
    if save_dir is None:
        with temporary_directory() as temporary:
            yield temporary
        return
    names = (Path(save_dir, f"check-{number}") for number in itertools.count(1))
    folder = next(name for name in names if not name.exists())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        problem = f"cannot make a folder here: {error.strerror}."
        raise InputError(problem, "Choose another --save-dir.", save_dir) from None
    yield folder


@dataclass
class _SetupResult:
    setup: Setup
    verdict: Literal["reference", "agrees", "differs", "crashed", "cannot run"] = "reference"
    reason: str = "the others are compared with this one"
    updates: int | None = None
    comparison: Comparison | None = None
    layer: LayerGap | None = None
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


class _Checker:
    """Runs the set-ups in turn, and finds the first layer at which one differs."""

    def __init__(self, settings: CheckSettings, job: Job, folder: Path) -> None:
        self._settings, self._job, self._folder = settings, job, folder
        self._reference: SeqtrainRun | None = None
        """The first set-up that ran."""
        self._midway = max(job.settings.max_update // 2, 1)

    def check_setup(self, number: int, setup: Setup) -> _SetupResult:
        logger.info("set-up %d of %d: %s", number, len(self._settings.setups), setup.name)
        folder = self._folder / f"{number}-{re.sub(r'[^a-zA-Z0-9]+', '-', redact(setup.name))[:40]}"
        result, started = _SetupResult(setup), time.monotonic()
        try:
            require_tools(setup)
            self._run(result, folder)
        except CannotRun as error:
            is_required_native = setup.device in ("cpu", "cuda") and not setup.optional
            if isinstance(error, Refused) and number == 1 and is_required_native:
                raise InputError(error.problem) from None  # The job itself is wrong.
            result.verdict, result.reason = "cannot run", error.problem
        except Crashed as error:
            result.verdict, result.reason = "crashed", error.problem
        result.seconds = time.monotonic() - started
        return result

    def _run(self, result: _SetupResult, folder: Path) -> None:
        setup, reference = result.setup, self._reference
        if setup.device == "fairseq":
            reference = self._reference_without_dropout()
            self._compare(result, reference, FairseqRun(reference, setup, folder))
            return
        run = SeqtrainRun(self._job, setup, folder, self._midway)
        if reference is not None:
            self._compare(result, reference, run)
            return
        result.updates = run.curve().end
        self._reference = run
        if not setup.resume:  # Otherwise the others must stop at the same update as this one.
            self._midway = max(result.updates // 2, 1)

    def _reference_without_dropout(self) -> SeqtrainRun:
        """fairseq draws different dropout masks, so it is compared with a run without dropout."""
        reference = self._reference
        if reference is None:
            raise CannotRun("no set-up before it ran, so there are no weights to start from")
        if not any(reference.curve().settings[name] for name in _DROPOUTS):
            return reference
        job = self._job.with_flags(*(f"{flag_of(name)}=0" for name in _DROPOUTS))
        return SeqtrainRun(job, reference.setup, reference.folder / "without-dropout", self._midway)

    def _compare(
        self, result: _SetupResult, reference: SeqtrainRun, run: SeqtrainRun | FairseqRun
    ) -> None:
        curve = run.curve()
        comparison = result.comparison = compare_curves(reference.curve(), curve, self._settings)
        result.updates = curve.end
        result.verdict = "agrees" if comparison.passed else "differs"
        result.reason = comparison.summary
        first = next(iter(comparison.first_failures), None)
        if first is None or first.quantity not in QUANTITIES:  # Validation cannot be probed.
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


def _report(results: Sequence[_SetupResult], job: Job, folder: Path | None) -> Report:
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
        notes.append(f"Every set-up takes the batches of {job.workers} workers in each update.")
    if any(r.setup.device == "fairseq" and r.comparison for r in results):
        notes.append("fairseq and its reference ran without dropout.")
    if folder is not None:
        notes.append(f"The logs and metrics files are in {folder}.")
    return Report(
        command="check",
        status=GateError.exit_status if failed or not ran else 0,
        summary=summary,
        cases=cases,
        table=[_HEADING, *map(_row, results)],
        notes=notes,
        details={"setups": list(map(_details, results))},
    )


def _row(result: _SetupResult) -> tuple[str, ...]:
    comparison, layer = result.comparison, result.layer
    gaps = [comparison.largest(quantity) if comparison else None for quantity in ("loss", "gnorm")]
    first = comparison.first_failures if comparison else []
    return (
        result.setup.name,
        "skipped" if result.outcome == "skipped" else result.verdict,
        "-" if result.updates is None else str(result.updates),
        *(f"{gap.size:.2g}" if gap else "-" for gap in gaps),
        f"{first[0].quantity} at {first[0].place}" if first else "-",
        f"{layer.name} ({layer.kind})" if layer else "-",
    )


def _details(result: _SetupResult) -> dict[str, Any]:
    return {
        "name": result.setup.name,
        "verdict": result.verdict,
        "optional": result.setup.optional,
        "first_layer": result.layer and vars(result.layer),
        "diagnosis": result.diagnosis,
        "comparison": result.comparison and result.comparison.details(),
    }
