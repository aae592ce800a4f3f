"""The `plot` command."""

from collections.abc import Sequence

from seqtrain.config.compare import PlotSettings
from seqtrain.errors import InputError
from seqtrain.reporting.curves import Curve
from seqtrain.reporting.drawing import draw
from seqtrain.reporting.page import page
from seqtrain.reporting.panels import Panel, panel_of
from seqtrain.reporting.reading import read_curve
from seqtrain.reporting.reports import check_destination, printable
from seqtrain.storage import files

USUAL_METRICS = ("loss", "difference", "lr", "gnorm", "wps", "bleu", "bleu-time")
NEEDS_BLEU = "Train with --eval-bleu."
REMEDIES = {
    "bleu": NEEDS_BLEU,
    "bleu-time": NEEDS_BLEU,
    "difference": "Name two runs or more that have updates in common.",
}


def plot(settings: PlotSettings) -> None:
    check_destination(settings.output)
    curves = [read_curve(run) for run in settings.runs]
    for curve, label in zip(curves, settings.labels or settings.runs, strict=True):
        if not curve.points and not curve.validations:
            raise InputError("this record holds no figures yet.", path=curve.name)
        curve.name = printable(label)
    panels = _panels(settings.metric, curves)
    if settings.picture_format == "html":
        content = page(panels, curves).encode(errors="backslashreplace")
    else:
        content = draw(panels, [curve.name for curve in curves], settings.picture_format)
    files.write_bytes(settings.output, content)
    print(f"wrote {settings.output}")


def _panels(asked: Sequence[str], curves: Sequence[Curve]) -> dict[str, Panel]:
    panels = {metric: panel_of(metric, curves) for metric in asked or USUAL_METRICS}
    drawn = {metric: panel for metric, panel in panels.items() if not panel.is_empty}
    for metric in asked or ["loss"]:
        if metric not in drawn:
            raise InputError(f"no run has figures for --metric {metric}.", REMEDIES.get(metric, ""))
    return drawn
