"""The `compare` command: of two runs, or of two checkpoints."""

import os
from collections.abc import Sequence

from seqtrain.config.metrics import ToleranceOptions
from seqtrain.config.options import declarations, flag_of
from seqtrain.config.parity import CompareSettings
from seqtrain.errors import InputError
from seqtrain.metrics.curves import read_curve
from seqtrain.metrics.record import FILE_NAME
from seqtrain.metrics.reports import check_destinations, conclude
from seqtrain.parity.comparison import compare_curves, report_of

# How torch.save starts a file: as a zip archive, or in old versions as a pickle.
CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80\x02")


def compare(settings: CompareSettings) -> None:
    names = (settings.a, settings.b)
    check_destinations(settings, [*names, *(os.path.join(name, FILE_NAME) for name in names)])
    checkpoints = [name for name in names if _is_checkpoint(name)]
    if len(checkpoints) == 1:
        problem = "this is a checkpoint, and the other is not."
        raise InputError(problem, "Name two runs or two checkpoints.", checkpoints[0])
    if checkpoints:
        for_runs = [tolerance.name for tolerance in declarations(ToleranceOptions)]
        _refuse(settings, [*for_runs, "first_update", "last_update"], "checkpoints")
        from seqtrain.parity.weights import compare_checkpoints  # imports torch

        report = compare_checkpoints(settings.a, settings.b, settings.weight_tolerance)
    else:
        _refuse(settings, ["weight_tolerance"], "runs")
        a, b = read_curve(settings.a), read_curve(settings.b)
        span = {"first": settings.first_update, "last": settings.last_update}
        report = report_of(compare_curves(a, b, settings, **span))
    conclude(report, settings)


def _is_checkpoint(name: str) -> bool:
    if name.endswith(".pt"):
        return True
    if not (os.path.isfile(name) and os.access(name, os.R_OK)):
        return False
    with open(name, "rb") as file:
        return file.read(4).startswith(CHECKPOINT_STARTS)


def _refuse(settings: CompareSettings, names: Sequence[str], inputs: str) -> None:
    for name in names:
        if getattr(settings, name) is not None:
            raise InputError(f"{flag_of(name)} does not apply to {inputs}.", "Leave it out.")
