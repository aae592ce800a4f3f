"""Judges the scores and the counts of faults against the --target flags."""

from collections.abc import Iterator

from seqtrain.config.evaluate import EvaluateSettings
from seqtrain.config.metrics import SCORES
from seqtrain.errors import InputError
from seqtrain.evaluation.comparison import Comparison
from seqtrain.metrics.ci_report import Case
from seqtrain.metrics.gates import metric_verdict
from seqtrain.text.faults import FAULTS


def check_targets(settings: EvaluateSettings) -> None:
    for target in settings.targets:
        if target.metric not in {*SCORES, *FAULTS}:
            remedy = f"Choose among {', '.join([*SCORES, *FAULTS])}."
            raise InputError(f"evaluate does not measure {target.metric!r}.", remedy)
        if target.metric in FAULTS and target.higher_is_better:
            problem = f"--target-at-least would let more {target.metric} pass."
            raise InputError(problem, "Use --target-at-most.")


def judge(comparison: Comparison, settings: EvaluateSettings) -> Iterator[Case]:
    """The baseline is spared, so that a poor old model cannot fail the new one's job."""
    for result in comparison.models[1:] or comparison.models:
        scores = {name: estimate.score.value for name, estimate in result.scores.items()}
        for target in settings.targets:
            quantity = "number of {}" if target.metric in FAULTS else "{}"
            verdict = metric_verdict(target, {**scores, **result.faults}[target.metric], quantity)
            name = (
                f"{target.metric} of {result.model} on {comparison.text} ({comparison.direction})"
            )
            yield Case(name, "passed" if verdict.passed else "failed", verdict.explanation)
