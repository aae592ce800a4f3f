"""Tasks. A task says which dataset each epoch trains on, and which datasets validate."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np

from seqtrain.config.multilingual import NO_TAG, Direction
from seqtrain.config.train import TrainConfig
from seqtrain.data.dataset import Dataset
from seqtrain.data.directory import DataDirectory
from seqtrain.data.mixing import DirectionSampler, even_draw
from seqtrain.data.subword_sampling import resampled
from seqtrain.errors import InputError
from seqtrain.text.coverage import Coverage
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class Task(Protocol):
    @property
    def vocabulary(self) -> Vocabulary:
        """That of the datasets' ids."""

    @property
    def directions(self) -> list[Direction]:
        """Those that it trains."""

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        """From now on, give the text in the ids of a model's vocabulary, with its tokens."""

    def coverage(self, vocabulary: Vocabulary) -> Iterator[tuple[str, Coverage]]:
        """How well a model's vocabulary spells the training text, by language."""

    def fingerprint(self) -> str:
        """Changes when the training data does."""

    def training_set(self, epoch: int) -> Dataset:
        """A pure function of the epoch, from 1. The same object while the pairs are the same."""

    def validation_sets(self) -> list[Dataset]:
        """The first decides the best checkpoint; with several directions, their mean does."""


def build_task(cfg: TrainConfig) -> Task:
    return MultilingualTask(cfg) if cfg.data.lang_pairs else TranslationTask(cfg)


class TranslationTask:
    """One direction, from a data directory."""

    def __init__(self, cfg: TrainConfig) -> None:
        self._cfg = cfg
        self._use(DataDirectory(cfg.data))

    def _use(self, directory: DataDirectory) -> None:
        self._directory = directory
        self._corpora = [_Corpora(each, self._cfg) for each in directory.each_direction()]
        self._latest: tuple[int, Dataset] | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self._directory.vocabulary

    @property
    def directions(self) -> list[Direction]:
        return [corpora.directory.direction for corpora in self._corpora]

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._use(self._directory.remapped_to(vocabulary))
        for corpora in self._corpora:
            corpora.describe()

    def coverage(self, vocabulary: Vocabulary) -> Iterator[tuple[str, Coverage]]:
        seen: set[str] = set()
        for directory in (corpora.directory for corpora in self._corpora):
            if not seen.issuperset(directory.direction):
                seen.update(directory.direction)
                yield from directory.coverage(self._cfg.job.train_subset, vocabulary)

    def fingerprint(self) -> str:
        data = self._cfg.data
        if data.mixes_corpora:
            return (
                self._corpora[0].whole(1).fingerprint(f"{data.corpus_weights} {data.corpus_tags}")
            )
        return self._directory.fingerprint(self._cfg.job.train_subset)

    def training_set(self, epoch: int) -> Dataset:
        if self._latest is None or self._latest[0] != epoch:
            cfg, pairs = self._cfg, self._pairs(epoch)
            self._latest = epoch, resampled(pairs, self.vocabulary, cfg.data, cfg.job.seed, epoch)
        return self._latest[1]

    def _pairs(self, epoch: int) -> Dataset:
        return self._corpora[0].draw(epoch)

    def validation_sets(self) -> list[Dataset]:
        cfg = self._cfg
        return self._directory.validation_subsets(cfg.validation, cfg.model.max_source_positions)


class MultilingualTask(TranslationTask):
    """The directions of --lang-pairs, each in its share of an epoch.

    A draw takes one directory of DIR1:DIR2 for each direction, and lasts one epoch or several.
    """

    def _use(self, directory: DataDirectory) -> None:
        super()._use(directory)
        self._pair_names = ["-".join(direction) for direction in self.directions]
        self._joined: tuple[list[Dataset], Dataset] | None = None
        self._described: list[int] = []

    def fingerprint(self) -> str:
        data = self._cfg.data
        sizes = [corpora.size(1) for corpora in self._corpora]
        return self._whole(1).fingerprint(f"{self._pair_names} {sizes} {data.corpus_tags}")

    def _whole(self, draw: int) -> Dataset:
        parts = [corpora.whole(draw) for corpora in self._corpora]
        if self._joined is None or self._joined[0] != parts:
            self._joined = parts, Dataset.joined(parts)
        return self._joined[1]

    def _pairs(self, epoch: int) -> Dataset:
        draw, first_epoch = 1, 1
        if not self._cfg.data.virtual_epoch_size:
            draw = first_epoch = epoch
        while epoch >= first_epoch + (sampler := self._sampler(draw)).epochs_in_a_draw:
            draw, first_epoch = draw + 1, first_epoch + sampler.epochs_in_a_draw
        self._describe(sampler, draw)
        pairs = whole = self._whole(draw)
        if self._cfg.data.corpus_weights:
            pairs = Dataset.joined([corpora.draw(draw) for corpora in self._corpora])
        if not sampler.takes_each_pair_once:
            pairs = pairs.select(sampler.indices(first_epoch, epoch))
        return whole if pairs is whole else replace(pairs, drawn_from=whole)

    def _sampler(self, draw: int) -> DirectionSampler:
        sizes = [corpora.size(draw) for corpora in self._corpora]
        if 0 in sizes:
            raise InputError(f"{self._pair_names[sizes.index(0)]} has no pairs to train on.")
        totals = [corpora.estimated_total(draw) for corpora in self._corpora]
        return DirectionSampler(self._cfg.data, self._cfg.job.seed, self._pair_names, sizes, totals)

    def _describe(self, sampler: DirectionSampler, draw: int) -> None:
        if sampler.counts == self._described:
            return
        self._described, total = sampler.counts, sum(sampler.counts)
        for name, corpora, count in zip(
            self._pair_names, self._corpora, sampler.counts, strict=True
        ):
            size = corpora.size(draw)
            logger.info(
                f"{name}: {size:,} pairs, {count / total:.1%} of training; each is drawn "
                f"{count / size / sampler.epochs_in_a_draw:.2f} times an epoch"
            )


