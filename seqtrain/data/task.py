"""Tasks. A task says which dataset each epoch trains on, and which datasets validate."""

from collections.abc import Callable
from typing import Protocol

from seqtrain.config.train import TrainConfig
from seqtrain.data.dataset import Dataset
from seqtrain.data.directory import DataDirectory
from seqtrain.data.subword_sampling import resampled
from seqtrain.data.vocabulary import Vocabulary


class Task(Protocol):
    @property
    def vocabulary(self) -> Vocabulary:
        """That of the datasets' ids."""

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        """From now on, give the text in the ids of a model's vocabulary."""

    def fingerprint(self) -> str:
        """Changes when the training data does."""

    def training_set(self, epoch: int) -> Dataset:
        """A pure function of the epoch, from 1. The same object while the pairs are the same."""

    def validation_sets(self) -> list[Dataset]:
        """The first decides the best checkpoint."""


class TranslationTask:
    """One language pair, from a data directory."""

    def __init__(self, cfg: TrainConfig) -> None:
        self._cfg, self._directory = cfg, DataDirectory(cfg.data)
        self._sampled: tuple[int, Dataset] | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self._directory.vocabulary

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._directory, self._sampled = self._directory.remapped_to(vocabulary), None

    def fingerprint(self) -> str:
        return self._directory.fingerprint(self._cfg.job.train_subset)

    def training_set(self, epoch: int) -> Dataset:
        cfg = self._cfg
        plain = self._directory.training(
            cfg.job.train_subset, epoch, cfg.model.max_source_positions
        )
        if not cfg.data.samples_subwords:
            return plain
        if self._sampled is None or self._sampled[0] != epoch:
            self._sampled = epoch, resampled(plain, self.vocabulary, cfg.data, cfg.job.seed, epoch)
        return self._sampled[1]

    def validation_sets(self) -> list[Dataset]:
        cfg = self._cfg
        return self._directory.validation_subsets(cfg.validation, cfg.model.max_source_positions)


TASKS: dict[str, Callable[[TrainConfig], Task]] = {"translation": TranslationTask}
"""What --task chooses from."""
