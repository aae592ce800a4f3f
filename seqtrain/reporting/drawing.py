"""Draws panels with matplotlib."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from seqtrain.errors import import_extra
from seqtrain.reporting.panels import Panel

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# Equal runs lie on top of each other; dashes let the lower one show.
DASHES = ("solid", "dashed", "dashdot", "dotted")
PANEL_INCHES = (5.6, 3.3)
STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "grid.color": "#e6e6e6",
    "svg.fonttype": "none",
}


def colour_of(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def draw(panels: Mapping[str, Panel], legend: Sequence[str], picture_format: str) -> bytes:
    """The panels, by metric, in two columns, under a legend of the runs' names if one is given."""
    matplotlib = import_extra("matplotlib", "`seqtrain plot`")
    figures = import_extra("matplotlib.figure", "`seqtrain plot`")
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        size = (PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows + 0.25 * len(legend))
        figure = figures.Figure(figsize=size, layout="constrained")
        for place, (metric, panel) in enumerate(panels.items(), start=1):
            handles = _draw_panel(figure.add_subplot(rows, columns, place), metric, panel)
        if legend:
            box = figure.legend(handles, legend, loc="outside upper left", frameon=False)
            for text in box.get_texts():
                text.set_parse_math(False)
        picture = io.BytesIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        metadata = unsigned if picture_format == "svg" else None
        figure.savefig(picture, format=picture_format, dpi=130, metadata=metadata)
    return picture.getvalue()


def _draw_panel(axes: Any, metric: str, panel: Panel) -> list[Any]:
    handles = []
    for run, (line, dots) in enumerate(zip(panel.lines, panel.dots, strict=True)):
        look = {"color": colour_of(run), "gid": f"run{run}-{metric}"}
        xs, ys = [x for x, _ in line], [y for _, y in line]
        dash, marker = DASHES[run % len(DASHES)], "." if len(line) == 1 else None
        handles += axes.plot(xs, ys, linestyle=dash, linewidth=1.3, marker=marker, **look)
        look["gid"] += "-dots"
        axes.plot([x for x, _ in dots], [y for _, y in dots], "o", markersize=4, **look)
        # Crosses along the top edge mark the values that cannot be drawn.
        lost = [x for x, y in line if not math.isfinite(y)]
        if lost:
            look["gid"] += "-lost"
            axes.plot(lost, [0.97] * len(lost), "x", transform=axes.get_xaxis_transform(), **look)
    values = [y for line in panel.lines for _, y in line if math.isfinite(y)]
    if metric == "difference" and any(values):
        axes.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    if metric == "gnorm" and values and max(values) > 30 * min(values) > 0:
        axes.set_yscale("log")
    if metric in ("difference", "wps", "lr"):
        axes.set_ylim(bottom=0)
    if panel.x_label == "update":
        axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set_title(panel.title, parse_math=False)
    axes.set_xlabel(panel.x_label)
    return handles
