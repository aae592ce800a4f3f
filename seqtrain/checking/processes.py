"""Runs a set-up's commands, with its interpreter and its copy of seqtrain."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from seqtrain.config.check import Setup
from seqtrain.errors import InputError, Interrupted, SeqtrainError

OWN_CHECKOUT = Path(__file__).parents[2]
PYTHON_VARIABLES = {
    "xla": "SEQTRAIN_XLA_PYTHON",
    "spmd": "SEQTRAIN_XLA_PYTHON",
    "fairseq": "SEQTRAIN_FAIRSEQ_PYTHON",
}
PACKAGES = {"xla": "torch_xla", "spmd": "torch_xla", "fairseq": "fairseq"}
# `python -m` would prefer a seqtrain in the working directory to the set-up's.
RUN_MODULE = (
    "import runpy, sys; sys.path[0] = sys.argv.pop(1);"
    " runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


class CannotRun(InputError):
    """A set-up lacks something here. That says nothing about its results."""


class Refused(CannotRun):
    """Its command turned down its flags or its input."""


class Crashed(SeqtrainError):
    """A set-up began, and did not finish."""


def python_of(setup: Setup) -> str:
    default = os.environ.get(PYTHON_VARIABLES.get(setup.device, "")) or sys.executable
    return os.path.expanduser(setup.python or default)


def require_tools(setup: Setup) -> None:
    """Raise CannotRun unless the set-up's checkout, interpreter and device are there."""
    if not (_package_of(setup) / "__main__.py").is_file():
        raise CannotRun(f"{setup.checkout} is not a checkout of seqtrain")
    package = PACKAGES.get(setup.device, "torch")
    if _ask(setup, f"import importlib.util as u; print(int(bool(u.find_spec({package!r}))))") != 1:
        remedy = "name an interpreter that has it with python=PATH"
        if setup.device in PYTHON_VARIABLES:
            remedy += f" or {PYTHON_VARIABLES[setup.device]}"
        raise CannotRun(f"{python_of(setup)} lacks {package}; {remedy}")
    if setup.device == "cuda":
        gpus = _ask(setup, "import torch; print(torch.cuda.device_count())")
        if gpus < setup.workers:
            raise CannotRun(f"{gpus} GPUs are visible, and it needs {setup.workers}")


def run_module(setup: Setup, module: str, words: Sequence[str], log: Path) -> None:
    """Run `python -m module words`, appending its output to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as code, log.open("a", encoding="utf-8") as output:
        # The package alone: its parent may be a site-packages, with another torch in it.
        Path(code, "seqtrain").symlink_to(_package_of(setup), target_is_directory=True)
        print("$", shlex.join([python_of(setup), "-m", module, *words]), file=output, flush=True)
        command = [python_of(setup), "-c", RUN_MODULE, code, module, *words]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        with _stopping_together(child):
            status = child.wait()
    if status == InputError.exit_status:
        raise Refused(_last_words(log))
    if status:
        raise Crashed(f"exit status {status}: {_last_words(log)}")


def _package_of(setup: Setup) -> Path:
    return Path(setup.checkout or OWN_CHECKOUT).expanduser().absolute() / "seqtrain"


def _ask(setup: Setup, program: str) -> int:
    try:
        done = subprocess.run(
            [python_of(setup), "-c", program], stdin=subprocess.DEVNULL, capture_output=True
        )
        return int(done.stdout.split()[-1])
    except OSError as error:
        raise CannotRun(f"{python_of(setup)} does not start: {error.strerror}") from None
    except (IndexError, ValueError):
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CannotRun(f"{python_of(setup)} is not a working Python. {said}".strip()) from None


def _last_words(log: Path) -> str:
    """Our own message with its remedy, or else the last line, as of a traceback."""
    text = log.read_text(encoding="utf-8", errors="replace").strip()
    _, found, message = text.rpartition("\nerror: ")
    return " ".join(message.split("\n")[:4]) if found else text.rpartition("\n")[2]


@contextmanager
def _stopping_together(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """A check that is cancelled leaves no job behind."""

    def stop(number: int, _: object) -> None:
        raise Interrupted(number)

    may_handle = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, stop) if may_handle else None
    try:
        yield
    finally:
        if may_handle:
            signal.signal(signal.SIGTERM, before)
        child.terminate()
        child.wait()
