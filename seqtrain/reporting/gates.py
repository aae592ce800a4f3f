"""Gates: what a run must achieve to exit 0."""

import logging
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from seqtrain.config.gates import GateOptions
from seqtrain.config.options import flag_of
from seqtrain.errors import GateError
from seqtrain.reporting.entries import (
    Entry,
    EpochEntry,
    Figures,
    RunEntry,
    UpdateEntry,
    ValidEntry,
    Verdict,
)
from seqtrain.reporting.golden import Golden
from seqtrain.reporting.record import strict

logger = logging.getLogger(__name__)


class _Rule(NamedTuple):
    quantity: str
    holds: Callable[[float, float], bool]
    relation: str
    when_absent: str


RULES = {
    "target_train_loss": _Rule("training loss", operator.lt, "below", "no update was made"),
    "target_valid_loss": _Rule("validation loss", operator.lt, "below", "no validation ran"),
    "target_bleu": _Rule("validation BLEU", operator.ge, "at least", "no BLEU was measured"),
    "target_wps": _Rule("speed in tokens a second", operator.ge, "at least", "no update was made"),
    "max_compiles": _Rule(
        "number of compilations", operator.le, "at most", "this run counts no compilations"
    ),
}


class Gates:
    """A reporter that keeps what the gates judge, whether or not they were asked for."""

    def __init__(self, options: GateOptions) -> None:
        self._options = options
        self._golden = None if options.golden is None else Golden(options.golden, options)
        self._values: dict[str, float] = {}
        self._first_subset: str | None = None

    def report(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry) and self._golden:
            self._golden.start(entry)
        elif isinstance(entry, UpdateEntry):
            self._count_compiles(entry.figures)
            self._follow_golden(entry.figures)
        elif isinstance(entry, EpochEntry) and entry.figures.updates:
            self._count_compiles(entry.figures)
            self._values.update(target_train_loss=entry.figures.loss, target_wps=entry.figures.wps)
        elif isinstance(entry, ValidEntry):
            self._note_validation(entry)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def verdicts(self) -> list[Verdict]:
        targets = {gate: getattr(self._options, gate) for gate in RULES}
        verdicts = [
            _judge(gate, target, self._values.get(gate))
            for gate, target in targets.items()
            if target is not None
        ]
        return [*verdicts, self._golden.verdict()] if self._golden else verdicts

    def state(self) -> dict[str, Any]:
        return {"values": strict(self._values), "golden": self._golden and self._golden.state()}

    def restore(self, state: dict[str, Any]) -> None:
        values = state.get("values", {})
        self._values = {gate: float(x) if isinstance(x, str) else x for gate, x in values.items()}
        if self._golden and state.get("golden"):
            self._golden.restore(state["golden"])

    def forget_validation(self) -> None:
        for gate in ("target_valid_loss", "target_bleu"):
            self._values.pop(gate, None)

    def _follow_golden(self, figures: Figures) -> None:
        try:
            if self._golden:
                self._golden.follow(figures)
        except GateError:
            _log(self.verdicts())  # the run ends here, before `require`
            raise

    def _count_compiles(self, figures: Figures) -> None:
        if figures.compiles is not None:  # each start counts from 0; the largest count is judged
            most = self._values.get("max_compiles", 0)
            self._values["max_compiles"] = max(figures.compiles, most)

    def _note_validation(self, entry: ValidEntry) -> None:
        self._first_subset = self._first_subset or entry.subset
        if entry.subset == self._first_subset:
            self._values["target_valid_loss"] = entry.loss
            self._values.pop("target_bleu", None)
            if entry.bleu is not None:
                self._values["target_bleu"] = entry.bleu


def _judge(gate: str, target: float, value: float | None) -> Verdict:
    rule = RULES[gate]
    if value is None:
        explanation = f"nothing to hold to the target {target:g}: {rule.when_absent}"
        return Verdict(gate, target, None, False, explanation)
    passed = math.isfinite(value) and rule.holds(value, target)
    # Rounding must not make a near miss look like a tie.
    shown = f"{value:g}" if f"{value:g}" != f"{target:g}" else repr(value)
    relation = rule.relation if passed else f"not {rule.relation}"
    explanation = f"the {rule.quantity} is {shown}, which is {relation} the target {target:.12g}"
    return Verdict(gate, target, value, passed, explanation)


def _log(verdicts: Sequence[Verdict]) -> None:
    for verdict in verdicts:
        outcome = "passed" if verdict.passed else "FAILED"
        logger.info("gate %s %s: %s", flag_of(verdict.gate), outcome, verdict.explanation)


def require(verdicts: Sequence[Verdict]) -> None:
    """List every verdict, and raise GateError if any gate failed."""
    _log(verdicts)
    if failed := [verdict for verdict in verdicts if not verdict.passed]:
        reasons = "\n".join(f"{flag_of(v.gate)}: {v.explanation}" for v in failed)
        raise GateError(f"{len(failed)} of {len(verdicts)} gates failed.", reasons)
