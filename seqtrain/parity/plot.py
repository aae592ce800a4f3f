"""`seqtrain plot` draws the curves of runs as a picture or as a self-contained HTML page."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean
from typing import Any

from seqtrain.config.metrics import SCORES, VALIDATION_METRICS, ToleranceOptions, title_of
from seqtrain.config.parity import PlotSettings
from seqtrain.errors import InputError, import_extra
from seqtrain.io.outputs import write_output
from seqtrain.metrics.ci_report import check_destination, printable
from seqtrain.metrics.curves import Curve, read_curve
from seqtrain.metrics.entries import perplexity
from seqtrain.metrics.points import Point
from seqtrain.parity.comparison import align, compare_curves
from seqtrain.urls import redact

Series = list[tuple[float, float]]

MAX_POINTS = 1500
"""A line with more points than this is downsampled."""
_LOSS_TITLES = {
    "loss": "Loss, bits per token",
    "nll_loss": "NLL, bits per token",
    "ppl": "Perplexity",
}
_TRAINING_TITLES = {
    "lr": "Learning rate",
    "gnorm": "Gradient norm",
    "wps": "Target tokens a second",
}
_TIME_SUFFIX = "-time"
_EARLY_FRACTION = 0.1
"""The loss falls so steeply in this fraction of a run that the y axis ignores it."""

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# Equal runs lie on top of each other; dashes let the lower one show.
_DASHES = ("solid", "dashed", "dashdot", "dotted")
# These styles tell training from validation in a panel that shows both.
_TRAINING_STYLE = {"linewidth": 0.9, "alpha": 0.4}
_VALIDATION_STYLE = {
    "linewidth": 2.0,
    "marker": "o",
    "markersize": 6,
    "markeredgecolor": "white",
    "zorder": 3,
}
# Anywhere inside a panel, a legend may cover some of a curve.
_BESIDE_THE_TITLE = {
    "loc": "lower right",
    "bbox_to_anchor": (1, 1),
    "ncols": 2,
    "frameon": False,
    "fontsize": 9,
    "borderaxespad": 0,
    "columnspacing": 1,
}
_MAX_MARKERS = 40
_PANEL_INCHES = (5.6, 3.3)
_STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.12,
    "grid.color": "#e6e6e6",
    "svg.fonttype": "none",
}

_HEADING = ("run", "backend", "precision", "updates", "last loss", "last validation loss")
_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.4rem } h2 { font-size: 1.05rem; margin: 1.5rem 0 .3rem }
.runs { overflow-x: auto } label { cursor: pointer }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #ddd; text-align: left }
main { display: grid; gap: 1rem; margin-top: 1.5rem;
       grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)) }
figure { margin: 0 } svg { width: 100%; height: auto }
"""


def plot(settings: PlotSettings) -> None:
    check_destination(settings.output)
    curves = [read_curve(run) for run in settings.runs]
    for curve, label in zip(curves, settings.labels or settings.runs, strict=True):
        if not curve.points and not curve.validations:
            raise InputError("this run has no metrics yet.", path=curve.name)
        curve.name = printable(redact(label))
    panels = _panels(settings.metric, curves)
    if settings.picture_format == "html":
        content = _page(panels, curves).encode(errors="backslashreplace")
    else:
        content = _draw(panels, [curve.name for curve in curves], settings.picture_format)
    write_output(settings.output, content)
    print(f"wrote {redact(settings.output)}")


# From curves to the points of each panel.


@dataclass(frozen=True)
class Panel:
    """The plot of one metric."""

    title: str
    x_label: str
    lines: list[Series]
    """Each run's values at its training updates."""
    dots: list[Series]
    """Each run's values on its first validation subset."""

    @property
    def is_empty(self) -> bool:
        return not any(self.lines) and not any(self.dots)


def _panels(requested: Sequence[str], curves: Sequence[Curve]) -> dict[str, Panel]:
    points = (point for curve in curves for subset in curve.extra.values() for point in subset)
    extra = sorted({name for point in points for name in point.values} - {"wall"})
    defaults = ["loss", *SCORES, *extra, "bleu-time", "difference", *_TRAINING_TITLES]
    panels = {metric: make_panel(metric, curves) for metric in requested or defaults}
    drawn = {metric: panel for metric, panel in panels.items() if not panel.is_empty}
    for metric in requested or ["loss"]:
        if metric not in drawn:
            raise InputError(f"no run has values for --metric {metric}.", _remedy(metric, extra))
    return drawn


