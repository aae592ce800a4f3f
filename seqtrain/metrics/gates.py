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

from seqtrain.config.metrics import GateOptions, MetricTarget, ToleranceOptions, title_of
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
from seqtrain.metrics.points import QUANTITIES, Point, merged
from seqtrain.metrics.record import strict
from seqtrain.metrics.tolerances import gaps_between, tolerances_for

logger = logging.getLogger(__name__)


class _Rule(NamedTuple):
    """How a gate compares its value with its target, and the words for its verdict."""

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
"""Before the name of a validation metric, among the gates' values."""


class Gates(Reporter):
    """Keeps every gate's value, asked for or not, so that a later start can add a gate."""

    def __init__(self, options: GateOptions) -> None:
        self._options = options
        self._golden = None if options.golden is None else _GoldenGate(options.golden, options)
        self._values: dict[str, float] = {}
        """By the name of the gate's option, or of a validation metric."""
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
        verdicts += map(self._metric_verdict, self._options.metric_targets)
        return [*verdicts, self._golden.verdict()] if self._golden else verdicts

    def state(self) -> dict[str, Any]:
        return {"values": strict(self._values), "golden": self._golden and self._golden.state()}

    def restore(self, state: dict[str, Any]) -> None:
        values = state.get("values", {})
        self._values = {gate: float(x) if isinstance(x, str) else x for gate, x in values.items()}
        if self._golden and state.get("golden"):
            self._golden.restore(state["golden"])

    def forget_validation(self) -> None:
        of_validation = ("target_valid_loss", "target_bleu", _VALID)
        self._values = {k: x for k, x in self._values.items() if not k.startswith(of_validation)}

    def _metric_verdict(self, target: MetricTarget) -> Verdict:
        title = title_of(target.metric)
        test = (operator.ge, "at least") if target.higher_is_better else (operator.le, "at most")
        rule = _Rule(f"validation {title}", *test, f"no {title} was measured")
        value = self._values.get(_VALID + target.metric)
        return _verdict(f"{target.option} {target.metric}", rule, target.value, value)

    def _compare_with_golden(self, metrics: TrainMetrics) -> None:
        try:
            if self._golden:
                self._golden.compare(metrics)
        except GateError:
            _log_verdicts(self.verdicts())  # the run ends here, before `require`
            raise

    def _count_compiles(self, metrics: TrainMetrics) -> None:
        if metrics.compiles is not None:  # each start counts from 0; the gate takes the largest
            most = self._values.get("max_compiles", 0)
            self._values["max_compiles"] = max(metrics.compiles, most)

    def _note_validation(self, entry: ValidEntry) -> None:
        self._first_subset = self._first_subset or entry.subset
        if entry.subset == self._first_subset:
            self.forget_validation()
            self._values.update({_VALID + name: x for name, x in entry.metrics.items()})
            self._values["target_valid_loss"] = entry.loss
            if "bleu" in entry.scores:
                self._values["target_bleu"] = entry.scores["bleu"]


def require(verdicts: Sequence[Verdict]) -> None:
    """List every verdict, and raise GateError if any gate failed."""
    _log_verdicts(verdicts)
    if failed := [verdict for verdict in verdicts if not verdict.passed]:
        reasons = "\n".join(f"{v.flag}: {v.explanation}" for v in failed)
        raise GateError(f"{len(failed)} of {len(verdicts)} gates failed.", reasons)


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
        logger.info("gate %s %s: %s", verdict.flag, outcome, verdict.explanation)


@dataclass
class _GoldenProgress:
    """Checkpoints store these under their names."""

    held: int = 0
    """How many of the stored updates the run has matched."""
    largest_loss_gap: float | None = None
    departure: str | None = None
    """The first difference, as a message."""
    waiting: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """The updates so far of a stored point that spans several."""


class _GoldenGate:
    """--golden: compares each update with a stored curve."""

    def __init__(self, path: str, options: ToleranceOptions) -> None:
        self._path, self._options = path, options
        self._curve = read_curve(path)
        if not any("loss" in point.values for point in self._curve.points):
            raise InputError("this record holds no loss.", "Name another for --golden.", path)
        self._stored_updates = sum(point.updates for point in self._curve.points)
        self._tolerances = tolerances_for([self._curve.precision], options)
        self._sentence_avg = False
        self._progress = _GoldenProgress()

    def start(self, run: RunEntry) -> None:
        self._tolerances = tolerances_for([self._curve.precision, run.precision], self._options)
        self._sentence_avg = bool(run.settings.get("sentence_avg"))

    def compare(self, update: TrainMetrics) -> None:
        """Raises GateError, once, at the first update that differs."""
        progress, stored = self._progress, self._stored_at(update.num_updates)
        if stored is None or progress.departure:
            return
        progress.waiting.append((update.num_updates, {k: getattr(update, k) for k in QUANTITIES}))
        if update.num_updates < stored.last:
            return
        points = [Point(n, n, values) for n, values in progress.waiting]
        own = merged(points, sentence_avg=self._sentence_avg)
        progress.waiting = []
        if own.first != stored.first:  # this run began inside the stored point
            return
        gaps = gaps_between(own, stored, self._tolerances)
        sizes = [gap.size for gap in gaps if gap.quantity == "loss" and math.isfinite(gap.size)]
        progress.largest_loss_gap = max([progress.largest_loss_gap or 0.0, *sizes])
        if beyond := [gap for gap in gaps if not gap.is_within]:
            progress.departure = f"the run left {self._path}: {'; '.join(map(str, beyond))}"
            remedy = f"`seqtrain compare SAVE_DIR {self._path}` shows which settings differ."
            raise GateError(f"{progress.departure}.", remedy)
        progress.held += stored.updates

    def _stored_at(self, update: int) -> Point | None:
        points = self._curve.points
        place = bisect.bisect_left(points, update, key=lambda point: point.last)
        return points[place] if place < len(points) and points[place].first <= update else None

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
        return {"curve": self._identity, **dataclasses.asdict(self._progress)}

    def restore(self, state: dict[str, Any]) -> None:
        """Progress on another curve, or under other tolerances, is dropped."""
        if state.get("curve") == self._identity:
            self._progress = _GoldenProgress(**{k: v for k, v in state.items() if k != "curve"})

    @cached_property
    def _identity(self) -> str:
        options = self._options
        chosen = (options.loss_tolerance, options.gnorm_tolerance, options.lr_tolerance)
        points = [(p.last, [p.values.get(key) for key in QUANTITIES]) for p in self._curve.points]
        return hashlib.sha256(repr((chosen, points)).encode()).hexdigest()
