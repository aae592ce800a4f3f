"""The one job of a check, and the flags that run it under each set-up."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from seqtrain.config.metrics import GateOptions
from seqtrain.config.optim import PRECISION_SWITCHES
from seqtrain.config.options import declarations, flag_of
from seqtrain.config.parity import Setup
from seqtrain.config.resolve import parse_train_settings
from seqtrain.config.train import ProbeOptions, TrainSettings
from seqtrain.errors import InputError

DEFAULT_UPDATES = 50
_DEVICE_FLAGS = (
    *("tpu", "use_gpu", "num_cores", "spmd", "nprocs_per_node", "distributed_world_size"),
    *("distributed_init_method", "distributed_rank", "distributed_no_spawn"),
)
_OUTPUT_FLAGS = ("metrics_file", "log_file", "tensorboard_logdir", "wandb_project")


@dataclass(frozen=True)
class Job:
    words: tuple[str, ...]
    """The flags of `seqtrain train` that all set-ups share."""
    workers: int
    """How many workers' batches make an update, before the job's own --update-freq."""

    @classmethod
    def across(cls, setups: Sequence[Setup], words: Sequence[str]) -> "Job":
        job = cls(tuple(words), math.lcm(*(setup.workers for setup in setups)))
        _refuse_what_check_decides(job.settings, setups)
        if not (job.settings.max_update or job.settings.max_epoch):
            job = job.with_flags("--max-update", str(DEFAULT_UPDATES))
        for setup in setups:
            job._check_own_flags(setup)
        return job

    def _check_own_flags(self, setup: Setup) -> None:
        """A typo is no reason to skip an optional set-up. Other code may know other flags."""
        if setup.flags and setup.device != "fairseq" and not setup.checkout:
            parse_train_settings(self.words_for(setup))

    @property
    def settings(self) -> TrainSettings:
        return parse_train_settings(self.words)

    def with_flags(self, *words: str) -> "Job":
        return dataclasses.replace(self, words=(*self.words, *words))

    def update_freq(self, setup: Setup) -> str:
        """Fewer workers add up more batches each, so that every update has the same batches."""
        return ",".join(str(n * self.workers // setup.workers) for n in self.settings.update_freq)

    def words_for(self, setup: Setup) -> list[str]:
        words = [*self.words, *_device_words(setup), "--update-freq", self.update_freq(setup)]
        if setup.precision:
            switches = sorted(self.settings.given & PRECISION_SWITCHES.keys())
            words += [*(flag_of(f"no_{name}") for name in switches), "--precision", setup.precision]
        return [*words, *setup.flags]


def _device_words(setup: Setup) -> list[str]:
    count = str(setup.workers)
    return {
        "cpu": ["--cpu", "--distributed-world-size", count],
        "cuda": ["--no-cpu", "--distributed-world-size", count, "--portable-attention-dropout"],
        "xla": ["--no-cpu", "--num-cores", count],
        "spmd": ["--no-cpu", "--num-cores", count, "--spmd"],
    }[setup.device]


def _refuse_what_check_decides(settings: TrainSettings, setups: Sequence[Setup]) -> None:
    gates = [d.name for group in (GateOptions, ProbeOptions) for d in declarations(group)]
    reasons = {
        **dict.fromkeys(_DEVICE_FLAGS, "Name devices and workers in --across."),
        **dict.fromkeys(_OUTPUT_FLAGS, "--save-dir keeps each set-up's log and record."),
        **dict.fromkeys(gates, "It belongs to a single run: give it to `seqtrain train`."),
    }
    if any(setup.device == "cuda" for setup in setups):
        reasons["cpu"] = "A set-up asks for cuda."
    if any(setup.resume or setup.device == "fairseq" for setup in setups):
        reasons["no_save"] = "The set-ups resume and fairseq need a checkpoint."
    for name in sorted(settings.given & reasons.keys()):
        raise InputError(f"`seqtrain check` cannot take {flag_of(name)}.", reasons[name])
