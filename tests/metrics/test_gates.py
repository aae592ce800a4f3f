import json
import math
from xml.etree import ElementTree

import pytest

from seqtrain.config.metrics import GateOptions
from seqtrain.errors import GateError, InputError
from seqtrain.metrics.entries import EpochEntry, IntervalEntry, ResultEntry
from seqtrain.metrics.gates import Gates, require
from tests.metrics.made_up import metrics, report, start, update, validation, write_run

ALL_GATES = {"target_train_loss": 9, "target_valid_loss": 9, "target_bleu": 1}
ALL_GATES |= {"target_wps": 1, "max_compiles": 9}


def fed(entries, state=None, **options):
    gates = Gates(GateOptions(**options))
    if state:
        gates.restore(json.loads(json.dumps(state, allow_nan=False)))
    for entry in entries:
        gates.report(entry)
    return gates


def epoch(**changes):
    return EpochEntry(metrics(5, **changes), complete=True)


@pytest.mark.parametrize(
    "gate, entry, just_missed, just_met",
    [
        ("target_train_loss", epoch(loss=2.5), 2.5, 2.5000001),
        ("target_valid_loss", validation(5, loss=2.5), 2.5, 2.5000001),
        ("target_bleu", validation(5, bleu=30.0), 30.0000001, 30),
        ("target_wps", epoch(ntokens=100, seconds=0.5), 200.001, 200),
        ("max_compiles", epoch(compiles=4), 3, 4),
    ],
)
def test_where_each_gate_turns(gate, entry, just_missed, just_met):
    assert not fed([entry], **{gate: just_missed}).verdicts()[0].passed
    assert fed([entry], **{gate: just_met}).verdicts()[0].passed


def test_a_metric_that_was_not_measured_never_passes():
    verdicts = fed([start()], **ALL_GATES).verdicts()
    assert [(verdict.value, verdict.passed) for verdict in verdicts] == [(None, False)] * 5


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_never_passes_nor_after_a_restart(value):
    targets = {"target_train_loss": math.inf, "target_valid_loss": 9, "target_bleu": 0}
    first = fed([epoch(loss=value), validation(5, loss=value, bleu=value)], **targets)
    for gates in (first, fed([], first.state(), **targets)):
        assert [verdict.passed for verdict in gates.verdicts()] == [False] * 3


def test_the_last_metrics_of_the_first_subset_count():
    entries = [
        validation(1, loss=1.0),
        validation(2, loss=4.0),
        validation(2, subset="b", loss=1.0),
    ]
    assert fed(entries, target_valid_loss=2).verdicts()[0].value == 4


def test_a_finished_job_can_be_checked_by_new_gates():
    entries = [epoch(compiles=3), validation(5, bleu=20.0)]
    again = fed([], fed(entries).state(), **ALL_GATES)
    assert again.verdicts() == fed(entries, **ALL_GATES).verdicts()


def test_every_miss_is_listed_with_both_numbers():
    gates = fed([epoch(loss=4.25)], target_train_loss=3, target_wps=10, max_compiles=2)
    with pytest.raises(GateError, match=r"(?s)2 of 3 gates.*4\.25.* 3\n--max-compiles: nothing"):
        require(gates.verdicts())


def test_golden_stops_at_the_first_update_off_the_curve(tmp_path):
    gates = fed([start(), update(1), update(2, loss=4.9805)], golden=str(write_run(tmp_path)))
    with pytest.raises(GateError, match=r"loss is 4\.972 against 4\.97 at update 3"):
        gates.report(update(3, loss=4.972))
    gates.report(update(4, loss=1.0))
    assert "update 3" in gates.verdicts()[0].explanation
    assert not gates.verdicts()[0].passed


def test_a_departure_to_nan_can_be_saved(tmp_path):
    gates = fed([start()], golden=str(write_run(tmp_path)))
    with pytest.raises(GateError):
        gates.report(update(1, loss=math.nan))
    assert not fed([], gates.state(), golden=str(tmp_path)).verdicts()[0].passed


