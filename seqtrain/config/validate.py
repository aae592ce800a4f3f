"""The settings of `validate`."""

from dataclasses import dataclass

from seqtrain.config.batching import BatchOptions, ValidBatchOptions
from seqtrain.config.data import DataOptions
from seqtrain.config.decoding import PathOptions
from seqtrain.config.devices import DeviceOptions
from seqtrain.config.logging import BasicLogOptions
from seqtrain.config.no_ops import InferenceNoOpOptions
from seqtrain.config.options import Options, option
from seqtrain.config.train import ValidSubsetOptions
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class _Limits(Options):
    """Length limits and order."""

    max_source_positions: int | None = option(
        None, "longest source, if below the model's own limit", at_least=1
    )
    max_target_positions: int | None = option(None, "the same for targets", at_least=1)
    seed: int = option(1, "decides which pairs of equal length share a batch", at_least=0)


@dataclass(kw_only=True)
class ValidateSettings(
    DataOptions,
    PathOptions,
    ValidSubsetOptions,
    BatchOptions,
    ValidBatchOptions,
    _Limits,
    DeviceOptions,
    BasicLogOptions,
    InferenceNoOpOptions,
):
    """Measure a checkpoint's loss, under the criterion that it was trained with."""

    def check(self) -> None:
        if len(self.paths) > 1:
            raise InputError("validate measures one model.", "Give --path one file.")
