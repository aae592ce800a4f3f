"""train.py, train_tpu.py and the functions that they offer."""

import contextlib
import importlib.util
import os
import runpy
import subprocess
import sys

import pytest

import seqtrain
import train
from seqtrain.launch import start
from tests.support.commands import ROOT, TINY, curve, record

without_xla = pytest.mark.skipif(
    importlib.util.find_spec("torch_xla") is not None, reason="torch_xla is installed"
)


@pytest.fixture
def words(data, tmp_path):
    return [str(data), *TINY, "--max-tokens=64", "--max-update=2", f"--save-dir={tmp_path / 'run'}"]


def test_the_package_offers_the_same_functions():
    for name in ("parse_args", "main_gpu", "main_tpu", "cli_main"):
        assert getattr(seqtrain, name) is getattr(train, name)


def test_main_gpu_takes_sys_argv_and_attributes_set_afterwards(words, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *words])
    args = train.parse_args()
    args.max_update, args.label_smoothing = 3, 0.1
    with pytest.raises(seqtrain.InputError, match="--label-smoothing means nothing"):
        train.main_gpu(args)
    args.criterion = "label_smoothed_cross_entropy"
    train.main_gpu(args)
    assert curve(tmp_path / "run", "num_updates") == [1, 2, 3]
    assert curve(tmp_path / "run") != curve(tmp_path / "run", "nll_loss")


def test_an_attribute_of_the_wrong_type_or_name_is_refused(words):
    for name, value, message in (("lr", 0.1, "a list"), ("max_updates", 1, "no setting")):
        args = train.parse_args(words)
        setattr(args, name, value)
        with pytest.raises(seqtrain.InputError, match=message):
            train.main_gpu(args)


def test_a_missed_gate_raises_from_main_gpu_and_exits_from_cli_main(words):
    words.append("--target_train_loss=0")
    with pytest.raises(seqtrain.GateError):
        train.main_gpu(train.parse_args(words))
    with pytest.raises(SystemExit) as stop:
        train.cli_main(words)
    assert stop.value.code == 3


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        ("train.py", "", "native"),
        ("train.py", "--tpu", "xla"),
        ("train.py", "--num_cores=8", "xla"),
        ("train.py", "--num_cores=8 --use_gpu", "native"),
        ("train_tpu.py", "", "xla"),
        ("train_tpu.py", "--use_gpu", "xla"),
    ],
)
def test_which_way_each_script_goes(words, monkeypatch, script, flags, expected):
    started = []
    monkeypatch.setattr(start, "run_native", lambda *_: started.append("native"))
    monkeypatch.setattr(start, "run_xla", lambda *_: started.append("xla"))
    monkeypatch.setattr(sys, "argv", [script, *words, *flags.split()])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    assert started == [expected]


def test_main_tpu_heeds_xla_use_bf16_without_a_tpu_flag(words, monkeypatch):
    started = []
    monkeypatch.setenv("XLA_USE_BF16", "1")
    monkeypatch.setattr(
        start, "run_xla", lambda work, _: started.append(work.args[0].settings.bf16)
    )
    train.main_tpu(train.parse_args(words))
    assert started == [True]


@without_xla
def test_without_torch_xla_the_error_gives_the_install_command(words, tmp_path):
    with pytest.raises(seqtrain.InputError, match=r"pip install .*torch_xla\[tpu\]"):
        train.main_tpu(train.parse_args(words))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_train_py_draws_a_bar_on_a_terminal_and_passes_its_status_on(words, tmp_path):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    import fcntl
    import struct

    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    command = [
        sys.executable,
        ROOT / "train.py",
        *words,
        "--log-interval=1",
        "--target_train_loss=0",
    ]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, cwd=tmp_path) as job:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
            while chunk := reader.read(4096):
                shown += chunk
    assert job.returncode == 3
    assert b"\repoch 001: " in shown and b"%|" in shown and b"loss=" in shown
    assert b"train_inner" not in shown and b"Traceback" not in shown
    assert record(tmp_path / "run", "result")[0]["status"] == 3


def test_off_a_terminal_there_are_plain_lines(words, capsys):
    train.cli_main([*words, "--log-interval=1"])
    out, err = capsys.readouterr()
    assert out.count("| train_inner | epoch 001:") == 2
    assert "\r" not in out and not err
