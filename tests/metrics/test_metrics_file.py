import json
import math
import os
import time
import tracemalloc
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.config.metrics import BasicLogOptions, LogOptions
from seqtrain.errors import InputError, RunError
from seqtrain.io import files, lock
from seqtrain.metrics.curves import read_curve
from seqtrain.metrics.entries import SaveEntry
from seqtrain.metrics.metrics_file import MetricsFileWriter, decode, rewind, start_afresh
from seqtrain.metrics.reporters import open_reporters, open_validation_reporters
from tests.metrics.made_up import report, start, update, validation, write_run


def strict_lines(path):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    texts = files.read_bytes(path).decode().splitlines()
    return [json.loads(text, parse_constant=refuse) for text in texts]


def updates_in(path):
    return [line["num_updates"] for line in strict_lines(path) if line["kind"] == "train"]


@given(loss=st.floats())
def test_any_metric_is_strict_json_and_reads_back(tmp_path_factory, loss):
    path = tmp_path_factory.mktemp("record") / "metrics.jsonl"
    report([start(settings={"clip": [math.inf]}), update(1, loss=loss)], path)
    assert [line["format"] for line in strict_lines(path)] == [1, 1]
    assert repr(read_curve(str(path)).points[0].values["loss"]) == repr(loss)


@given(cut=st.integers(0, 700), zeros=st.sampled_from([0, 9]))
def test_a_resumed_run_holds_each_update_once_wherever_a_kill_cut(tmp_path_factory, cut, zeros):
    path = tmp_path_factory.mktemp("record") / "metrics.jsonl"
    report([start(), *map(update, range(1, 9))], path)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) - cut] + b"\0" * zeros)
    report([start(num_updates=4), *map(update, range(5, 11))], path, resumed_at=4)
    assert updates_in(path) == list(range(1, 11))


def test_what_a_resume_undoes_is_kept_beside_the_metrics_file(tmp_path):
    path = tmp_path / "metrics.jsonl"
    report([start(), update(1), validation(1), update(2), validation(2)], path)
    report([], path, resumed_at=1)
    assert [line["kind"] for line in strict_lines(path)] == ["run", "train", "valid"]
    undone = strict_lines(tmp_path / "metrics.undone.jsonl")
    assert [(line["kind"], line["num_updates"]) for line in undone] == [("train", 2), ("valid", 2)]


def test_fresh_runs_keep_every_earlier_metrics_file(tmp_path):
    for count in (1, 2, 3):
        write_run(tmp_path, range(1, count + 1))
    names = ["metrics.1.jsonl", "metrics.2.jsonl", "metrics.jsonl"]
    assert [updates_in(tmp_path / name) for name in names] == [[1], [1, 2], [1, 2, 3]]


@pytest.mark.parametrize("resumed_at", [None, 3])
@pytest.mark.parametrize("content", [b"ein Haus\n", b"\nein Haus", b'{"a": 1}\n', b"\x80\x02\0"])
def test_a_file_that_is_no_metrics_file_is_left_alone(tmp_path, content, resumed_at):
    path = tmp_path / "train.de"
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"train.de, line \d"):
        report([start()], path, resumed_at)
    assert path.read_bytes() == content
    assert os.listdir(tmp_path) == ["train.de"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"kind": "run", "format": 2}\n')
    with pytest.raises(InputError, match="Upgrade seqtrain"):
        read_curve(str(tmp_path))


def test_a_metrics_file_at_a_url_resumes_and_is_set_aside(tmp_path):
    folder = f"memory://{tmp_path.name}"
    url = f"{folder}/metrics.jsonl"
    report([start(), update(1), update(2)], url)
    report([start(num_updates=1), update(2), update(3)], url, resumed_at=1)
    assert [point.last for point in read_curve(folder).points] == [1, 2, 3]
    report([start(), update(1)], url)
    assert (updates_in(url), updates_in(f"{folder}/metrics.1.jsonl")) == ([1], [1, 2, 3])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named():
    with pytest.raises(RunError, match="/dev/full: cannot write the metrics file: No space"):
        report([start()], "/dev/full")


def test_a_validation_is_appended(tmp_path):
    path = write_run(tmp_path) / "metrics.jsonl"
    before = strict_lines(path)
    reporter = open_validation_reporters(BasicLogOptions(metrics_file=str(path)))
    reporter.report(validation(4, subset="test"))
    reporter.close()
    *kept, added = strict_lines(path)
    assert kept == before
    assert (added["kind"], added["subset"]) == ("valid", "test")


def test_a_line_of_an_unknown_kind_is_never_skipped():
    with pytest.raises(InputError, match="line 2: the kind 'Train'"):
        list(decode(['{"kind": "run"}', '{"kind": "Train"}'], "golden.jsonl"))


def test_a_slow_upload_ends_before_a_checkpoint_is_written(monkeypatch, tmp_path):
    url, upload = f"memory://{tmp_path.name}/metrics.jsonl", files.write_atomically

    def slowly(*arguments):
        time.sleep(0.1)
        return upload(*arguments)

    monkeypatch.setattr(files, "write_atomically", slowly)
    with closing(MetricsFileWriter(url)) as writer:
        for entry in (start(), update(1), SaveEntry()):
            writer.report(entry)
        assert json.loads(files.read_bytes(url).splitlines()[-1])["num_updates"] == 1


@pytest.mark.parametrize("name", ["shared.jsonl", "metrics.jsonl"])
def test_a_metrics_file_has_one_writer(tmp_path, monkeypatch, name):
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0)
    path, link = str(tmp_path / name), tmp_path / "link"
    link.symlink_to(path)
    with closing(open_reporters(LogOptions(), metrics_path=path, resumed_at=None)) as first:
        first.report(update(1))
        first.flush()
        for other in (path, link):
            with pytest.raises(InputError, match="another job"):
                report([start()], other)
        with pytest.raises(InputError, match="another job"):
            open_validation_reporters(BasicLogOptions(metrics_file=path))
    assert updates_in(path) == [1]
    report([start(), update(7)], link)
    assert link.is_symlink() and updates_in(path) == [7]


def test_a_resumed_run_never_adds_to_the_metrics_file_of_another(tmp_path):
    path = tmp_path / "metrics.jsonl"
    report([start(run_id="other"), update(1), update(2), update(3)], path)
    open_reporters(LogOptions(), metrics_path=str(path), resumed_at=1, run_id="own").close()
    assert (updates_in(path), updates_in(tmp_path / "metrics.1.jsonl")) == ([], [1, 2, 3])


def test_a_long_metrics_file_is_rewound_without_being_held_in_memory(tmp_path):
    path = write_run(tmp_path, range(1, 3001)) / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    tracemalloc.start()
    try:
        rewind(str(path), 1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(map(len, lines)) / 4
    assert (tmp_path / "metrics.undone.jsonl").read_bytes() == b"".join(lines[1001:-1])
    start_afresh(str(path))
    assert (tmp_path / "metrics.1.jsonl").read_bytes() == b"".join([*lines[:1001], lines[-1]])


def test_a_name_that_promises_compression_is_refused_unless_a_run_has_begun_it(tmp_path):
    path = tmp_path / "metrics.jsonl.gz"
    with pytest.raises(InputError, match="cannot be compressed"):
        report([start()], path)
    path.touch()
    report([start()], path)
    assert path.read_bytes().startswith(b'{"kind": "run"')
