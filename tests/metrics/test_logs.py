import io
import json
import logging
import math
import os
import re
import subprocess
import sys
import threading

import pytest

from seqtrain.errors import InputError
from seqtrain.metrics.entries import EpochEntry, IntervalEntry, StepEntry
from seqtrain.metrics.log import logging_to, muted
from tests.metrics.made_up import metrics, report, validation

logger = logging.getLogger("seqtrain.example")

SUMS = {"updates": 4, "loss": 5.57849, "nll_loss": 3.0, "ntokens": 1001, "nsentences": 50}
INTERVAL = IntervalEntry(metrics(4, **SUMS, seconds=2, clip=25.0), 4, 8)
EPOCH = EpochEntry(metrics(4, **SUMS, seconds=2), complete=True)
VALID = validation(4, bleu=31.256, best={"bleu": 31.256})


def messages(printed):
    start = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \| INFO \| "
    return [re.fullmatch(start + "(.*)", line)[1] for line in printed.splitlines()]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("log_format", [None, "tqdm", "simple"])
def test_plain_lines_off_a_terminal(log_format, capsys):
    printed = report([StepEntry(1, 4, 8), INTERVAL, VALID, EPOCH], log_format=log_format)
    assert messages(printed) == [
        "train_inner | epoch 001:      4 / 8 loss=5.578, nll_loss=3, ppl=8, wps=500, ups=2,"
        " wpb=250.2, bsz=12.5, num_updates=4, lr=0.0004, gnorm=2, clip=25, train_wall=2, wall=2",
        "valid | epoch 001 | valid on 'valid' subset | loss 3 | nll_loss 2 | ppl 4 | bleu 31.26"
        " | wps 500 | wpb 25 | bsz 2.5 | num_updates 4 | best_bleu 31.26",
        "train | epoch 001 | loss 5.578 | nll_loss 3 | ppl 8 | wps 500 | ups 2 | wpb 250.2"
        " | bsz 12.5 | num_updates 4 | lr 0.0004 | gnorm 2 | train_wall 2 | wall 2",
    ]
    assert capsys.readouterr().err == ""


def test_json_lines_hold_strings_under_prefixed_keys():
    printed = report([INTERVAL, VALID, EPOCH], log_format="json")
    inner, valid, epoch = (json.loads(line.partition(" | ")[2]) for line in messages(printed))
    assert (inner["epoch"], inner["update"], inner["loss"]) == (1, 0.5, "5.578")
    assert (valid["valid_loss"], valid["valid_best_bleu"]) == ("3", "31.26")
    assert (epoch["epoch"], epoch["train_num_updates"]) == (1, "4")


def test_none_prints_no_metrics():
    assert report([INTERVAL, VALID, EPOCH], log_format="none") == ""


def test_suppressing_the_loss_spares_the_epoch_line():
    inner, epoch = messages(report([INTERVAL, EPOCH], suppress_loss_report=True))
    assert not re.search("loss|ppl|gnorm", inner)
    assert "wps=500" in inner and "loss 5.578" in epoch


@pytest.mark.parametrize("loss", [math.nan, math.inf, 5000.0])
def test_a_diverged_loss_is_printed(loss):
    assert f"loss {loss:g} " in report([EpochEntry(metrics(1, loss=loss, nll_loss=loss), True)])


@pytest.mark.parametrize("speed", [10_001, 1_234_567])
def test_a_shell_pipeline_finds_the_training_speed(speed):
    printed = report([INTERVAL, VALID, EpochEntry(metrics(4, ntokens=speed, seconds=1), True)])
    pipeline = r"grep -F '| wps ' | tail -n 1 | sed 's/.*| wps \([0-9]*\).*/\1/'"
    found = subprocess.run(pipeline, shell=True, input=printed, capture_output=True, text=True)
    assert int(found.stdout) == speed


