"""Tasks, which choose the pairs to train and validate on. `--task NAME` selects module NAME."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from seqtrain.config.multilingual import FAIRSEQ_TASKS, TASKS
from seqtrain.config.train import TrainConfig, TrainSettings
from seqtrain.data.dataset import Dataset
from seqtrain.data.model_input import ModelInput

_BY_MODULE: dict[str, type["Task"]] = {}


class Task(ABC):
    def __init_subclass__(cls) -> None:
        _BY_MODULE[cls.__module__] = cls

    def __init__(self, cfg: TrainConfig, data: ModelInput) -> None:
        self.cfg, self.data = cfg, data
        self.vocabulary = data.vocabulary
        """The vocabulary that the datasets' token ids refer to."""

    @abstractmethod
    def training_set(self, epoch: int) -> Dataset:
        """Return the pairs of an epoch (from 1), as a pure function of the seed and the epoch.

        Return the same object while the pairs are the same, so that they are batched only once.
        """

    @abstractmethod
    def validation_sets(self) -> list[Dataset]:
        """Return the subsets. The first one (its directions' mean) picks the best checkpoint."""

    def held_out(self, pairs: Dataset) -> Dataset:
        """Return a validation or test subset as this task poses it.

        Validation, `validate` and `generate` all call this, so it must not depend on the epoch.
        """
        return pairs

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash that changes when the training data does."""


def as_trained(pairs: Dataset, data: ModelInput, settings: Mapping[str, Any]) -> Dataset:
    """Return a subset as it is posed by the task of a model with these stored settings."""
    if settings.get("task") not in set(TASKS) - set(FAIRSEQ_TASKS):
        return pairs
    cfg = TrainConfig.of(TrainSettings.from_dict(settings), data.directory.options.data)
    return build_task(cfg, data).held_out(pairs)


def build_task(cfg: TrainConfig, data: ModelInput) -> Task:
    name = "translation" if cfg.data.task in FAIRSEQ_TASKS else cfg.data.task
    return _BY_MODULE[import_module(f"{__name__}.{name}").__name__](cfg, data)