class _Corpora:
    """The training pairs of one direction, under --corpus-weights and --corpus-tags if given."""

    def __init__(self, directory: DataDirectory, cfg: TrainConfig) -> None:
        self.directory, self._options, self._seed = directory, cfg.data, cfg.job.seed
        self._subset, self._limit = cfg.job.train_subset, cfg.model.max_source_positions
        self._sizes: dict[int, int] = {}

    def whole(self, draw: int) -> Dataset:
        """All that a draw chooses from; the same object for as long as that is the same."""
        if self._options.mixes_corpora:
            return self._mixed
        return self.directory.training(self._subset, draw, self._limit)

    def draw(self, draw: int) -> Dataset:
        whole = self.whole(draw)
        if not self._options.corpus_weights:
            return whole
        rng = np.random.default_rng([self._seed % 2**64, draw, 1])
        indices = even_draw([len(part) for part in self._parts.values()], self._counts, rng)
        return replace(whole.select(indices), drawn_from=whole)

    def size(self, draw: int) -> int:
        if self._options.mixes_corpora:
            return sum(self._counts)
        turn = (draw - 1) % self._turns
        if turn not in self._sizes:
            self._sizes[turn] = len(self.whole(draw))
        return self._sizes[turn]

    def estimated_total(self, draw: int) -> int:
        """As in fairseq, a directory that is yet to come counts as the largest so far."""
        known = [self.size(earlier) for earlier in range(1, min(draw, self._turns) + 1)]
        return sum(known) + max(known) * (self._turns - len(known))

    def describe(self) -> None:
        if not self._options.mixes_corpora:
            return
        for (number, part), count in zip(self._parts.items(), self._counts, strict=True):
            tag = f", tagged {self._tag(number)}" if self._tag(number) else ""
            logger.info(
                f"{'-'.join(self.directory.direction)}, corpus {number + 1} (from "
                f"{part.locate(0)}): {len(part):,} pairs{tag}; an epoch holds {count:,}, which is "
                f"{count / sum(self._counts):.1%}"
            )

    @cached_property
    def _turns(self) -> int:
        """How many directories take turns."""
        return (
            1
            if self._options.mixes_corpora
            else len(self.directory.training_locations(self._subset))
        )

    @cached_property
    def _parts(self) -> dict[int, Dataset]:
        """Those that hold pairs of this direction, by their number among all."""
        options, found = self._options, self.directory.corpora(self._subset)
        if len(found) != len(given := options.corpus_weights or options.corpus_tags):
            raise InputError(
                f"--corpus-{'weights' if options.corpus_weights else 'tags'} has {len(given)} "
                f"value(s), but {'-'.join(self.directory.direction)} has {len(found)} training "
                "corpora.",
                "Give one for each name of --trainpref, or for each of train, train1, ... in each "
                "data directory.",
            )
        parts = {
            number: self.directory.as_model_reads(part, self._limit, self._tag(number))
            for number, part in enumerate(found)
            if part is not None and len(part)
        }
        if not parts:
            raise InputError(f"{self._subset} has no pairs to train on.")
        return parts

    @cached_property
    def _mixed(self) -> Dataset:
        return Dataset.joined(list(self._parts.values()))

    @cached_property
    def _counts(self) -> list[int]:
        weights = self._options.corpus_weights
        return [
            max(1, round(len(part) * (weights[number] if weights else 1)))
            for number, part in self._parts.items()
        ]

    def _tag(self, number: int) -> str | None:
        tags = self._options.corpus_tags
        return tags[number] if tags and tags[number] != NO_TAG else None
