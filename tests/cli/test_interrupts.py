"""Ctrl-C while an entry point is still importing, and an import of torch that fails."""

import configparser
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, child_environment

pytestmark = pytest.mark.slow

# Some libraries turn the KeyboardInterrupt into another error, as this hook does.
INTERRUPTS_AN_IMPORT = """
import signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)

def hook(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("the C extensions did not load") from None

sys.addaudithook(hook)
"""


def console_script():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    module, function = setup["options.entry_points"]["console_scripts"].split()[-1].split(":")
    return ["-c", f"from {module} import {function}; {function}()"]


def run(folder, words):
    environment = child_environment()
    environment["PYTHONPATH"] = f"{folder}:{environment['PYTHONPATH']}"
    command = [sys.executable, *words]
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("words", "module"),
    [
        (console_script(), "seqtrain.errors"),
        (["-m", "seqtrain"], "seqtrain.errors"),
        ([ROOT / "train.py"], "seqtrain.errors"),
        ([ROOT / "train_tpu.py"], "seqtrain.errors"),
        ([ROOT / "scripts/launch_tpu_pod"], "seqtrain.errors"),
        (["-m", "seqtrain", "compare", "a", "b"], "seqtrain.parity.comparison"),
    ],
)
def test_s81_ctrl_c_during_an_import_gives_130_and_no_traceback(tmp_path, words, module):
    (tmp_path / "sitecustomize.py").write_text(INTERRUPTS_AN_IMPORT.format(module=module))
    done = run(tmp_path, words)
    assert (done.returncode, done.stderr) == (130, "")


def test_an_extension_that_keeps_torch_from_loading_gets_a_fresh_environment(tmp_path):
    (tmp_path / "torch_tpu.py").write_text("raise ImportError('undefined symbol')")
    (info := tmp_path / "torch_tpu-0.3.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_tpu\nVersion: 0.3.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_tpu = torch_tpu:load\n")
    done = run(tmp_path, ["-m", "seqtrain", "selftest", "--cpu"])
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "extension torch_tpu fails" in done.stderr and "fresh environment" in done.stderr
