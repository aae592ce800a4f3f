"""Lays an evaluation out as tables, for the terminal, the CI reports and the page."""

from dataclasses import asdict
from typing import Any

from seqtrain.config.metrics import VALIDATION_METRICS, title_of
from seqtrain.decode.significance import Estimate
from seqtrain.errors import GateError
from seqtrain.evaluation.comparison import Comparison, ModelResult
from seqtrain.evaluation.noise import Ranking
from seqtrain.metrics.ci_report import Case, Report, Table
from seqtrain.text.faults import FAULTS


def make_report(
    comparisons: list[Comparison], rankings: list[Ranking], gates: list[Case]
) -> Report:
    tables = [table for each in comparisons for table in tables_of(each)]
    tables += map(_ranking_table, rankings)
    if gates:
        tables.append(
            [("gate", "verdict", "detail"), *((g.name, g.outcome, g.message) for g in gates)]
        )
    failed = sum(gate.outcome == "failed" for gate in gates)
    summary = _done(comparisons, rankings, gates)
    if failed:
        summary = f"{failed} of {len(gates)} gates failed."
    signatures = (
        f"{estimate.score.name}|{estimate.score.signature}"
        for each in comparisons
        for estimate in each.models[0].scores.values()
    )
    return Report(
        command="evaluate",
        status=GateError.exit_status if failed else 0,
        summary=summary,
        cases=[Case("evaluation", "passed", "all the text was scored"), *gates],
        table=tables[0],
        more_tables=tables[1:],
        notes=list(dict.fromkeys(signatures)),
        details={
            "tests": [
                asdict(each) | {"models": list(map(_fields, each.models))} for each in comparisons
            ],
            "rankings": list(map(asdict, rankings)),
        },
    )


def _done(comparisons: list[Comparison], rankings: list[Ranking], gates: list[Case]) -> str:
    counts = {
        "Scored {:,} sentence(s).": sum(each.sentences for each in comparisons),
        "Ranked {:,} pair(s).": sum(each.pairs for each in rankings),
        "Passed {} gate(s).": len(gates),
    }
    return " ".join(text.format(count) for text, count in counts.items() if count)


def tables_of(comparison: Comparison) -> list[Table]:
    """Return the scores, the faults and the scores by length, each with a column for each model."""
    models = comparison.models
    names = [result.model for result in models]
    scores = [[f"{comparison.text} ({comparison.direction})", *names, "copied source"]]
    for metric, copy_score in comparison.copy_scores.items():
        estimates = [result.scores[metric] for result in models]
        cells = (f"{estimate.score.value:.2f} ± {estimate.ci95:.2f}" for estimate in estimates)
        scores.append([title_of(metric), *cells, f"{copy_score:.2f}"])
        if len(models) > 1:
            scores.append(["  difference", *(_difference(metric, e) for e in estimates), ""])
    faults = [[f"faults in {comparison.sentences:,} sentences", *names]]
    faults += [
        [name.replace("_", " "), *(f"{r.faults[name]:,}" for r in models)] for name in FAULTS
    ]
    titles = " / ".join(map(title_of, comparison.copy_scores))
    lengths = [[f"{titles} by length", "sentences", *names]]
    for groups in zip(*(result.by_length for result in models), strict=True):
        cells = (" / ".join(f"{x:.1f}" for x in group.scores.values()) for group in groups)
        lengths.append([f"{groups[0].tokens} tokens", f"{groups[0].sentences:,}", *cells])
    return [scores, faults, lengths]


def _difference(metric: str, estimate: Estimate) -> str:
    if estimate.p_value is None:
        return "baseline"
    is_better = (estimate.gain > 0) == VALIDATION_METRICS[metric].higher_is_better
    verdict = ("better" if is_better else "worse") if estimate.is_significant else "not significant"
    return f"{estimate.difference}, {verdict}"


def _ranking_table(ranking: Ranking) -> Table:
    title = (
        f"the worst of {ranking.pairs:,} pairs in {ranking.text} ({ranking.direction}), whose "
        f"mean loss is {ranking.mean_loss:.2f}"
    )
    rows = [("loss", title)]
    for pair in ranking.worst:
        rows += [(f"{pair.loss:.2f}", f"{pair.file}, line {pair.line}")]
        rows += [("", f"source: {pair.source}"), ("", f"target: {pair.target}")]
    return rows


def _fields(result: ModelResult) -> dict[str, Any]:
    """Give the scores the keys that `score --json` has."""
    scores = {
        metric: {
            "score": estimate.score.value,
            "signature": estimate.score.signature,
            "ci95": estimate.ci95,
            "p_value": estimate.p_value,
        }
        for metric, estimate in result.scores.items()
    }
    return asdict(result) | {"scores": scores}
