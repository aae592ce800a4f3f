"""Gates: the targets and the golden curve that a run must meet to exit 0."""

import bisect
import dataclasses
import hashlib
import logging
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from seqtrain.config.metrics import GateOptions, MetricTarget, ToleranceOptions, as_logged, title_of
from seqtrain.errors import GateError, InputError
from seqtrain.metrics.curves import read_curve
from seqtrain.metrics.entries import (
    Entry,
    EpochEntry,
    Reporter,
    RunEntry,
    TrainMetrics,
    UpdateEntry,
    ValidEntry,
    Verdict,
)
from seqtrain.metrics.log import HEADLINE
from seqtrain.metrics.metrics_file import strict
from seqtrain.metrics.points import QUANTITIES, Point, merged
from seqtrain.metrics.tolerances import gaps_between, tolerances_for

logger = logging.getLogger(__name__)


class _Rule(NamedTuple):
    """Says how a gate compares its value with its target, and how its verdict is worded."""

    quantity: str
    is_met: Callable[[float, float], bool]
    relation: str
    when_absent: str


_RULES = {
    "target_train_loss": _Rule("training loss", operator.lt, "below", "no update was made"),
    "target_valid_loss": _Rule("validation loss", operator.lt, "below", "no validation ran"),
    "target_bleu": _Rule("validation BLEU", operator.ge, "at least", "no BLEU was measured"),
    "target_wps": _Rule("speed in tokens a second", operator.ge, "at least", "no update was made"),
    "max_compiles": _Rule(
        "number of compilations", operator.le, "at most", "this run counts no compilations"
    ),
}
_VALID = "valid "
"""Among the gates' values, this prefix marks the name of a validation metric."""


class Gates(Reporter):
    """Tracks the value of every gate, used or not, so that a resumed run can add a gate."""

    def __init__(self, options: GateOptions, judges_best: Callable[[], bool] = bool) -> None:
        """While `judges_best`, only a validation that is the best so far counts."""
        self._options, self._judges_best = options, judges_best
        self._golden = None if options.golden is None else _GoldenGate(options.golden, options)
        self._values: dict[str, float] = {}
        """The keys are the names of the gates' options and of the validation metrics."""
        self._first_subset: str | None = None

    def report(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry) and self._golden:
            self._golden.start(entry)
        elif isinstance(entry, UpdateEntry):
            self._count_compiles(entry.metrics)
            self._compare_with_golden(entry.metrics)
        elif isinstance(entry, EpochEntry) and entry.metrics.updates:
            self._count_compiles(entry.metrics)
            self._values.update(target_train_loss=entry.metrics.loss, target_wps=entry.metrics.wps)
        elif isinstance(entry, ValidEntry):
            self._note_validation(entry)

    def verdicts(self) -> list[Verdict]:
        targets = {gate: getattr(self._options, gate) for gate in _RULES}
        verdicts = [
            _verdict(gate, _RULES[gate], target, self._values.get(gate))
            for gate, target in targets.items()
            if target is not None
        ]
        verdicts += [
            metric_verdict(target, self._values.get(_VALID + target.metric), "validation {}")
            for target in self._options.metric_targets
        ]
        return [*verdicts, self._golden.verdict()] if self._golden else verdicts

    def state(self) -> dict[str, Any]:
        return {"values": strict(self._values), "golden": self._golden and self._golden.state()}

    def restore(self, state: dict[str, Any]) -> None:
        values = state.get("values", {})
        self._values = {gate: float(x) if isinstance(x, str) else x for gate, x in values.items()}
        if self._golden and state.get("golden"):
            self._golden.restore(state["golden"])

    def awaits_validation(self) -> bool:
        """Whether a gate on a validation metric has no value to judge."""
        options = self._options
        needed = [
            gate
            for gate in ("target_valid_loss", "target_bleu")
            if getattr(options, gate) is not None
        ]
        needed += [_VALID + target.metric for target in options.metric_targets]
        return not self._values.keys() >= set(needed)

    def forget_validation(self) -> None:
        validation_keys = ("target_valid_loss", "target_bleu", _VALID)
        self._values = {k: x for k, x in self._values.items() if not k.startswith(validation_keys)}

    def _compare_with_golden(self, metrics: TrainMetrics) -> None:
        try:
            if self._golden:
                self._golden.compare(metrics)
        except GateError:
            _log_verdicts(self.verdicts())  # The run ends here, before `require`.
            raise

    def _count_compiles(self, metrics: TrainMetrics) -> None:
        if metrics.compiles is not None:  # Each start counts from 0. The gate takes the largest.
            most = self._values.get("max_compiles", 0)
            self._values["max_compiles"] = max(metrics.compiles, most)

    def _note_validation(self, entry: ValidEntry) -> None:
        self._first_subset = self._first_subset or entry.subset
        is_best = all(as_logged(name, entry.metrics[name]) == x for name, x in entry.best.items())
        if entry.subset == self._first_subset and (is_best or not self._judges_best()):
            self.forget_validation()
            self._values.update({_VALID + name: x for name, x in entry.metrics.items()})
            self._values["target_valid_loss"] = entry.loss
            if "bleu" in entry.scores:
                self._values["target_bleu"] = entry.scores["bleu"]


