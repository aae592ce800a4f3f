"""A comparison of two curves as a report."""

from typing import Any

from seqtrain.errors import GateError
from seqtrain.reporting.comparison import Comparison
from seqtrain.reporting.curves import QUANTITIES
from seqtrain.reporting.reports import Case, Report
from seqtrain.reporting.tolerances import COUNTS, RELATIVE, Gap

HEADING = ("quantity", "verdict", "first difference", "largest gap", "at", "tolerance")


def report_of(comparison: Comparison) -> Report:
    problems = "; ".join(comparison.problems)
    coverage = problems or f"{comparison.updates} updates compared"
    cases = [Case("updates", "failed" if problems else "passed", coverage)]
    rows = []
    for largest in _largest_gaps(comparison):
        beyond = (g for g in comparison.gaps if g.quantity == largest.quantity and not g.is_within)
        first = next(beyond, None)
        message = f"first: {first}\nlargest: {largest}" if first else f"largest gap: {largest}"
        cases.append(Case(largest.quantity, "failed" if first else "passed", message))
        rows.append(_row(first, largest))
    return Report(
        command="compare",
        status=0 if comparison.passed else GateError.exit_status,
        summary=f"{comparison.summary}.",
        cases=cases,
        table=[HEADING, *rows],
        notes=[
            f"A is {comparison.a.name}, and B is {comparison.b.name}.",
            *comparison.remarks,
            *map(str, comparison.differences),
        ],
        details=details_of(comparison),
    )


def details_of(comparison: Comparison) -> dict[str, Any]:
    first = comparison.first_beyond
    return {
        "updates": comparison.updates,
        "first_differing_update": first[0].update if first else None,
        "first_differences": [vars(gap) for gap in first],
        "largest_gaps": {gap.quantity: vars(gap) for gap in _largest_gaps(comparison)},
        "problems": comparison.problems,
        "differences": [vars(difference) for difference in comparison.differences],
    }


def _largest_gaps(comparison: Comparison) -> list[Gap]:
    quantities = dict.fromkeys([*QUANTITIES, *(gap.quantity for gap in comparison.gaps)])
    return [gap for quantity in quantities if (gap := comparison.largest(quantity))]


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
