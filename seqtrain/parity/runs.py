"""Runs a check's job under one set-up, with seqtrain or with fairseq."""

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
from typing import Any, Protocol

from seqtrain.config.data import BatchOptions, DataOptions, ValidBatchOptions
from seqtrain.config.model import ModelOptions
from seqtrain.config.optim import ClipOptions, CriterionOptions, ScheduleOptions
from seqtrain.config.options import declarations, flag_of
from seqtrain.config.parity import Setup
from seqtrain.config.train import TrainSettings, ValidationOptions
from seqtrain.errors import InputError, Interrupted, SeqtrainError
from seqtrain.metrics.curves import Curve, read_curve
from seqtrain.metrics.record import FILE_NAME
from seqtrain.parity import layers
from seqtrain.parity.job import Job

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


# The groups that decide the curve. What fairseq lacks of them, it refuses by name.
GROUPS = (
    *(DataOptions, BatchOptions, ModelOptions, CriterionOptions, ScheduleOptions, ClipOptions),
    *(ValidationOptions, ValidBatchOptions),
)
# Our defaults are fairseq's, except that it has none for the first.
ALWAYS = ("optimizer", "seed", "train_subset")
NEVER = ("data", "arch", "update_freq", "max_shapes", "log_norm_ratio")


def fairseq_flags(settings: TrainSettings) -> list[str]:
    """The model's sizes are spelt out, as fairseq lacks some of our architectures."""
    if settings.data is None:
        raise CannotRun("fairseq needs a data directory, not --trainpref")
    names = {
        d.name
        for group in GROUPS
        for d in declarations(group)
        # One width defaults to another in fairseq, so none can be left out.
        if getattr(settings, d.name) != d.default or d.name.endswith("embed_dim")
    }
    chosen = sorted(names.union(ALWAYS).difference(NEVER))
    words = [word for name in chosen for word in _words(name, settings)]
    return [settings.data, "--arch", "transformer", *words]


def _words(name: str, settings: TrainSettings) -> Iterator[str]:
    value: Any = getattr(settings, name)
    if name == "min_lr" and settings.lr_scheduler != "cosine":
        name = "stop_min_lr"
    if name == "left_pad_source":  # fairseq's switch turns it off
        value = not value
    if name == "total_num_update":
        value = int(value)
    if value is True:
        yield flag_of(name)
    elif isinstance(value, list):
        yield f"{flag_of(name)}={','.join(map(str, value))}"
    elif value is not False and value is not None:
        yield f"{flag_of(name)}={value}"


LOG = "train.log"


class Run(Protocol):
    def curve(self) -> Curve:
        """Run the job, once."""

    def summaries(self, update: int) -> layers.Summaries:
        """Run it again up to this update, and look at its layers."""


class OwnRun:
    def __init__(self, job: Job, setup: Setup, folder: Path, midway: int) -> None:
        self.job, self.setup, self.folder = job, setup, folder
        self._midway = midway

    def curve(self) -> Curve:
        if not self.folder.exists():
            self._train(self.folder, stop=None)
        curve = read_curve(str(self.folder))
        curve.name = self.setup.name
        found = (curve.run.get("backend"), curve.run.get("world_size"))
        if found != (self.setup.device, self.setup.workers):
            raise CannotRun(f"this machine ran it as {found[0]}:{found[1]}")
        if self.setup.resume and not 0 < curve.run.get("num_updates", 0) < curve.end:
            raise Crashed(f"it did not go on from update {self._midway}")
        return curve

    def summaries(self, update: int) -> layers.Summaries:
        folder = self.folder / f"update-{update}"
        if not folder.exists():
            self._train(folder, update, "--probe-layers", str(update))
        return layers.read_summaries(folder / layers.FILE_NAME)

    def export_start(self) -> Path:
        """The weights before the first update, as a checkpoint for fairseq."""
        folder = self.folder / "start"
        exported = folder / "fairseq.pt"
        if not folder.exists():
            self._start(folder, "--stop-at-update", "0")
            words = ["--path", str(folder / "checkpoint_last.pt"), "--output", str(exported)]
            run_module(self.setup, "seqtrain", ["export", "--format=fairseq", *words], folder / LOG)
        return exported

    def _train(self, folder: Path, stop: int | None, *words: str) -> None:
        if stop is not None:
            words += ("--stop-at-update", str(stop))
        if self.setup.resume and (stop is None or stop > self._midway):
            self._start(folder, "--stop-at-update", str(self._midway), "--no-epoch-checkpoints")
            self._start(folder, *words, "--no-epoch-checkpoints")
        else:
            self._start(folder, *words, "--no-save")

    def _start(self, folder: Path, *words: str) -> None:
        places = ["--save-dir", str(folder), "--metrics-file", str(folder / FILE_NAME)]
        command = ["train", *self.job.words_for(self.setup), *places, *words]
        run_module(self.setup, "seqtrain", command, folder / LOG)


class FairseqRun:
    def __init__(self, reference: OwnRun, setup: Setup, folder: Path) -> None:
        self._reference, self._setup, self._folder = reference, setup, folder

    def curve(self) -> Curve:
        run_module(self._setup, "fairseq_cli.train", self._flags(), self._folder / LOG)
        curve = read_curve(str(self._folder / LOG))
        curve.name = self._setup.name
        return curve

    def summaries(self, update: int) -> layers.Summaries:
        output = self._folder / f"update-{update}" / layers.FILE_NAME
        words = [str(update), str(output), *self._flags()]
        run_module(self._setup, "seqtrain.parity.fairseq_probe", words, output.parent / LOG)
        return layers.read_summaries(output)

    def _flags(self) -> list[str]:
        job, setup = self._reference.job, self._setup
        return [
            *fairseq_flags(TrainSettings.from_dict(self._reference.curve().settings)),
            *("--update-freq", job.update_freq(setup), "--distributed-world-size", "1"),
            *("--finetune-from-model", str(self._reference.export_start())),
            *("--save-dir", str(self._folder), "--no-save", "--num-workers", "0"),
            *("--log-format", "json", "--log-interval", "1"),
            *([] if self._reference.setup.device == "cuda" else ["--cpu"]),
            *([] if setup.precision in (None, "fp32") else [f"--{setup.precision}"]),
            *setup.flags,
        ]
