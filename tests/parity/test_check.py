import json
import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch

from seqtrain.config.parity import CheckSettings
from seqtrain.parity.job import Job
from tests.parity.jobs import PADDED, check
from tests.support.commands import ROOT, child_environment, curve, record, seqtrain

SHORT = [*PADDED, "--max-update=6"]


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_resume_and_bf16_agree(data, tmp_path, quick_starts):
    checked = check(tmp_path, ["cpu", "resume", "bf16"], data, *PADDED, "--max-update=12")
    plain, resumed, half = map(checked.run_of, range(3))
    assert [start["num_updates"] for start in record(resumed, "run")] == [0, 6]
    assert curve(resumed) == curve(plain)
    assert record(half, "run")[0]["precision"] == "bf16"
    assert curve(half) != curve(plain)
    assert "3 set-ups agree." in checked.out


def test_a_job_of_epochs_resumes_midway_too(data, tmp_path, quick_starts):
    checked = check(tmp_path, ["cpu", "resume"], data, *PADDED, "--max-epoch=1")
    starts = [start["num_updates"] for start in record(checked.run_of(1), "run")]
    assert starts == [0, len(curve(checked.run_of(0))) // 2]


def test_every_verdict_reaches_every_report(data, tmp_path, quick_starts):
    dying = script(tmp_path / "dying", '[ $# = 2 ] && echo 1 && exit; echo "<no> more"; exit 9')
    across = [
        *("cpu", "--checkpoint-activations", "--activation-fn=tanh"),
        *(f"python={tmp_path}/absent", f"checkout={tmp_path}+optional", f"python={dying}+optional"),
    ]
    checked = check(tmp_path, across, data, *SHORT, status=3)
    assert [(setup["verdict"], setup["outcome"]) for setup in checked.setups] == [
        *(("reference", "passed"), ("agrees", "passed"), ("differs", "failed")),
        *(("cannot run", "error"), ("cannot run", "skipped"), ("crashed", "error")),
    ]
    assert "encoder.layers.0 (output)" in checked.out
    assert "exit status 9: <no> more" in checked.out

    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    counts = [suite.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert counts == ["6", "1", "2", "1"]
    assert [case.get("name") for case in suite.iter("testcase")] == across
    markdown = (tmp_path / "r.md").read_text()
    assert markdown.startswith("### seqtrain check: failed")
    assert markdown.count("\n| ") == 2 + len(across)
    assert r"\<no\> more" in markdown


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="cuda can run here")
def test_cuda_is_reported_and_fails_the_check(data, tmp_path, quick_starts):
    checked = check(tmp_path, ["cuda", "cpu", "cpu+resume"], data, *SHORT, status=3)
    assert [setup["verdict"] for setup in checked.setups] == ["cannot run", "reference", "agrees"]
    assert "0 GPUs are visible" in checked.out


@pytest.mark.parametrize(
    ("device", "variable"),
    [("xla", "XLA"), ("spmd:2", "XLA"), ("fairseq", "FAIRSEQ")],
)
def test_a_variable_names_the_interpreter(
    data, tmp_path, monkeypatch, quick_starts, device, variable
):
    monkeypatch.setenv(f"SEQTRAIN_{variable}_PYTHON", str(tmp_path / "absent"))
    checked = check(tmp_path, ["cpu", device], data, *SHORT, status=3)
    assert f"{tmp_path}/absent does not start" in checked.setups[1]["message"]


def test_a_checkout_and_its_workers_run_the_checkouts_code(data, tmp_path, monkeypatch):
    """This holds even if the working directory and PYTHONPATH have another seqtrain."""
    package = tmp_path / "other" / "seqtrain"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("def work(): print('a worker of the other checkout')")
    (package / "__main__.py").write_text(
        "import multiprocessing, seqtrain\n"
        "worker = multiprocessing.get_context('spawn').Process(target=seqtrain.work)\n"
        "worker.start(), worker.join(), exit(9)"
    )
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    checked = check(tmp_path, [f"checkout={package.parent}"] * 2, data, *SHORT, status=3)
    assert checked.setups[0]["message"] == "exit status 9: a worker of the other checkout"


def test_skipping_is_never_called_agreement(data, tmp_path, quick_starts):
    absent = f"python={tmp_path}/absent+optional"
    assert "nothing was compared" in check(tmp_path, ["cpu", absent], data, *SHORT).out
    check(tmp_path, [absent, absent], data, *SHORT, status=3)
    assert json.loads((tmp_path / "r.json").read_text())["summary"] == "no set-up could run."


def test_a_second_check_resumes_nothing_of_the_first(data, tmp_path, quick_starts):
    for rate in ("0.001", "0.002"):
        check(tmp_path, ["cpu", "resume"], data, *SHORT, "--lr", rate)
    first, second = (curve(tmp_path / f"check-{n}" / "2-resume", "lr") for n in (1, 2))
    assert second == pytest.approx([2 * rate for rate in first])


@pytest.mark.slow
def test_a_job_that_train_refuses_is_bad_input(tmp_path):
    done = seqtrain("check", tmp_path / "absent", *SHORT, "--across=cpu,resume", status=2)
    assert str(tmp_path / "absent") in done.err


@pytest.mark.slow
def test_a_cancelled_check_leaves_no_job(data, tmp_path):
    note = tmp_path / "pid"
    body = (
        f"[ $# = 2 ] && echo 1 && exit; echo $$ > {note}.new; mv {note}.new {note}; exec sleep 500"
    )
    across = f"--across=python={script(tmp_path / 'slow', body)},cpu"
    command = [sys.executable, "-m", "seqtrain", "check", str(data), *SHORT, across]
    with subprocess.Popen(command, env=child_environment(), stderr=subprocess.PIPE) as checking:
        while not note.exists():
            assert checking.poll() is None, checking.stderr.read()
            time.sleep(0.05)
        checking.terminate()
        assert checking.wait() == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(int(note.read_text()), 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "--across"),
        (["--across=cpu"], "two set-ups or more"),
        (["--across=cpu,"], "cannot use ''"),
        (["--across=cpu,gpu"], "cannot use 'gpu'"),
        (["--across=cpu,cpu:0"], "cannot use 'cpu:0'"),
        (["--across=cpu,bf16+fp16"], "cannot use 'fp16'"),
        (["--across=fairseq,cpu"], "cannot be the first"),
        (["--across=cpu,fairseq+resume"], "neither resume"),
        (["--across=cpu,bf16", "--num_cores=8"], "Name devices and workers in --across"),
        (["--across=cpu,bf16", "--target-wps=1"], "belongs to a single run"),
        (["--across=cpu,bf16", "--log-file=log"], "--save-dir keeps"),
        (["--across=cpu,resume", "--no-save"], "need a checkpoint"),
        (["--across=cpu,bf16", "--dropuot=0"], "--dropout"),
        (["--across=cpu,optional+--dropuot=0"], "--dropout"),
        (["--across=cpu,bf16", "--json=/"], "is a folder"),
    ],
)
def test_refusals_come_before_any_run(words, message, data, tmp_path):
    done = seqtrain("check", data, *SHORT, *words, "--save-dir", tmp_path / "kept", status=2)
    assert message in done.err
    assert not (tmp_path / "kept").exists()


def test_all_setups_take_the_same_batches_an_update():
    setups = CheckSettings(across="cpu,cpu:2,xla:3,bf16+--adam-betas=(0.8,0.9)").setups
    job = Job.across(setups, ["DATA", *PADDED, "--update-freq=1,2"])
    assert [job.update_freq(setup) for setup in setups] == ["6,12", "3,6", "2,4", "6,12"]
    assert job.args_for(setups[-1])[-1] == "--adam-betas=(0.8,0.9)"
    assert job.settings.max_update == 50


def test_a_set_up_chooses_the_gpus_and_the_precision():
    setups = CheckSettings(across="cuda:2,bf16").setups
    job = Job.across(setups, ["DATA", *PADDED, "--fp16"])
    settings = job.with_flags(*job.args_for(setups[1])[len(job.args) :]).settings
    assert (settings.distributed_world_size, settings.requested_format) == (2, "bf16")
