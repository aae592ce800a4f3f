"""A job's settings as the flags of the real fairseq-train."""

from collections.abc import Iterator
from typing import Any

from seqtrain.checking.processes import CannotRun
from seqtrain.config.batching import BatchOptions, ValidBatchOptions
from seqtrain.config.data import DataOptions
from seqtrain.config.model import ModelOptions
from seqtrain.config.numerics import ClipOptions
from seqtrain.config.optimization import LossOptions, ScheduleOptions
from seqtrain.config.options import declarations, flag_of
from seqtrain.config.train import TrainSettings, ValidationOptions

# The groups that decide the curve. What fairseq lacks of them, it refuses by name.
GROUPS = (
    *(DataOptions, BatchOptions, ModelOptions, LossOptions, ScheduleOptions, ClipOptions),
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