@pytest.mark.parametrize("last, passed", [(0, False), (9, False), (10, True), (12, True)])
def test_golden_needs_the_whole_curve(tmp_path, last, passed):
    gates = fed([start(), *map(update, range(1, last + 1))], golden=str(write_run(tmp_path)))
    assert gates.verdicts()[0].passed == passed


def test_golden_goes_on_after_a_restart_but_only_with_the_same_curve(tmp_path):
    golden = str(write_run(tmp_path / "a"))
    other = str(write_run(tmp_path / "b", changes={2: {"loss": 1.0}}))
    state = fed(map(update, range(1, 5)), golden=golden).state()
    assert fed(map(update, range(5, 11)), state, golden=golden).verdicts()[0].passed
    assert not fed(map(update, range(5, 11)), state, golden=other).verdicts()[0].passed


def test_golden_may_be_a_log_of_intervals(tmp_path):
    means = metrics(2, updates=2, loss=4.985, nll_loss=3.985, ntokens=200, nsentences=20)
    log = tmp_path / "log"
    log.write_text(report([IntervalEntry(means, 2, 8)], log_format="json"))
    state = fed([update(1)], golden=str(log)).state()
    assert fed([update(2)], state, golden=str(log)).verdicts()[0].passed
    with pytest.raises(GateError, match="updates 1-2"):
        fed([update(2, loss=5.0)], state, golden=str(log))


def test_the_keys_of_the_state_that_checkpoints_store(tmp_path):
    state = fed([update(1), update(2), validation(2)], golden=str(write_run(tmp_path))).state()
    assert len(state["golden"].pop("curve")) == 64
    metrics = {"valid loss": 3.0, "valid nll_loss": 2.0, "valid ppl": 4.0}
    assert state == {
        "values": {"target_valid_loss": 3.0, **metrics},
        "golden": {"held": 2, "largest_loss_gap": 0.0, "departure": None, "waiting": []},
    }


def test_an_empty_golden_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no loss"):
        fed([], golden=str(write_run(tmp_path, [])))


@pytest.mark.parametrize("status, errors", [(3, "0"), (4, "1")])
def test_reports_of_a_run(tmp_path, status, errors):
    entries = [start(), epoch(loss=math.nan)]
    verdicts = fed(entries, target_train_loss=3, target_wps=10).verdicts()
    result = ResultEntry(status, 5, verdicts, "<b>|\x1b\nstopped")
    paths = {name: str(tmp_path / "new" / name) for name in ("junit_xml", "json", "markdown")}
    report([*entries, result], **paths)
    suite = ElementTree.parse(paths["junit_xml"]).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", errors]
    assert suite.find("testcase[failure]").get("name") == "--target-train-loss"
    written = json.loads((tmp_path / "new" / "json").read_text())
    assert (written["status"], written["gates"][0]["value"]) == (status, "NaN")
    markdown = (tmp_path / "new" / "markdown").read_text()
    assert "| --target-wps | passed |" in markdown
    assert (r"| \<b\>\|" in markdown) == (status == 4)


def test_a_target_for_any_metric_survives_a_restart_and_needs_a_value():
    targets = {"target_at_least": ["chrf=50", "accuracy=0.5"], "target_at_most": ["ter=40"]}

    def passed(entries, state=None):
        return [verdict.passed for verdict in fed(entries, state, **targets).verdicts()]

    met = validation(5, scores={"chrf": 50.0, "ter": 40.0}, extra={"accuracy": 0.5})
    missed = validation(6, scores={"chrf": 49.999, "ter": 40.001}, extra={"accuracy": math.nan})
    assert passed([met]) == passed([], fed([met]).state()) == [True] * 3
    assert passed([met, missed]) == passed([met, validation(6)]) == passed([]) == [False] * 3
    assert passed([met, validation(5, subset="other")]) == [True] * 3
