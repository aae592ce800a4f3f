"""Renders an evaluation as one HTML page, which has no script and loads nothing."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from seqtrain.evaluation.comparison import Comparison
from seqtrain.evaluation.report import tables_of
from seqtrain.metrics.ci_report import Report, printable
from seqtrain.text.items import split_at_codes
from seqtrain.urls import redact
from seqtrain.version import __version__


def render_page(report: Report, comparisons: list[Comparison]) -> str:
    """Every value is escaped as it enters the page, so the template must never mark one as safe."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    tables = redact(list(map(tables_of, comparisons)))
    page = environment.from_string(template).render(
        report=report.redacted(), tables=tables, version=__version__, split_at_codes=split_at_codes
    )
    return printable(page)
