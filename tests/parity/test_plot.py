import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from seqtrain.metrics.curves import Curve, read_curve
from seqtrain.metrics.entries import EpochEntry
from seqtrain.metrics.points import Point
from seqtrain.parity.plot import MAX_POINTS, _draw_panel, make_panel
from tests.metrics.made_up import metrics, report, start, update, validation, write_run
from tests.support.commands import seqtrain

pytest.importorskip("matplotlib")

ODD_NAME = '_<script>alert("$\\x$")</script>'


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    changes = {4: {"loss": 5.46}, 9: {"loss": math.nan}}
    scored = write_run(folder / "b", changes=changes, extra=[validation(10, bleu=12.5)])
    return write_run(folder / "a"), scored


def test_panels_have_the_runs_metrics(runs):
    curves = [read_curve(str(run)) for run in runs]
    assert make_panel("lr", curves).lines[0] == [(n, n / 1e4) for n in range(1, 11)]
    assert make_panel("difference", curves).lines[1][2:4] == [(3, 0), (4, pytest.approx(0.5))]
    assert make_panel("bleu-time", curves).dots == [[], [(5 / 60, 12.5)]]


def test_a_long_run_is_thinned_without_hiding_a_nan():
    points = [Point(n, n, {"loss": math.nan if n == 777 else 1.0}) for n in range(1, 10_001)]
    (line,) = make_panel("loss", [Curve(name="long", points=points, end=10_000)]).lines
    assert len(line) <= MAX_POINTS and line[-1] == (10_000, 1.0)
    assert sum(math.isnan(loss) for _, loss in line) == 1


@pytest.mark.parametrize("source", ["metrics.jsonl", "log"])
def test_any_validation_metric_has_a_panel(tmp_path, source):
    measured = validation(4, scores={"chrf++": 41.5, "ter": 60.25}, extra={"hits": 0.5, "lr": 7.0})
    entries = [start(), update(4, wall=120), EpochEntry(metrics(4, wall=120), True), measured]
    printed = report(entries, tmp_path / "metrics.jsonl", log_format="json")
    (tmp_path / "log").write_text(printed)
    curves = [read_curve(str(tmp_path / source))]
    for name, y in {"chrf++": 41.5, "ter": 60.25, "hits": 0.5, "extra_lr": 7, "ppl": 4}.items():
        assert make_panel(name, curves).dots == [[(4, y)]]
        assert make_panel(f"{name}-time", curves).dots == [[(2, y)]]
    seqtrain("plot", tmp_path / source, "-o", tmp_path / "all.svg")
    texts = set(ElementTree.parse(tmp_path / "all.svg").getroot().itertext())
    assert {"Validation chrF++", "Validation TER", "Validation hits", "validation"} <= texts


def test_the_opening_updates_do_not_hide_the_gap_to_the_validation_loss():
    from matplotlib.figure import Figure

    points = [Point(n, n, {"loss": 3 + 10 / n}) for n in range(1, 1001)]
    validations = [Point(n, n, {"loss": 3.2}) for n in (500, 1000)]
    curve = Curve(name="", points=points, end=1000, validations={"valid": validations})
    axes = Figure().add_subplot()
    _draw_panel(axes, "loss", make_panel("loss", [curve]))
    bottom, top = axes.get_ylim()
    assert 2.9 < bottom < 3.01 and 3.2 < top < 3.3
    training, validated = axes.lines[:2]
    assert training.get_alpha() < 0.5 and validated.get_linewidth() > 2 * training.get_linewidth()


def test_the_legend_covers_no_curve_and_the_last_validation_has_a_marker():
    from matplotlib.figure import Figure

    points = [Point(n, n, {"loss": 3.0}) for n in range(1, 101)]
    overfitted = [Point(n, n, {"loss": 3 + n / 50}) for n in range(1, 101)]
    curve = Curve(name="", points=points, end=100, validations={"valid": overfitted})
    axes = Figure().add_subplot()
    _draw_panel(axes, "loss", make_panel("loss", [curve]))
    axes.figure.draw_without_rendering()
    assert axes.get_legend().get_window_extent().y0 >= axes.get_window_extent().y1 - 0.01
    first, step = axes.lines[1].get_markevery()
    assert step > 1 and overfitted[first::step][-1].last == 100


def test_png(runs, tmp_path):
    from matplotlib.image import imread

    seqtrain("plot", *runs, "--metric", "loss", "--output", tmp_path / "new" / "loss.PNG")
    pixels = (imread(tmp_path / "new" / "loss.PNG")[..., :3] * 255).round()
    for colour in ((0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)):
        assert (pixels == colour).all(-1).sum() > 100


def test_svg_has_every_panel_and_keeps_names_as_text(runs, tmp_path):
    seqtrain("plot", *runs, "--labels", ODD_NAME, "other", "-o", tmp_path / "all.svg")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "all.svg").getroot().itertext()}
    assert {"Learning rate", "Gradient norm", "Validation BLEU against time", ODD_NAME} <= texts
    assert f"Distance in loss from {ODD_NAME}" in texts


def test_the_page_fetches_nothing_and_runs_nothing(runs, tmp_path):
    flags = ["--labels", ODD_NAME, "other", "--metric", "loss", "difference"]
    seqtrain("plot", *runs, *flags, "-o", tmp_path / "page.html")
    page, tags = (tmp_path / "page.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page)
    assert (tags.count("svg"), tags.count("script")) == (2, 0)
    assert not re.search(r'(src|href)="(?!#|data:)|url\((?!#)', page)
    assert "loss is 4.96 against 5.46 at update 4" in page


@pytest.mark.parametrize(
    "flags, message",
    [
        (["-o", "x.pdf"], ".png, .svg or .html"),
        (["-o", "x.png", "--metric", "bleu"], "--eval-bleu"),
        (["-o", "x.png", "--metric", "ter-time"], "--add-metrics ter"),
        (["-o", "x.png", "--metric", "blue"], "Choose among loss"),
        (["-o", "x.png", "--metric", "difference"], "two runs"),
        (["-o", "x.png", "--labels", "a", "b"], "2 names for 1 runs"),
    ],
)
def test_refusals(runs, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    assert message in seqtrain("plot", runs[0], *flags, status=2).err
    assert not list(tmp_path.iterdir())
