"""Builds the flags that run a check's job under each set-up, in seqtrain or in fairseq."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from seqtrain.config.conditions import flag_of
from seqtrain.config.data import BatchOptions, DataOptions, ValidBatchOptions
from seqtrain.config.declarations import declarations, names_in
from seqtrain.config.metrics import GateOptions
from seqtrain.config.model import ARCHITECTURES, ModelOptions
from seqtrain.config.optim import PRECISION_SWITCHES, ClipOptions, CriterionOptions, ScheduleOptions
from seqtrain.config.parity import Setup
from seqtrain.config.recipes import RECIPES
from seqtrain.config.sources import Sources, given_values, parse_train_settings
from seqtrain.config.train import ProbeOptions, TrainSettings, ValidationOptions
from seqtrain.errors import InputError

_DEFAULT_UPDATES = 50
_DEVICE_FLAGS = (
    "tpu",
    "use_gpu",
    "num_cores",
    "spmd",
    "nprocs_per_node",
    "distributed_world_size",
    "distributed_init_method",
    "distributed_rank",
    "distributed_no_spawn",
)
_OUTPUT_FLAGS = ("metrics_file", "log_file", "tensorboard_logdir", "wandb_project")

# fairseq gets the options that affect the curve, and reports any that it does not know.
_FAIRSEQ_GROUPS = (
    DataOptions,
    BatchOptions,
    ModelOptions,
    CriterionOptions,
    ScheduleOptions,
    ClipOptions,
    ValidationOptions,
    ValidBatchOptions,
)
# Other options are passed only if they are not at their defaults, which are also fairseq's.
_FAIRSEQ_ALWAYS = ("optimizer", "seed", "train_subset")
_FAIRSEQ_NEVER = ("data", "arch", "update_freq", "max_shapes", "log_norm_ratio")


@dataclass(frozen=True)
class Job:
    args: tuple[str, ...]
    """The flags of `seqtrain train` that all set-ups share."""
    workers: int
    """Each update takes the batches of this many workers, times the job's own --update-freq."""

    @classmethod
    def across(cls, setups: Sequence[Setup], args: Sequence[str]) -> "Job":
        job = cls(tuple(args), math.lcm(*(setup.workers for setup in setups)))
        _refuse_reserved_flags(job.settings, setups)
        if not (job.settings.max_update or job.settings.max_epoch):
            job = job.with_flags("--max-update", str(_DEFAULT_UPDATES))
        for setup in setups:
            job._check_setup_flags(setup)
        return job

    def _check_setup_flags(self, setup: Setup) -> None:
        """Refuse a mistyped flag now, or it would only cause an optional set-up to be skipped."""
        # fairseq and other checkouts have flags that this parser does not know.
        if setup.flags and setup.device != "fairseq" and not setup.checkout:
            parse_train_settings(self.args_for(setup))

    @property
    def settings(self) -> TrainSettings:
        """The flags, with the values of a recipe that they name."""
        flags = given_values(parse_train_settings(self.args))
        recipe, arch = flags.get("recipe"), flags.get("arch")
        if arch not in ARCHITECTURES:  # only the checkpoint can tell its sizes
            flags.pop("arch", None)
        return Sources(flags, recipe, RECIPES.get(recipe or "", {})).merged()

    def with_flags(self, *args: str) -> "Job":
        return dataclasses.replace(self, args=(*self.args, *args))

    def update_freq(self, setup: Setup) -> str:
        """Fewer workers each accumulate more batches, so that all set-ups make the same updates."""
        return ",".join(str(n * self.workers // setup.workers) for n in self.settings.update_freq)

    def args_for(self, setup: Setup) -> list[str]:
        args = [*self.args, *_device_args(setup), "--update-freq", self.update_freq(setup)]
        if setup.precision:
            switches = sorted(self.settings.given & PRECISION_SWITCHES.keys())
            args += [*(flag_of(f"no_{name}") for name in switches), "--precision", setup.precision]
        return [*args, *setup.flags]


def _device_args(setup: Setup) -> list[str]:
    count = str(setup.workers)
    return {
        "cpu": ["--cpu", "--distributed-world-size", count],
        "cuda": ["--no-cpu", "--distributed-world-size", count],
        "xla": ["--no-cpu", "--num-cores", count],
        "spmd": ["--no-cpu", "--num-cores", count, "--spmd"],
    }[setup.device]


def _refuse_reserved_flags(settings: TrainSettings, setups: Sequence[Setup]) -> None:
    """Refuse the flags that `check` sets itself, or that make sense only for a single run."""
    gates = names_in(GateOptions, ProbeOptions)
    reasons = {
        **dict.fromkeys(_DEVICE_FLAGS, "Name devices and workers in --across."),
        **dict.fromkeys(_OUTPUT_FLAGS, "--save-dir keeps each set-up's log and metrics file."),
        **dict.fromkeys(gates, "It belongs to a single run: give it to `seqtrain train`."),
    }
    if any(setup.device == "cuda" for setup in setups):
        reasons["cpu"] = "A set-up asks for cuda."
    if any(setup.resume or setup.device == "fairseq" for setup in setups):
        reasons["no_save"] = "The set-ups resume and fairseq need a checkpoint."
    if refused := settings.given & reasons.keys():
        name = min(refused)
        raise InputError(f"`seqtrain check` cannot take {flag_of(name)}.", reasons[name])


def fairseq_args(settings: TrainSettings) -> list[str]:
    """Return fairseq-train's flags. They give every size, as it lacks some architectures."""
    names = {
        d.name
        for group in _FAIRSEQ_GROUPS
        for d in declarations(group)
        # One width defaults to another in fairseq, so none can be left out.
        if getattr(settings, d.name) != d.default or d.name.endswith("embed_dim")
    }
    chosen = sorted(names.union(_FAIRSEQ_ALWAYS).difference(_FAIRSEQ_NEVER))
    flags = [flag for name in chosen for flag in _fairseq_flag(name, settings)]
    return ["--arch", "transformer", *flags]


def _fairseq_flag(name: str, settings: TrainSettings) -> Iterator[str]:
    value: Any = getattr(settings, name)
    if name == "min_lr" and settings.lr_scheduler != "cosine":
        name = "stop_min_lr"
    if name == "left_pad_source":  # In fairseq, giving this flag turns left padding off.
        value = not value
    if name == "total_num_update":
        value = int(value)
    if value is True:
        yield flag_of(name)
    elif isinstance(value, list):
        yield f"{flag_of(name)}={','.join(map(str, value))}"
    elif value is not False and value is not None:
        yield f"{flag_of(name)}={value}"
