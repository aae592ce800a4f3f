"""Runs a check's job under one set-up, in a child process of seqtrain or of fairseq."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from seqtrain.config.parity import Setup
from seqtrain.config.train import TrainSettings
from seqtrain.errors import InputError, Interrupted, SeqtrainError
from seqtrain.io import files
from seqtrain.io.outputs import temporary_directory
from seqtrain.launch.signals import StopSignals
from seqtrain.metrics.curves import Curve, read_curve
from seqtrain.metrics.metrics_file import FILE_NAME
from seqtrain.parity import layers
from seqtrain.parity.job import Job, fairseq_args
from seqtrain.urls import redact, redact_bytes

_LOG = "train.log"
_OWN_CHECKOUT = Path(__file__).parents[2]
_PYTHON_VARIABLES = {
    "xla": "SEQTRAIN_XLA_PYTHON",
    "spmd": "SEQTRAIN_XLA_PYTHON",
    "fairseq": "SEQTRAIN_FAIRSEQ_PYTHON",
}
_PACKAGES = {"xla": "torch_xla", "spmd": "torch_xla", "fairseq": "fairseq"}
# `python -m` would prefer a seqtrain in the working directory to the set-up's.
_RUN_MODULE = (
    "import runpy, sys; sys.path[0] = sys.argv.pop(1);"
    " runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


class CannotRun(InputError):
    """This machine lacks something that a set-up needs."""


class Refused(CannotRun):
    """A set-up's command refused its flags or its input."""


class Crashed(SeqtrainError):
    """A set-up began, and did not finish."""


class SeqtrainRun:
    """Runs `seqtrain train`. A set-up with `resume` stops at update `midway`, and then resumes."""

    def __init__(self, job: Job, setup: Setup, folder: Path, midway: int) -> None:
        self.job, self.setup, self.folder = job, setup, folder
        self._midway = midway

    def curve(self) -> Curve:
        """Run the job unless it has run already, and return its curve."""
        if not self.folder.exists():
            self._train(self.folder, stop=None)
        curve = read_curve(str(self.folder))
        curve.name = self.setup.name
        found = (curve.run.get("backend"), curve.run.get("world_size"))
        if found != (self.setup.device, self.setup.workers):
            raise CannotRun(f"this machine ran it as {found[0]}:{found[1]}")
        if self.setup.resume and not 0 < curve.run.get("num_updates", 0) < curve.end:
            raise Crashed(f"it did not resume from update {self._midway}")
        return curve

    def summaries(self, update: int) -> layers.Summaries:
        """Run the job again up to this update, with the layer probe."""
        folder = self.folder / f"update-{update}"
        if not folder.exists():
            self._train(folder, update, "--probe-layers", str(update))
        return layers.read_summaries(folder / layers.FILE_NAME)

    def export_initial_weights(self) -> Path:
        """Write the weights before the first update as a fairseq checkpoint."""
        folder = self.folder / "start"
        exported = folder / "fairseq.pt"
        if not folder.exists():
            self._start(folder, "--stop-at-update", "0")
            args = ["--path", str(folder / "checkpoint_last.pt"), "--output", str(exported)]
            run_module(self.setup, "seqtrain", ["export", "--format=fairseq", *args], folder / _LOG)
        return exported

    def _train(self, folder: Path, stop: int | None, *args: str) -> None:
        if stop is not None:
            args += ("--stop-at-update", str(stop))
        if self.setup.resume and (stop is None or stop > self._midway):
            self._start(folder, "--stop-at-update", str(self._midway), "--no-epoch-checkpoints")
            self._start(folder, *args, "--no-epoch-checkpoints")
        else:
            self._start(folder, *args, "--no-save")

    def _start(self, folder: Path, *args: str) -> None:
        outputs = ["--save-dir", str(folder), "--metrics-file", str(folder / FILE_NAME)]
        command = ["train", *self.job.args_for(self.setup), *outputs, *args]
        run_module(self.setup, "seqtrain", command, folder / _LOG)