def _remedy(metric: str, extra: Sequence[str]) -> str:
    name = metric.removesuffix(_TIME_SUFFIX)
    if name == "difference":
        return "Name two runs or more that have updates in common."
    if name in SCORES:
        added = "" if name in ("bleu", "chrf") else f" --add-metrics {name}"
        return f"Train with --eval-bleu{added}."
    names = [*VALIDATION_METRICS, *extra, *_TRAINING_TITLES, "difference"]
    return "" if metric in names else f"Choose among {', '.join(names)}."


def make_panel(metric: str, curves: Sequence[Curve]) -> Panel:
    empty: list[Series] = [[] for _ in curves]
    if metric == "difference":
        gaps = [_downsample(_loss_gaps(curves[0], curve), max) for curve in curves[1:]]
        return Panel(f"Distance in loss from {curves[0].name}", "update", [[], *gaps], empty)
    name = metric.removesuffix(_TIME_SUFFIX)
    if name != metric:
        timed = [_by_minute(curve.validated(_stored_key(name)), name) for curve in curves]
        return Panel(f"Validation {title_of(name)} against time", "minutes", empty, timed)
    lines = [_downsample(_series(curve.points, metric), fmean) for curve in curves]
    if metric in _TRAINING_TITLES:
        return Panel(_TRAINING_TITLES[metric], "update", lines, empty)
    dots = [_series(curve.validated(_stored_key(metric)), metric) for curve in curves]
    if metric in _LOSS_TITLES:
        return Panel(_LOSS_TITLES[metric], "update", lines, dots)
    return Panel(f"Validation {title_of(metric)}", "update", empty, dots)


def _stored_key(metric: str) -> str:
    return "nll_loss" if metric == "ppl" else metric


def _value(point: Point, metric: str) -> float:
    value = point.values[_stored_key(metric)]
    return perplexity(value) if metric == "ppl" else value


def _series(points: Sequence[Point], metric: str) -> Series:
    key = _stored_key(metric)
    return [(point.last, _value(point, metric)) for point in points if key in point.values]


def _by_minute(points: Sequence[Point], metric: str) -> Series:
    return [(p.values["wall"] / 60, _value(p, metric)) for p in points if "wall" in p.values]


def _loss_gaps(a: Curve, b: Curve) -> Series:
    pairs = ((x.last, x.values.get("loss"), y.values.get("loss")) for x, y in align(a, b))
    return [(update, abs(x - y)) for update, x, y in pairs if x is not None and y is not None]


