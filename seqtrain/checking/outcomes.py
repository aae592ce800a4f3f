"""What became of each set-up of a check, as one report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from seqtrain.checking.job import Job
from seqtrain.config.check import Setup
from seqtrain.errors import GateError
from seqtrain.reporting.comparison import Comparison
from seqtrain.reporting.comparison_report import details_of
from seqtrain.reporting.layers import Finding
from seqtrain.reporting.reports import Case, Outcome, Report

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
