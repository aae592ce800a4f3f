"""`seqtrain compare` compares two runs or two checkpoints."""

import os
from collections.abc import Sequence

from seqtrain.config.conditions import flag_of
from seqtrain.config.declarations import declarations
from seqtrain.config.metrics import ToleranceOptions
from seqtrain.config.parity import CompareSettings
from seqtrain.errors import GateError, InputError
from seqtrain.metrics.ci_report import Case, Report, check_destinations, conclude
from seqtrain.metrics.curves import read_curve
from seqtrain.metrics.tolerances import COUNTS, RELATIVE, Gap
from seqtrain.parity.comparison import Comparison, compare_curves

# torch.save writes a zip archive, and old versions of it wrote a pickle.
_CHECKPOINT_SIGNATURES = (b"PK\x03\x04", b"\x80\x02")
_HEADING = ("quantity", "verdict", "first difference", "largest gap", "at", "tolerance")


def compare(settings: CompareSettings) -> None:
    names = (settings.a, settings.b)
    check_destinations(settings)
    checkpoints = [name for name in names if _is_checkpoint(name)]
    if len(checkpoints) == 1:
        problem = "this is a checkpoint, and the other is not."
        raise InputError(problem, "Name two runs or two checkpoints.", checkpoints[0])
    if checkpoints:
        for_runs = [tolerance.name for tolerance in declarations(ToleranceOptions)]
        _refuse_flags(settings, [*for_runs, "first_update", "last_update"], "checkpoints")
        from seqtrain.parity.weights import compare_checkpoints  # This imports torch.

        report = compare_checkpoints(settings.a, settings.b, settings.weight_tolerance)
    else:
        _refuse_flags(settings, ["weight_tolerance"], "runs")
        a, b = read_curve(settings.a), read_curve(settings.b)
        first, last = settings.first_update, settings.last_update
        report = _report(compare_curves(a, b, settings, first=first, last=last))
    conclude(report, settings)


def _is_checkpoint(name: str) -> bool:
    if name.endswith(".pt"):
        return True
    if not (os.path.isfile(name) and os.access(name, os.R_OK)):
        return False
    with open(name, "rb") as file:
        return file.read(4).startswith(_CHECKPOINT_SIGNATURES)


def _refuse_flags(settings: CompareSettings, names: Sequence[str], inputs: str) -> None:
    for name in names:
        if getattr(settings, name) is not None:
            raise InputError(f"{flag_of(name)} does not apply to {inputs}.", "Leave it out.")


def _report(comparison: Comparison) -> Report:
    problems = "; ".join(comparison.problems)
    coverage = problems or f"{comparison.updates} updates compared"
    cases = [Case("updates", "failed" if problems else "passed", coverage)]
    rows = []
    for largest in comparison.largest_gaps():
        gaps = (gap for gap in comparison.gaps if gap.quantity == largest.quantity)
        first = next((gap for gap in gaps if not gap.is_within), None)
        message = f"first: {first}\nlargest: {largest}" if first else f"largest gap: {largest}"
        cases.append(Case(largest.quantity, "failed" if first else "passed", message))
        rows.append(_row(first, largest))
    return Report(
        command="compare",
        status=0 if comparison.passed else GateError.exit_status,
        summary=f"{comparison.summary}.",
        cases=cases,
        table=[_HEADING, *rows],
        notes=[
            f"A is {comparison.a.name}, and B is {comparison.b.name}.",
            *comparison.remarks,
            *map(str, comparison.differences),
        ],
        details=comparison.details(),
    )


def _row(first: Gap | None, largest: Gap) -> tuple[str, ...]:
    tolerance = f"{largest.tolerance:g}" + (" relative" if largest.quantity in RELATIVE else "")
    return (
        largest.quantity,
        "differs" if first else "agrees",
        first.place if first else "-",
        f"{largest.size:.3g}",
        largest.place if largest.size else "-",
        "exact" if largest.quantity in COUNTS else tolerance,
    )
