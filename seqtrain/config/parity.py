"""The settings of `compare`, `plot`, `check` and `selftest`, and the set-ups of --across."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from seqtrain.config.declarations import REQUIRED, declarations, option
from seqtrain.config.devices import DeviceOptions
from seqtrain.config.metrics import ReportOptions, ToleranceOptions
from seqtrain.config.options import Options
from seqtrain.errors import InputError

PICTURE_FORMATS = ("png", "svg", "html")


@dataclass(kw_only=True)
class CompareSettings(ToleranceOptions, ReportOptions):
    """Compare two runs, or two checkpoints; exit 3 if they differ."""

    examples = """
        seqtrain compare run other-run
        seqtrain compare run/checkpoint_last.pt other-run/checkpoint_last.pt
    """
    common_flags = ("first_update", "last_update", "loss_tolerance", "junit_xml")

    a: str = option(
        REQUIRED,
        "a save directory, a metrics file, a fairseq JSON log or a checkpoint",
        positional=True,
        path="A",
    )
    b: str = option(REQUIRED, "the run or checkpoint to compare it with", positional=True, path="B")
    first_update: int | None = option(None, "leave out the updates before this one", at_least=1)
    last_update: int | None = option(
        None, "leave out the updates after this one, which both runs must reach", at_least=1
    )
    weight_tolerance: float | None = option(
        None, "for checkpoints: how far a tensor may differ, as a share of its norm", at_least=0
    )

    def check(self) -> None:
        if self.last_update is not None and (self.first_update or 1) > self.last_update:
            raise InputError("--first-update comes after --last-update.")


@dataclass(kw_only=True)
class PlotSettings(Options):
    """Draw the curves of runs."""

    examples = """
        seqtrain plot run -o curves.png
        seqtrain plot run other-run --labels old new --metric loss chrf -o both.html
    """
    common_flags = ("output", "metric", "labels")

    runs: list[str] = option(
        REQUIRED,
        "save directories, metrics files or fairseq JSON logs",
        positional=True,
        path="RUN",
    )
    output: str = option(
        REQUIRED, "a .png, .svg or .html file", path="FILE", aliases=("-o",), output=True
    )
    metric: list[str] = option(
        [],
        "the panels: lr, gnorm, wps, difference, or a validation metric such as loss or chrf, "
        "which NAME-time draws against time (default: all there are, but nll_loss and ppl)",
        metavar="NAME",
    )
    labels: list[str] = option([], "a name for each run, in place of its path", metavar="NAME")

    @property
    def picture_format(self) -> str:
        return self.output.rpartition(".")[2].lower()

    def check(self) -> None:
        if self.picture_format not in PICTURE_FORMATS:
            raise InputError("--output must end in .png, .svg or .html.", path=self.output)
        if self.labels and len(self.labels) != len(self.runs):
            raise InputError(f"--labels has {len(self.labels)} names for {len(self.runs)} runs.")


DEVICES = ("cpu", "cuda", "xla", "spmd")
PRECISIONS = ("fp32", "bf16", "fp16")
# This matches any comma outside brackets, so --adam-betas=(0.9,0.98) stays whole.
BETWEEN_SETUPS = r",(?![^(]*\))"
SYNTAX = (
    "A set-up is parts joined by +: cpu[:N], cuda[:N], xla[:N], spmd[:N] or fairseq;"
    " fp32, bf16 or fp16; resume; python=PATH; checkout=DIR; --FLAG[=VALUE]; optional."
)


@dataclass(frozen=True, kw_only=True)
class Setup:
    name: str
    device: str
    """One of DEVICES, or fairseq."""
    workers: int = 1
    precision: str | None = None
    resume: bool = False
    optional: bool = False
    python: str | None = None
    checkout: str | None = None
    flags: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class CheckSettings(ToleranceOptions, ReportOptions):
    """Run one job under several set-ups, and compare each with the first; exit 3 if they differ.

    All other flags are those of `seqtrain train`. The job ends at update 50 unless it names
    --max-update or --max-epoch.
    """

    examples = """
        seqtrain check data-bin --across cpu,cpu:2,resume,bf16,cuda+optional \\
            --arch transformer_tiny --optimizer adam --lr 0.001 --max-tokens 1024
    """
    common_flags = ("across", "save_dir", "loss_tolerance", "junit_xml", "markdown")

    data: str | None = option(None, "data directory", positional=True, path="DATA")
    across: str = option(REQUIRED, f"the set-ups. {SYNTAX}", metavar="SETUP,SETUP,...")
    save_dir: str | None = option(
        None, "keep each set-up's log and metrics file in a new folder here", path="DIR"
    )

    @property
    def setups(self) -> list[Setup]:
        setups: list[Setup] = []
        for name in re.split(BETWEEN_SETUPS, self.across):
            setups.append(_setup(name.strip(), setups[0] if setups else None))
        return setups

    def check(self) -> None:
        if len(self.setups) < 2:
            raise InputError("--across needs two set-ups or more.", "For example: cpu,cpu:2")
        if self.setups[0].device == "fairseq":
            raise InputError("fairseq cannot be the first set-up.", "For example: cpu,fairseq")
        if self.save_dir is not None and "://" in self.save_dir:
            raise InputError("`seqtrain check` needs a local --save-dir.", path=self.save_dir)


@dataclass(kw_only=True)
class SelftestOptions(Options):
    """Self-test."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "the format to test; auto is the fastest that is safe on the device"
    )