def require(verdicts: Sequence[Verdict]) -> None:
    """Log every verdict, and raise GateError if any gate failed."""
    _log_verdicts(verdicts)
    if failed := [verdict for verdict in verdicts if not verdict.passed]:
        reasons = "\n".join(f"{v.flag}: {v.explanation}" for v in failed)
        raise GateError(f"{len(failed)} of {len(verdicts)} gates failed.", reasons)


def metric_verdict(target: MetricTarget, value: float | None, quantity: str) -> Verdict:
    """Judge a metric's value. `quantity` says what was measured, with {} for the metric's title."""
    title = title_of(target.metric)
    test = (operator.ge, "at least") if target.higher_is_better else (operator.le, "at most")
    rule = _Rule(quantity.format(title), *test, f"no {title} was measured")
    return _verdict(f"{target.option} {target.metric}", rule, target.value, value)


def _verdict(gate: str, rule: _Rule, target: float, value: float | None) -> Verdict:
    if value is None:
        explanation = f"nothing to compare with the target {target:g}: {rule.when_absent}"
        return Verdict(gate, target, value=None, passed=False, explanation=explanation)
    passed = math.isfinite(value) and rule.is_met(value, target)
    # Rounding must not make a near miss look like a tie.
    shown = f"{value:g}" if f"{value:g}" != f"{target:g}" else repr(value)
    relation = rule.relation if passed else f"not {rule.relation}"
    explanation = f"the {rule.quantity} is {shown}, which is {relation} the target {target:.12g}"
    return Verdict(gate, target, value, passed, explanation)


def _log_verdicts(verdicts: Sequence[Verdict]) -> None:
    for verdict in verdicts:
        outcome = "passed" if verdict.passed else "FAILED"
        logger.info("gate %s %s: %s", verdict.flag, outcome, verdict.explanation, extra=HEADLINE)


@dataclass
class _GoldenProgress:
    """Checkpoints store these fields under their names."""

    held: int = 0
    """How many of the stored updates the run has matched."""
    largest_loss_gap: float | None = None
    departure: str | None = None
    """A message that describes the first difference."""
    waiting: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """The run's updates so far within a stored point that spans several updates."""


class _GoldenGate:
    """Compares each update with the curve that --golden names."""

    def __init__(self, path: str, options: ToleranceOptions) -> None:
        self._path, self._options = path, options
        self._curve = read_curve(path)
        if not any("loss" in point.values for point in self._curve.points):
            raise InputError("this file holds no loss.", "Name another for --golden.", path)
        self._stored_updates = sum(point.updates for point in self._curve.points)
        self._tolerances = tolerances_for([self._curve.precision], options)
        self._sentence_avg = False
        self._progress = _GoldenProgress()

    def start(self, run: RunEntry) -> None:
        self._tolerances = tolerances_for([self._curve.precision, run.precision], self._options)
        self._sentence_avg = bool(run.settings.get("sentence_avg"))

    def compare(self, update: TrainMetrics) -> None:
        """Raise GateError at the first update that differs, and never again."""
        progress, stored = self._progress, self._stored_at(update.num_updates)
        if stored is None or progress.departure:
            return
        progress.waiting.append((update.num_updates, {k: getattr(update, k) for k in QUANTITIES}))
        if update.num_updates < stored.last:
            return
        points = [Point(n, n, values) for n, values in progress.waiting]
        measured = merged(points, sentence_avg=self._sentence_avg)
        progress.waiting = []
        if measured.first != stored.first:  # This run began inside the stored point.
            return
        gaps = gaps_between(measured, stored, self._tolerances)
        sizes = [gap.size for gap in gaps if gap.quantity == "loss" and math.isfinite(gap.size)]
        progress.largest_loss_gap = max([progress.largest_loss_gap or 0.0, *sizes])
        if too_large := [gap for gap in gaps if not gap.is_within]:
            progress.departure = f"the run left {self._path}: {'; '.join(map(str, too_large))}"
            remedy = f"`seqtrain compare SAVE_DIR {self._path}` shows which settings differ."
            raise GateError(f"{progress.departure}.", remedy)
        progress.held += stored.updates

    def _stored_at(self, update: int) -> Point | None:
        points = self._curve.points
        index = bisect.bisect_left(points, update, key=lambda point: point.last)
        return points[index] if index < len(points) and points[index].first <= update else None

    def verdict(self) -> Verdict:
        progress, stored = self._progress, self._stored_updates
        passed = progress.held == stored and not progress.departure
        explanation = progress.departure or (
            f"the run followed all {stored} updates of {self._path}"
            if passed
            else f"the run made only {progress.held} of the {stored} updates of {self._path}"
        )
        return Verdict("golden", self._path, progress.largest_loss_gap, passed, explanation)

    def state(self) -> dict[str, Any]:
        return {"curve": self._fingerprint, **dataclasses.asdict(self._progress)}

    def restore(self, state: dict[str, Any]) -> None:
        """Restore the progress, unless it was made on another curve or under other tolerances."""
        if state.get("curve") == self._fingerprint:
            self._progress = _GoldenProgress(**{k: v for k, v in state.items() if k != "curve"})

    @cached_property
    def _fingerprint(self) -> str:
        options = self._options
        tolerances = (options.loss_tolerance, options.gnorm_tolerance, options.lr_tolerance)
        points = [(p.last, [p.values.get(key) for key in QUANTITIES]) for p in self._curve.points]
        return hashlib.sha256(repr((tolerances, points)).encode()).hexdigest()
