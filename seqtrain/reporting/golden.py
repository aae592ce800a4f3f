"""Holds a run, as it goes, to a stored curve."""

import dataclasses
import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

from seqtrain.config.gates import ToleranceOptions
from seqtrain.errors import GateError, InputError
from seqtrain.reporting.curves import QUANTITIES, Point, merged
from seqtrain.reporting.entries import Figures, RunEntry, Verdict
from seqtrain.reporting.reading import read_curve
from seqtrain.reporting.tolerances import gaps_between, tolerances_for


@dataclass
class _Progress:
    held: int = 0
    """How many of the stored updates the run has matched."""
    largest_loss_gap: float | None = None
    departure: str | None = None
    waiting: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """The updates so far of a stored point that spans several."""


class Golden:
    def __init__(self, path: str, options: ToleranceOptions) -> None:
        self._path, self._options = path, options
        self._curve = read_curve(path)
        if not any("loss" in point.values for point in self._curve.points):
            raise InputError("this record holds no loss.", "Name another for --golden.", path)
        self._stored = {n: p for p in self._curve.points for n in range(p.first, p.last + 1)}
        self._tolerances = tolerances_for([self._curve.precision], options)
        self._sentence_avg = False
        self._progress = _Progress()

    def start(self, run: RunEntry) -> None:
        self._tolerances = tolerances_for([self._curve.precision, run.precision], self._options)
        self._sentence_avg = bool(run.settings.get("sentence_avg"))

    def follow(self, update: Figures) -> None:
        """Raises GateError, once, at the first update that leaves the curve."""
        progress, stored = self._progress, self._stored.get(update.num_updates)
        if stored is None or progress.departure:
            return
        progress.waiting.append((update.num_updates, {k: getattr(update, k) for k in QUANTITIES}))
        if update.num_updates < stored.last:
            return
        own = merged([Point(n, n, values) for n, values in progress.waiting], self._sentence_avg)
        progress.waiting = []
        if own.first != stored.first:
            return
        gaps = gaps_between(own, stored, self._tolerances)
        sizes = [gap.size for gap in gaps if gap.quantity == "loss" and math.isfinite(gap.size)]
        progress.largest_loss_gap = max([progress.largest_loss_gap or 0.0, *sizes])
        if beyond := [gap for gap in gaps if not gap.is_within]:
            progress.departure = f"the run left {self._path}: {'; '.join(map(str, beyond))}"
            remedy = f"`seqtrain compare SAVE_DIR {self._path}` shows which settings differ."
            raise GateError(f"{progress.departure}.", remedy)
        progress.held += stored.updates

    def verdict(self) -> Verdict:
        progress, stored = self._progress, len(self._stored)
        passed = progress.held == stored and not progress.departure
        explanation = progress.departure or (
            f"the run followed all {stored} updates of {self._path}"
            if passed
            else f"the run made only {progress.held} of the {stored} updates of {self._path}"
        )
        return Verdict("golden", self._path, progress.largest_loss_gap, passed, explanation)

    def state(self) -> dict[str, Any]:
        return {"curve": self._identity(), **dataclasses.asdict(self._progress)}

    def restore(self, state: dict[str, Any]) -> None:
        """What was held to another curve, or more loosely, counts for nothing."""
        if state.get("curve") == self._identity():
            self._progress = _Progress(**{k: v for k, v in state.items() if k != "curve"})

    def _identity(self) -> str:
        options = self._options
        chosen = (options.loss_tolerance, options.gnorm_tolerance, options.lr_tolerance)
        points = [(p.last, [p.values.get(key) for key in QUANTITIES]) for p in self._curve.points]
        return hashlib.sha256(repr((chosen, points)).encode()).hexdigest()
