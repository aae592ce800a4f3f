"""Chooses an epoch's pairs, when corpora have weights or directions have shares.

The datasets are concatenated, and an epoch is an array of indices into them, so no text is copied.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from seqtrain.config.multilingual import MultilingualOptions, sampling_weights

_MOST_GROWTH = 1.5
"""A draw holds at most this many times all the pairs, unless --virtual-data-size is given."""
_FAIRSEQ_SEED = 2
"""fairseq samples directions with this seed, whatever --seed is."""


def even_draw(sizes: Sequence[int], counts: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Draw `counts[k]` pairs of dataset k: whole copies while they fit, and the rest at random."""
    drawn, first = [], 0
    for size, count in zip(sizes, counts, strict=True):
        if size:
            times, rest = divmod(count, size)
            drawn.append(np.tile(np.arange(first, first + size), times))
            drawn.append(first + np.sort(rng.choice(size, rest, replace=False)))
        first += size
    return np.concatenate(drawn)


class DirectionSampler:
    """Draws from each direction by its share. --virtual-epoch-size cuts a draw into epochs."""

    def __init__(
        self,
        options: MultilingualOptions,
        seed: int,
        pairs: list[str],
        sizes: list[int],
        totals: list[int],
    ) -> None:
        """`sizes` are the current datasets' sizes, and `totals` the sizes over all directories."""
        self._options, self._seed, self._sizes = options, seed, sizes
        self._ratios = _ratios(options, pairs, totals)
        self._size = sum(sizes)
        self.counts = sizes
        """The number of each direction's pairs in a draw. fairseq rounds these at random."""
        if self._ratios is not None:
            size = options.virtual_data_size or _default_size(sizes, self._ratios)
            self._size, shares = int(size), self._ratios / self._ratios.sum()
            self.counts = [max(1, round(size * share)) for share in shares]
        if not options.as_fairseq:
            self._size = sum(self.counts)
        self._epoch_size = options.virtual_epoch_size or self._size
        self.epochs_per_draw = -(-self._size // self._epoch_size)

    @property
    def takes_each_pair_once(self) -> bool:
        """Whether every epoch has each pair once, in the original order."""
        is_shuffled = self._options.as_fairseq and self._ratios is not None
        return self.counts == self._sizes and not (is_shuffled or self._options.virtual_epoch_size)

    def indices(self, first_epoch: int, epoch: int) -> np.ndarray:
        """Return the pairs of `epoch`, from the draw that began at `first_epoch`."""
        if self._options.as_fairseq:
            drawn = self._fairseq_draw(self._fairseq_generator(first_epoch))
        else:
            rng = np.random.default_rng([self._seed % 2**64, first_epoch, 0])
            drawn = even_draw(self._sizes, self.counts, rng)
        if not self._options.virtual_epoch_size:
            return drawn
        order = (
            self._fairseq_generator(first_epoch) if self._options.as_fairseq else rng
        ).permutation(len(drawn))
        start = (epoch - first_epoch) * self._epoch_size
        return drawn[order[start : start + self._epoch_size]]

    def _fairseq_generator(self, epoch: int) -> np.random.RandomState:
        """Return fairseq's generator, whose seed includes a hash of its dataset's class name."""
        name = (
            b"SampledMultiEpochDataset"
            if self._options.virtual_epoch_size
            else b"SampledMultiDataset"
        )
        name_hash = int.from_bytes(hashlib.sha1(name).digest()[-4:], "big")
        return np.random.RandomState([name_hash, _FAIRSEQ_SEED, epoch])

    def _fairseq_draw(self, rng: np.random.RandomState) -> np.ndarray:
        """Draw as fairseq does, with replacement if a direction has too few pairs."""
        if self._ratios is None:
            return np.arange(self._size)
        shares = self._ratios / self._ratios.sum()
        counts = (self._size * shares).astype(np.int64)
        np.add.at(counts, rng.choice(len(shares), self._size - counts.sum(), p=shares), 1)
        firsts = np.cumsum(self._sizes) - self._sizes
        return np.concatenate(
            [
                first + rng.choice(size, count, replace=count > size)
                for first, size, count in zip(firsts, self._sizes, counts, strict=True)
            ]
        )


def _ratios(options: MultilingualOptions, pairs: list[str], sizes: list[int]) -> np.ndarray | None:
    """Return the directions' sampling weights, or None if they are simply concatenated."""
    if weights := sampling_weights(options, pairs):
        return np.array(weights, float)
    method = options.method_of_sampling
    if method == "temperature":
        total, power = sum(sizes), 1.0 / options.sampling_temperature
        return np.array([(size / total) ** power for size in sizes])
    return np.ones(len(sizes)) if method == "uniform" else None


def _default_size(sizes: list[int], ratios: np.ndarray) -> float:
    """Size a draw to hold the largest direction once. Sum in fairseq's order, to round alike."""
    largest = int(np.argmax(sizes))
    size = np.cumsum(ratios / ratios[largest] * sizes[largest])[-1]
    return float(min(size, sum(sizes) * _MOST_GROWTH))