class FairseqRun:
    """Runs fairseq-train with the settings and the initial weights of the `reference` run."""

    def __init__(self, reference: SeqtrainRun, setup: Setup, folder: Path) -> None:
        self._reference, self._setup, self._folder = reference, setup, folder

    def curve(self) -> Curve:
        run_module(self._setup, "fairseq_cli.train", self._args(), self._folder / _LOG)
        curve = read_curve(str(self._folder / _LOG))
        curve.name = self._setup.name
        return curve

    def summaries(self, update: int) -> layers.Summaries:
        output = self._folder / f"update-{update}" / layers.FILE_NAME
        args = [str(update), str(output), *self._args()]
        run_module(self._setup, "seqtrain.parity.fairseq_probe", args, output.parent / _LOG)
        return layers.read_summaries(output)

    def _args(self) -> list[str]:
        reference, setup = self._reference, self._setup
        settings = TrainSettings.from_dict(reference.curve().settings)
        if settings.data is None:
            raise CannotRun("fairseq needs a data directory, not --trainpref")
        args = [
            settings.data,
            *fairseq_args(settings),
            f"--update-freq={reference.job.update_freq(setup)}",
            "--distributed-world-size=1",
            f"--finetune-from-model={reference.export_initial_weights()}",
            f"--save-dir={self._folder}",
            "--no-save",
            "--num-workers=0",
            "--log-format=json",
            "--log-interval=1",
        ]
        if reference.setup.device != "cuda":
            args.append("--cpu")
        if setup.precision not in (None, "fp32"):
            args.append(f"--{setup.precision}")
        return [*args, *setup.flags]


def require_tools(setup: Setup) -> None:
    """Raise CannotRun unless the set-up's checkout, interpreter and device are there."""
    if not (_package_folder(setup) / "__main__.py").is_file():
        raise CannotRun(f"{setup.checkout} is not a checkout of seqtrain")
    package = _PACKAGES.get(setup.device, "torch")
    has_package = f"import importlib.util as u; print(int(bool(u.find_spec({package!r}))))"
    if _query(setup, has_package) != 1:
        remedy = "name an interpreter that has it with python=PATH"
        if setup.device in _PYTHON_VARIABLES:
            remedy += f" or {_PYTHON_VARIABLES[setup.device]}"
        raise CannotRun(f"{_interpreter(setup)} lacks {package}; {remedy}")
    if setup.device == "cuda":
        gpus = _query(setup, "import torch; print(torch.cuda.device_count())")
        if gpus < setup.workers:
            raise CannotRun(f"{gpus} GPUs are visible, and it needs {setup.workers}")


def run_module(setup: Setup, module: str, args: Sequence[str], log: Path) -> None:
    """Run `python -m module args`, appending its output to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with temporary_directory() as code, log.open("a", encoding="utf-8") as output:
        # Link only the package. Its parent may be a site-packages folder with another torch.
        (code / "seqtrain").symlink_to(_package_folder(setup), target_is_directory=True)
        shown = shlex.join([_interpreter(setup), "-m", module, *map(redact, args)])
        print("$", shown, file=output, flush=True)
        command = [_interpreter(setup), "-c", _RUN_MODULE, str(code), module, *args]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        # A check that is cancelled must leave no job running.
        with StopSignals(forward=lambda _: child.terminate()) as signals:
            status = child.wait()
    if setup.checkout or setup.device == "fairseq":
        _redact_files(log, log.with_name(FILE_NAME), log.with_name("config.toml"))
    if signals.received():
        raise Interrupted(signals.received())
    if status == InputError.exit_status:
        raise Refused(_error_in(log))
    if status:
        raise Crashed(f"exit status {status}: {_error_in(log)}")


def _redact_files(*paths: Path) -> None:
    """fairseq and earlier releases write a URL with its credentials."""
    for path in filter(Path.exists, paths):
        files.write_bytes(path, redact_bytes(path.read_bytes()))


def _interpreter(setup: Setup) -> str:
    default = os.environ.get(_PYTHON_VARIABLES.get(setup.device, "")) or sys.executable
    return os.path.expanduser(setup.python or default)


def _package_folder(setup: Setup) -> Path:
    return Path(setup.checkout or _OWN_CHECKOUT).expanduser().absolute() / "seqtrain"


def _query(setup: Setup, program: str) -> int:
    """Run `program` in the set-up's interpreter, and return the number that it prints."""
    try:
        done = subprocess.run(
            [_interpreter(setup), "-c", program], stdin=subprocess.DEVNULL, capture_output=True
        )
        return int(done.stdout.split()[-1])
    except OSError as error:
        raise CannotRun(f"{_interpreter(setup)} does not start: {error.strerror}") from None
    except (IndexError, ValueError):
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CannotRun(
            f"{_interpreter(setup)} is not a working Python. {last_line}".strip()
        ) from None


def _error_in(log: Path) -> str:
    """Return the log's error message with its remedy, or else its last line."""
    text = log.read_text(encoding="utf-8", errors="replace").strip()
    _, found, message = text.rpartition("\nerror: ")
    return " ".join(message.split("\n")[:4]) if found else text.rpartition("\n")[2]
