import gzip
import json
import math
import tracemalloc
from statistics import fmean
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.config.metrics import ToleranceOptions
from seqtrain.metrics.curves import Curve, read_curve
from seqtrain.metrics.points import PackedPoints, Point
from seqtrain.metrics.tolerances import DEFAULTS
from seqtrain.parity.comparison import align, compare_curves
from tests.metrics.made_up import validation, write_run
from tests.support.commands import seqtrain, seqtrain_process


@pytest.fixture
def usual(tmp_path):
    return write_run(tmp_path / "usual")


def test_a_directory_agrees_with_its_metrics_file(usual):
    assert "agree over 10 updates" in seqtrain("compare", usual, usual / "metrics.jsonl").out


@pytest.mark.parametrize(
    "change",
    [
        *({"loss": 4.962}, {"nll_loss": 3.9}, {"gnorm": 2.1}, {"lr": 4.001e-4}),
        *({"ntokens": 101}, {"nsentences": 9}, {"loss": math.nan}, {"gnorm": math.inf}),
    ],
)
def test_each_quantity_is_compared(tmp_path, usual, change):
    other = write_run(tmp_path / "other", changes={4: change})
    for runs in ((usual, other), (other, usual)):
        error = seqtrain("compare", *runs, status=3).err
        assert f"{next(iter(change))} is " in error and "at update 4" in error


def test_reports_give_the_first_and_the_largest_gap_and_what_else_differs(tmp_path):
    a = write_run(tmp_path / "a", settings={"seed": 1, "save_dir": "a"})
    changes = {3: {"loss": 4.98}, 7: {"loss": 5.43}}
    run = {"versions": {"torch": "2.13"}, "data_fingerprint": "xyz"}
    b = write_run(tmp_path / "b", changes=changes, settings={"seed": 2, "save_dir": "b"}, **run)
    paths = {flag: tmp_path / flag.strip("-") for flag in ("--json", "--junit-xml", "--markdown")}
    out = seqtrain("compare", a, b, *(w for pair in paths.items() for w in pair), status=3).out
    assert "--seed differs: 1 against 2" in out
    found = json.loads(paths["--json"].read_text())
    assert found["first_differing_update"] == 3
    assert found["largest_gaps"]["loss"]["update"] == 7
    assert found["largest_gaps"]["loss"]["size"] == pytest.approx(0.5)
    names = [difference["name"] for difference in found["differences"]]
    assert names == ["data fingerprint", "the version of torch", "--seed"]
    failures = ElementTree.parse(paths["--junit-xml"]).findall(".//testcase[failure]")
    assert [case.get("name") for case in failures] == ["loss"]
    assert "| loss | differs | update 3 | 0.5 | update 7 |" in paths["--markdown"].read_text()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("quantity", ["loss", "gnorm", "lr"])
def test_a_gap_passes_up_to_its_default_tolerance(tmp_path, precision, quantity):
    """The tolerance is absolute for the loss and relative for the others, which agree near 1."""

    def run_with_gap(share):
        value = 1 + share * getattr(DEFAULTS[precision], quantity)
        return write_run(tmp_path / str(share), changes={4: {quantity: value}}, precision=precision)

    reference = run_with_gap(0)
    seqtrain("compare", reference, run_with_gap(0.7))
    assert f"{quantity} is " in seqtrain("compare", reference, run_with_gap(1.5), status=3).err


def test_tolerances_follow_the_coarser_precision_unless_given(tmp_path, usual):
    coarse = write_run(tmp_path / "bf16", changes={4: {"loss": 4.965}}, precision="bf16")
    seqtrain("compare", usual, coarse)
    seqtrain("compare", usual, coarse, "--loss-tolerance", "0.001", status=3)


@pytest.mark.parametrize(
    "updates, reason",
    [
        (range(1, 10), "ends at update 9, not 10"),
        (range(3, 11), "lacks updates 1-2"),
        ([1, 2, 3, 5, 6, 7, 8, 9, 10], "lacks update 4"),
        (range(11, 21), "no update in common"),
        ([], "no update in common"),
    ],
)
def test_missing_updates_never_pass(tmp_path, usual, updates, reason):
    assert reason in seqtrain("compare", usual, write_run(tmp_path / "b", updates), status=3).err


@pytest.mark.parametrize(
    "run", [{"updates": []}, {"changes": {3: {"loss": math.nan}}}, {"status": 4}]
)
def test_an_empty_or_failed_run_does_not_even_equal_itself(tmp_path, run):
    seqtrain("compare", write_run(tmp_path, **run), tmp_path, status=3)


def test_a_range_of_updates(tmp_path, usual):
    part = write_run(tmp_path / "part", range(3, 8))
    seqtrain("compare", usual, part, "--first-update", 3, "--last-update", 7)
    seqtrain("compare", usual, part, "--first-update", 3, "--last-update", 8, status=3)


def test_validation_losses_are_compared_too(tmp_path):
    a, b = (write_run(tmp_path / str(x), extra=[validation(10, loss=x)]) for x in (3.0, 3.1))
    assert "loss on valid is 3 against 3.1" in seqtrain("compare", a, b, status=3).err


