"""One HTML page that needs nothing but itself: no script, font or picture is fetched."""

from collections.abc import Mapping, Sequence
from html import escape

from seqtrain.config.gates import ToleranceOptions
from seqtrain.reporting.comparison import compare_curves
from seqtrain.reporting.curves import Curve
from seqtrain.reporting.drawing import colour_of, draw
from seqtrain.reporting.panels import Panel

STYLE = """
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
HEADING = ("run", "backend", "precision", "updates", "last loss", "last validation loss")


def page(panels: Mapping[str, Panel], curves: Sequence[Curve]) -> str:
    # A run's checkbox hides its lines, whose ids start with its number.
    switches = "\n".join(
        f'body:has(#show{run}:not(:checked)) [id^="run{run}-"] {{ display: none }}'
        for run in range(len(curves))
    )
    heading = "".join(f"<th>{name}</th>" for name in HEADING)
    rows = "\n".join(_row(run, curve) for run, curve in enumerate(curves))
    figures = "\n".join(_figure(metric, panel) for metric, panel in panels.items())
    comparisons = "\n".join(_comparison(curves[0], curve) for curve in curves[1:])
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(", ".join(curve.name for curve in curves))}</title>
<style>{STYLE}{switches}</style>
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
    look = f'style="accent-color: {colour_of(run)}"'
    name = (
        f'<label><input type="checkbox" id="show{run}" checked {look}> {escape(curve.name)}</label>'
    )
    losses = [
        f"{points[-1].values['loss']:.3f}" if points and "loss" in points[-1].values else "-"
        for points in (curve.points, next(iter(curve.validations.values()), []))
    ]
    facts = [curve.run.get("backend", "-"), curve.run.get("precision", "-"), curve.end, *losses]
    cells = [name, *(escape(str(fact)) for fact in facts)]
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


def _figure(metric: str, panel: Panel) -> str:
    svg = draw({metric: panel}, [], "svg").decode()
    return f'<figure aria-label="{escape(panel.title)}">{svg[svg.index("<svg") :]}</figure>'


def _comparison(first: Curve, other: Curve) -> str:
    comparison = compare_curves(first, other, ToleranceOptions())
    items = [comparison.summary, *comparison.remarks, *map(str, comparison.differences)]
    listed = "".join(f"<li>{escape(item)}</li>" for item in items)
    return f"<h2>{escape(first.name)} against {escape(other.name)}</h2><ul>{listed}</ul>"
