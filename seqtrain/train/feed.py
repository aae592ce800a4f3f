"""Each epoch's training batches."""

import logging
import math
from collections.abc import Generator

from seqtrain.data.batch import Shape
from seqtrain.data.dataset import Dataset
from seqtrain.data.directory import DataDirectory
from seqtrain.data.loader import Step, load_steps
from seqtrain.data.sampler import BatchSampler, EpochBatches
from seqtrain.data.subword_sampling import resampled
from seqtrain.train.run import Run

logger = logging.getLogger(__name__)


class Epoch:
    def __init__(self, run: Run, plan: EpochBatches, new_shapes: list[Shape]) -> None:
        self._run, self._plan = run, plan
        self.number = run.progress.epoch
        self.new_shapes = new_shapes
        """Shapes that no earlier epoch of this start had."""
        self.update_freq = run.settings.batches_per_update(self.number)
        self._stride = run.backend.world_size * self.update_freq

    def steps(self) -> Generator[Step, None, None]:
        """What is left of the epoch."""
        run = self._run
        return load_steps(
            self._plan,
            start=run.progress.position,
            world_size=run.backend.world_size,
            ranks=run.backend.ranks,
            update_freq=self.update_freq,
            ahead=run.settings.data_buffer_size,
        )

    def share_before(self, position: int) -> float:
        return position / len(self._plan)

    def steps_before(self, position: int) -> int:
        return math.ceil(position / self._stride)

    def steps_after(self, position: int) -> int:
        return math.ceil((len(self._plan) - position) / self._stride)


class Feed:
    def __init__(self, run: Run, data: DataDirectory) -> None:
        self._run, self._data = run, data
        self._pairs: Dataset | None = None
        self._batcher: BatchSampler | None = None
        self._seen_shapes: set[Shape] = set()
        self._ready: Epoch | None = None

    def current_epoch(self) -> Epoch:
        run, progress = self._run, self._run.progress
        if self._ready is not None and self._ready.number == progress.epoch:
            return self._ready
        sampler, is_new = self._batcher_for(progress.epoch)
        plan = sampler.plan(progress.epoch)
        if is_new:
            logger.info("%s", sampler.describe())
        if progress.position >= len(plan):  # fairseq may save with the whole epoch consumed
            progress.epoch, progress.position = progress.epoch + 1, 0
            return self.current_epoch()
        shapes = [shape for shape in sampler.shapes if shape not in self._seen_shapes]
        self._seen_shapes.update(shapes)
        self._ready = Epoch(run, plan, shapes)
        return self._ready

    def _batcher_for(self, epoch: int) -> tuple[BatchSampler, bool]:
        settings = self._run.settings
        plain = self._data.training(settings.train_subset, epoch, settings.max_source_positions)
        pairs = plain
        if settings.samples_subwords:
            pairs = resampled(plain, self._run.vocabulary, settings, settings.seed, epoch)
        if self._batcher is not None and pairs is self._pairs:
            return self._batcher, False
        self._pairs = pairs
        self._batcher = BatchSampler(
            pairs,
            settings,
            settings,
            seed=settings.seed,
            training=True,
            static_shapes=self._run.backend.traces,
            like=self._batcher,
            fallback=None if pairs is plain else plain,
        )
        return self._batcher, True