def write_log(path, updates, interval):
    """What fairseq prints for these (loss, tokens) pairs."""
    lines = ["2024-01-01 00:00:00 | INFO | fairseq_cli.train | begin"]
    for end in range(interval, len(updates) + 1, interval):
        losses, tokens = zip(*updates[end - interval : end], strict=True)
        loss = sum(x * n for x, n in zip(losses, tokens, strict=True)) / sum(tokens)
        stats = {"loss": round(loss, 3), "wpb": round(fmean(tokens), 1), "num_updates": end}
        shown = {key: f"{value:g}" for key, value in stats.items()}
        lines.append(
            f"2024-01-01 00:00:01 | INFO | train_inner | {json.dumps({'epoch': 1} | shown)}"
        )
    lines.append(json.dumps({"epoch": 1, "train_num_updates": str(len(updates))}))
    path.write_text("\n".join(lines))
    return path


@given(
    updates=st.lists(
        st.tuples(st.floats(1, 15), st.integers(1, 900_000)), min_size=12, max_size=14
    ),
    intervals=st.tuples(st.integers(1, 4), st.integers(1, 4)),
)
def test_a_log_differs_from_its_run_by_rounding_alone(tmp_path_factory, updates, intervals):
    folder = tmp_path_factory.mktemp("logs")
    changes = {n: {"loss": x, "ntokens": count} for n, (x, count) in enumerate(updates, start=1)}
    run = write_run(folder, list(changes), changes)
    logs = [write_log(folder / f"{i}.log", updates, each) for i, each in enumerate(intervals)]
    seqtrain("compare", run, logs[0], "--loss-tolerance", 1e-9)
    seqtrain("compare", *logs)
    shifted = write_log(folder / "off.log", [(x + 0.003, n) for x, n in updates], intervals[0])
    seqtrain("compare", run, shifted, status=3)


def test_updates_after_a_logs_last_line_are_mentioned(tmp_path, usual):
    log = write_log(tmp_path / "log", [(5 - n / 100, 100) for n in range(1, 11)], 4)
    assert "2 updates lie outside" in seqtrain("compare", usual, log).out


@pytest.mark.parametrize(
    "save",
    [gzip.compress, lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n"), lambda b: b[:-20]],
)
def test_a_compressed_resaved_or_truncated_metrics_file_is_read(tmp_path, usual, save):
    (tmp_path / "kept").write_bytes(save((usual / "metrics.jsonl").read_bytes()))
    seqtrain("compare", usual, tmp_path / "kept")


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda text: text.replace('"loss": 4.98', '"loss": null'), "line 3: expected a number"),
        (lambda text: text.replace('"loss": 4.98', '"loss": '), "line 3: expected a line"),
        (lambda text: text + text, "line 14: update 1 follows update 10"),
        (lambda text: "epoch 001 | loss 5.561", "--log-format json"),
    ],
)
def test_bad_input_is_named(tmp_path, usual, damage, message):
    (tmp_path / "bad").write_text(damage((usual / "metrics.jsonl").read_text()))
    assert message in seqtrain("compare", usual, tmp_path / "bad", status=2).err


def test_refusals(tmp_path, usual):
    record = usual / "metrics.jsonl"
    for words, message in [
        ([tmp_path], "has no metrics.jsonl"),
        ([tmp_path / "typo"], "typo"),
        ([tmp_path / "a.pt"], "two runs or two checkpoints"),
        ([usual, "--weight-tolerance", 1], "does not apply"),
        ([usual, "--json", tmp_path.anchor], "is a folder"),
        ([record, "--json", record], "would replace"),
        ([usual, "--json", record], "would replace"),
    ]:
        assert message in seqtrain("compare", usual, *words, status=2).err


def test_comparing_runs_imports_no_torch(usual):
    imports = seqtrain_process("compare", usual, usual, env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "seqtrain.parity.comparison" in imports
    assert " torch\n" not in imports


@given(*[st.lists(st.tuples(st.integers(0, 5).map(lambda n: n // 5), st.integers(1, 4)))] * 2)
def test_aligned_points_are_the_shortest_spans_that_both_curves_cover(first, second):
    def curve(gaps_and_sizes):
        points, end = [], 0
        for gap, size in gaps_and_sizes:
            points.append(Point(end + gap + 1, end := end + gap + size, {"loss": 1.0}))
        return Curve(name="", points=PackedPoints(points), end=end)

    def covers(curve, first, last):
        inside = [point for point in curve.points if first <= point.first and point.last <= last]
        return sum(point.updates for point in inside) == last - first + 1

    a, b = curve(first), curve(second)
    expected = []
    for start in (point.first for point in a.points):
        ends = (p.last for p in a.points if p.last >= start)
        if end := next((n for n in ends if covers(a, start, n) and covers(b, start, n)), None):
            expected += [(start, end)] * 2
    assert [(p.first, p.last) for pair in align(a, b) for p in pair] == expected


def test_memory_grows_by_under_150_bytes_for_an_update_of_a_run(tmp_path):
    def peak(updates):
        run = write_run(tmp_path / str(updates), range(1, updates + 1))
        tracemalloc.start()
        try:
            a, b = read_curve(str(run)), read_curve(str(run))
            tracemalloc.reset_peak()  # the reader's buffers are larger than so short a run
            assert compare_curves(a, b, ToleranceOptions()).updates == updates
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    assert peak(1500) - peak(500) < 150 * 1000 * 2