@pytest.mark.parametrize("stdout, keeps_lines", [(Terminal(), False), (io.StringIO(), True)])
def test_a_terminal_gets_a_bar(monkeypatch, stdout, keeps_lines):
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr(sys, "stderr", Terminal())
    printed = report([StepEntry(1, 4, 8), INTERVAL, EPOCH])
    assert re.search(r"epoch 001:.* 4/8 .*loss=5.578", sys.stderr.getvalue())
    assert ("train_inner" in printed) == keeps_lines
    assert "| train | epoch 001" in printed


def test_no_progress_bar_applies_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert "train_inner" in report([StepEntry(1, 4, 8), INTERVAL], no_progress_bar=True)
    assert sys.stderr.getvalue() == ""


def test_nested_uses_print_each_line_once(tmp_path):
    outer, inner, path = io.StringIO(), io.StringIO(), tmp_path / "new" / "log"
    with logging_to(outer, str(path)):
        with logging_to(inner, str(path)):
            logger.info("100% one")
        logger.info("two")
    logger.info("three")
    assert messages(inner.getvalue()) == ["seqtrain.example | 100% one"]
    assert messages(outer.getvalue()) == ["seqtrain.example | two"]
    assert path.read_text() == inner.getvalue() + outer.getvalue()


def test_muting_is_for_one_thread_and_spares_errors():
    printed = io.StringIO()
    with logging_to(printed), muted():
        logger.warning("muted")
        logger.error("an error")
        other = threading.Thread(target=logger.info, args=["rank 0"])
        other.start()
        other.join()
    lines = printed.getvalue().splitlines()
    assert [line.rpartition(" | ")[2] for line in lines] == ["an error", "rank 0"]


def test_a_log_file_that_cannot_be_written_is_named(tmp_path):
    with (
        pytest.raises(InputError, match="another --log-file"),
        logging_to(io.StringIO(), str(tmp_path)),
    ):
        pass


def test_text_survives_a_narrow_encoding():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with logging_to(stream):
        logger.info("Straße")
    assert stream.buffer.getvalue().endswith(b"Stra\\xdfe\n")


def test_a_closed_pipe_ends_the_command():
    read, write = os.pipe()
    os.close(read)
    with (
        io.TextIOWrapper(io.FileIO(write, "w"), write_through=True) as pipe,
        pytest.raises(BrokenPipeError),
        logging_to(pipe),
    ):
        logger.info("unread")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_log_file_is_reported_once_and_the_run_goes_on(capsys):
    printed = io.StringIO()
    with logging_to(printed, "/dev/full"):
        logger.info("one")
        with logging_to(printed, "/dev/full"):
            logger.info("two")
    lines = [line.rpartition(" | ")[2] for line in printed.getvalue().splitlines()]
    assert lines == ["one", "cannot write to /dev/full any more", "two"]
    assert capsys.readouterr().err == ""


def test_a_replica_that_ends_first_leaves_the_log_to_the_other():
    printed, has_begun, may_end = io.StringIO(), threading.Event(), threading.Event()

    def replica():
        with logging_to(printed), muted():
            has_begun.set()
            may_end.wait()
            logger.info("muted")

    other = threading.Thread(target=replica)
    other.start()
    has_begun.wait()
    with logging_to(printed):
        logger.info("one")
        may_end.set()
        other.join()
        logger.info("two")
    assert messages(printed.getvalue()) == ["seqtrain.example | one", "seqtrain.example | two"]


@pytest.mark.parametrize("propagate", [False, True])
def test_a_callers_logging_is_left_as_it_was(monkeypatch, caplog, propagate):
    package, theirs = logging.getLogger("seqtrain"), logging.StreamHandler(io.StringIO())
    monkeypatch.setattr(package, "handlers", [theirs])
    monkeypatch.setattr(package, "propagate", propagate)
    caplog.set_level(logging.ERROR, "seqtrain")
    with logging_to(io.StringIO()):
        logger.error("once")
    assert (package.handlers, package.level) == ([theirs], logging.ERROR)
    assert package.propagate == propagate
    assert (theirs.stream.getvalue(), caplog.messages) == ("once\n", [])
