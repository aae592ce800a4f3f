"""The training data loader. It yields each epoch's batches, one update's worth at a time."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from seqtrain.backends.base import Backend
from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch, Shape
from seqtrain.data.dataset import Dataset
from seqtrain.data.sampler import BatchSampler, EpochBatches, load_steps
from seqtrain.data.tasks import Task
from seqtrain.data.text_profile import TextProfile

logger = logging.getLogger(__name__)


class TrainBatches(NamedTuple):
    """This worker's batches for one update, and their position in the epoch."""

    rounds: list[list[Batch]]
    """For each accumulation round, one batch for each of the worker's ranks."""
    epoch: int
    step: int
    """The step's number within the epoch, counted from 1."""
    steps_in_epoch: int
    update_freq: int
    start: int
    end: int
    """The positions before and after this update, counted in the batches of all workers."""
    batches_in_epoch: int

    @property
    def ends_epoch(self) -> bool:
        return self.end == self.batches_in_epoch

    @property
    def share_before(self) -> float:
        return self.start / self.batches_in_epoch

    @property
    def share_after(self) -> float:
        return self.end / self.batches_in_epoch


class TrainLoader:
    def __init__(self, cfg: TrainConfig, task: Task, backend: Backend) -> None:
        self._cfg, self._task, self._backend = cfg, task, backend
        self._dataset: Dataset | None = None
        self._sampler: BatchSampler | None = None
        self._seen_shapes: set[Shape] = set()
        self.text_profile = TextProfile()
        """The facts about this epoch's text that a checkpoint stores."""

    def batches_in(self, epoch: int) -> int:
        return len(self._epoch(epoch)[1])

    def new_shapes(self, epoch: int) -> list[Shape]:
        """Return the epoch's batch shapes that no earlier call has returned."""
        shapes = [shape for shape in self._epoch(epoch)[0].shapes if shape not in self._seen_shapes]
        self._seen_shapes.update(shapes)
        return shapes

    def rest_of_epoch(self, epoch: int, position: int) -> Iterator[TrainBatches]:
        _, batches = self._epoch(epoch)
        update_freq = self._cfg.optim.batches_per_update(epoch)
        stride = self._backend.world_size * update_freq
        steps = load_steps(
            batches,
            start=position,
            world_size=self._backend.world_size,
            ranks=self._backend.ranks,
            update_freq=update_freq,
            ahead=self._cfg.batch.data_buffer_size,
        )
        with closing(steps):
            for rounds, end in steps:
                done, left = math.ceil(end / stride), math.ceil((len(batches) - end) / stride)
                yield TrainBatches(
                    rounds, epoch, done, done + left, update_freq, position, end, len(batches)
                )
                position = end

    def _epoch(self, epoch: int) -> tuple[BatchSampler, EpochBatches]:
        dataset = self._task.training_set(epoch)
        if self._sampler is not None and dataset is self._dataset:
            return self._sampler, self._sampler.batches(epoch)
        sampler = BatchSampler(
            dataset,
            self._task.vocabulary,
            self._cfg.batch,
            self._cfg.model,
            seed=self._cfg.job.seed,
            training=True,
            static_shapes=self._backend.traces,
            like=self._sampler,
        )
        batches = sampler.batches(epoch)
        if self._dataset is None or self._dataset.corpus is not dataset.corpus:
            self.text_profile = TextProfile.of(
                dataset.corpus, self._task.vocabulary, self._cfg.model
            )
            logger.info("%s", sampler.describe())
        self._dataset, self._sampler = dataset, sampler
        return sampler, batches