@dataclass(kw_only=True)
class SelftestSettings(SelftestOptions, DeviceOptions):
    """Check this machine's device against the CPU and time it, with no data and no network."""

    examples = """
        seqtrain selftest
        seqtrain selftest --tpu --precision bf16
    """
    common_flags = ("precision", "cpu", "tpu")


def split_flags(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split argv into the words of CheckSettings, whose flags take one value, and of training."""
    check_flags = {declaration.flag for declaration in declarations(CheckSettings)}
    check_words: list[str] = []
    training: list[str] = []
    awaits_value = False
    for word in argv:
        flag, equals, _ = word.partition("=")
        is_check_flag = flag.startswith("--") and flag.replace("_", "-") in check_flags
        is_for_check = is_check_flag or awaits_value or word in ("-h", "--help")
        (check_words if is_for_check else training).append(word)
        awaits_value = is_check_flag and not equals
    return check_words, training


def _setup(name: str, first: Setup | None) -> Setup:
    """Parse a set-up. If it names no device, it takes the first one's device and interpreter."""
    parts = name.split("+")
    fields: dict[str, Any] = {}
    for part in (part for part in parts if not part.startswith("--")):
        meaning = _meaning(part)
        if not meaning or fields.keys() & meaning.keys():
            raise InputError(f"cannot use {part!r} in the set-up {name!r}.", SYNTAX)
        fields |= meaning
    if "device" not in fields and first is not None:
        fields = {"device": first.device, "workers": first.workers, "python": first.python} | fields
    flags = [part for part in parts if part.startswith("--")]
    fields.setdefault("device", "cpu")
    setup = Setup(name=name, flags=flags, **fields)
    if setup.device == "fairseq" and (setup.resume or setup.checkout):
        raise InputError(f"fairseq takes neither resume nor checkout=, as in {name!r}.", SYNTAX)
    return setup


def _meaning(part: str) -> dict[str, Any]:
    key, _, path = part.partition("=")
    device, colon, count = part.partition(":")
    if key in ("python", "checkout") and path:
        return {key: path}
    if part in ("resume", "optional"):
        return {part: True}
    if part in PRECISIONS:
        return {"precision": part}
    if part == "fairseq" or (device in DEVICES and not colon):
        return {"device": part}
    if device in DEVICES and count.isdecimal() and int(count) > 0:
        return {"device": device, "workers": int(count)}
    return {}