def _downsample(series: Series, combine: Callable[[list[float]], float]) -> Series:
    """Reduce a series to at most MAX_POINTS points, without hiding any NaN or infinity."""
    count = min(len(series), MAX_POINTS)
    kept = []
    for index in range(count):
        group = series[index * len(series) // count : (index + 1) * len(series) // count]
        values = [value for _, value in group]
        is_finite = all(map(math.isfinite, values))
        kept.append((group[-1][0], combine(values) if is_finite else math.nan))
    return kept


# Drawing, with matplotlib.


def _draw(panels: Mapping[str, Panel], legend: Sequence[str], picture_format: str) -> bytes:
    """Draw the panels in two columns. `legend` holds the runs' names, and may be empty."""
    matplotlib = import_extra("matplotlib", "`seqtrain plot`")
    figures = import_extra("matplotlib.figure", "`seqtrain plot`")
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        size = (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows + 0.25 * len(legend))
        figure = figures.Figure(figsize=size, layout="constrained")
        for index, (metric, panel) in enumerate(panels.items(), start=1):
            _draw_panel(figure.add_subplot(rows, columns, index), metric, panel)
        if legend:
            handles = [
                figure.axes[0].plot([], [], **_line_style(run))[0] for run in range(len(legend))
            ]
            box = figure.legend(handles, legend, loc="outside upper left", frameon=False)
            for text in box.get_texts():
                text.set_parse_math(False)
        picture = io.BytesIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        metadata = no_metadata if picture_format == "svg" else None
        figure.savefig(picture, format=picture_format, dpi=130, metadata=metadata)
    return picture.getvalue()


def _draw_panel(axes: Any, metric: str, panel: Panel) -> None:
    for run, (line, dots) in enumerate(zip(panel.lines, panel.dots, strict=True)):
        name, style = f"run{run}-{metric}", _line_style(run)
        training = _TRAINING_STYLE if len(dots) > 1 else {"linewidth": 0.9}
        _draw_line(axes, line, name, {**style, **training, "marker": "." * (len(line) == 1)})
        step = math.ceil(len(dots) / _MAX_MARKERS) or 1
        marks = {"markevery": ((len(dots) - 1) % step, step)}  # The last point always has one.
        _draw_line(axes, dots, f"{name}-dots", {**style, **_VALIDATION_STYLE, **marks})
    if any(panel.lines) and any(panel.dots):
        for label, look in (("training", _TRAINING_STYLE), ("validation", _VALIDATION_STYLE)):
            axes.plot([], [], color="#444444", label=label, **look)
        axes.legend(**_BESIDE_THE_TITLE)
        _scale_to_later_updates(axes, panel)
    values = [y for line in panel.lines for _, y in line if math.isfinite(y)]
    if metric == "difference" and any(values):
        axes.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    if metric == "gnorm" and values and max(values) > 30 * min(values) > 0:
        axes.set_yscale("log")
    if metric in ("difference", "wps", "lr"):
        headroom = 3 if metric == "difference" else 1.08  # Its scale is logarithmic.
        axes.set_ylim(0, headroom * max(values, default=0) or None)
    if metric == "wps":
        axes.yaxis.set_major_formatter("{x:,.0f}")
    if panel.x_label == "update":
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(panel.title, parse_math=False)
    axes.set_xlabel(panel.x_label)


def _draw_line(axes: Any, series: Series, name: str, style: Mapping[str, Any]) -> None:
    axes.plot([x for x, _ in series], [y for _, y in series], gid=name, **style)
    # Crosses along the top edge mark the values that cannot be drawn.
    if not_finite := [x for x, y in series if not math.isfinite(y)]:
        heights, edge = [0.97] * len(not_finite), axes.get_xaxis_transform()
        axes.plot(
            not_finite, heights, "x", transform=edge, color=style["color"], gid=f"{name}-lost"
        )


def _scale_to_later_updates(axes: Any, panel: Panel) -> None:
    """Zoom in, so that the gap between training and validation is more than a few pixels."""
    later = [
        y
        for series in (*panel.lines, *panel.dots)
        for x, y in series
        if x >= _EARLY_FRACTION * series[-1][0] and math.isfinite(y)
    ]
    if later and max(later) > min(later):
        bottom, top = axes.dataLim.intervaly[0], max(later)
        axes.set_ylim(bottom - 0.05 * (top - bottom), top + 0.15 * (top - bottom))


def _line_style(run: int) -> dict[str, Any]:
    return {"color": _colour(run), "linestyle": _DASHES[run % len(_DASHES)]}


def _colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


# The HTML page.


def _page(panels: Mapping[str, Panel], curves: Sequence[Curve]) -> str:
    # A run's checkbox hides its lines, whose ids start with its number.
    switches = "\n".join(
        f'body:has(#show{run}:not(:checked)) [id^="run{run}-"] {{ display: none }}'
        for run in range(len(curves))
    )
    heading = "".join(f"<th>{name}</th>" for name in _HEADING)
    rows = "\n".join(_row(run, curve) for run, curve in enumerate(curves))
    figures = "\n".join(_figure(metric, panel) for metric, panel in panels.items())
    comparisons = "\n".join(_comparison(curves[0], curve) for curve in curves[1:])
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(", ".join(curve.name for curve in curves))}</title>
<style>{_CSS}{switches}</style>
<h1>Training curves</h1>
<div class="runs"><table><tr>{heading}</tr>
{rows}
</table></div>
<main>
{figures}
</main>
{comparisons}
</html>
"""


def _row(run: int, curve: Curve) -> str:
    style = f'style="accent-color: {_colour(run)}"'
    checkbox = f'<input type="checkbox" id="show{run}" checked {style}>'
    name = f"<label>{checkbox} {escape(curve.name)}</label>"
    losses = [
        f"{points[-1].values['loss']:.3f}" if points and "loss" in points[-1].values else "-"
        for points in (curve.points, curve.first_subset)
    ]
    facts = [curve.run.get("backend", "-"), curve.run.get("precision", "-"), curve.end, *losses]
    cells = [name, *(escape(str(fact)) for fact in facts)]
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


def _figure(metric: str, panel: Panel) -> str:
    svg = _draw({metric: panel}, [], "svg").decode()
    return f'<figure aria-label="{escape(panel.title)}">{svg[svg.index("<svg") :]}</figure>'


def _comparison(first: Curve, other: Curve) -> str:
    comparison = compare_curves(first, other, ToleranceOptions())
    items = [comparison.summary, *comparison.remarks, *map(str, comparison.differences)]
    listed = "".join(f"<li>{escape(item)}</li>" for item in items)
    return f"<h2>{escape(first.name)} against {escape(other.name)}</h2><ul>{listed}</ul>"
