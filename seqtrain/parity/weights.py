"""Compares two checkpoints, and ranks their tensors by how much they differ."""

import math
from dataclasses import dataclass

from torch import Tensor

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.config.optim import PrecisionOptions
from seqtrain.errors import GateError
from seqtrain.metrics.ci_report import Case, Report
from seqtrain.metrics.tolerances import defaults_for
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.model.state import is_marker
from seqtrain.parity.comparison import differences_between
from seqtrain.parity.layers import KEY_BIAS
from seqtrain.urls import redact

_ROWS_SHOWN = 15


@dataclass(frozen=True)
class _TensorGap:
    name: str
    relative: float
    """The norm of the difference, divided by the larger norm. A problem makes it infinite."""
    largest: float
    problem: str = ""


def compare_checkpoints(path_a: str, path_b: str, tolerance: float | None) -> Report:
    a, b = load_checkpoint(path_a), load_checkpoint(path_b)
    if tolerance is None:
        tolerance = defaults_for([_precision(a), _precision(b)]).weights
    names = [name for name in a.model | b.model if not is_marker(name)]
    gaps = [_gap(name, a.model.get(name), b.model.get(name)) for name in names]
    gaps.sort(key=lambda gap: (not _can_fail(gap), -gap.relative))
    failures = [gap for gap in gaps if _can_fail(gap) and (gap.problem or gap.relative > tolerance)]
    summary = (
        f"{len(failures)} of {len(gaps)} tensors differ by more than {tolerance:g} of their norm"
    )
    if failures:
        summary += f"; most of all {failures[0].name}"
    rows = [
        (gap.name, f"{gap.relative:.2g}", f"{gap.largest:.2g}", _verdict(gap, tolerance))
        for gap in gaps[:_ROWS_SHOWN]
    ]
    differences = differences_between(_as_run_line(a), _as_run_line(b))
    passed = bool(gaps) and not failures
    return Report(
        command="compare",
        status=0 if passed else GateError.exit_status,
        summary=f"{summary}.",
        cases=[Case("weights", "passed" if passed else "failed", summary)],
        table=[("tensor", "relative gap", "largest gap", "verdict"), *rows],
        notes=[f"A is {path_a}, and B is {path_b}.", *map(str, differences)],
        details={
            "tolerance": tolerance,
            "tensors": [vars(gap) for gap in gaps],
            "differences": [vars(difference) for difference in differences],
        },
    )


def _gap(name: str, a: Tensor | None, b: Tensor | None) -> _TensorGap:
    if a is None or b is None:
        return _TensorGap(name, math.inf, math.inf, f"only in {'B' if a is None else 'A'}")
    if a.shape != b.shape:
        return _TensorGap(name, math.inf, math.inf, f"{list(a.shape)} against {list(b.shape)}")
    a, b = a.double(), b.double()
    if not (a.isfinite().all() and b.isfinite().all()):
        return _TensorGap(name, math.inf, math.inf, "not finite")
    if a.equal(b):
        return _TensorGap(name, 0.0, 0.0)
    difference = a - b
    relative = difference.norm() / max(a.norm(), b.norm())
    return _TensorGap(name, float(relative), float(difference.abs().max()))


def _can_fail(gap: _TensorGap) -> bool:
    return bool(gap.problem) or not gap.name.endswith(KEY_BIAS)


def _verdict(gap: _TensorGap, tolerance: float) -> str:
    if not _can_fail(gap):
        return "has no effect"
    return gap.problem or ("differs" if gap.relative > tolerance else "agrees")


def _precision(checkpoint: Checkpoint) -> str:
    requested = PrecisionOptions.from_dict(checkpoint.settings).requested_format
    return "bf16" if requested == "auto" else requested


def _as_run_line(checkpoint: Checkpoint) -> dict[str, object]:
    return {
        "settings": redact(checkpoint.settings),
        "updates made": checkpoint.progress.num_updates,
        "data_fingerprint": checkpoint.progress.data_fingerprint or None,
    }
