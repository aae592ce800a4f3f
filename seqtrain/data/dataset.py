"""Datasets: sentences as ids, and views that join, truncate or remap them without copying."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from seqtrain.data.references import References

Indices = np.ndarray | Sequence[int]

_FINGERPRINT_SENTENCES = 50_000


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts when runs of these lengths lie end to end."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges `start .. start + length`, end to end."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


class Sentences:
    """One side of a corpus. Subclasses provide `lengths` and `gather`."""

    lengths: np.ndarray  # [N] int64, end marker included

    def gather(self, indices: Indices) -> np.ndarray:
        """The int64 ids of these sentences, end to end."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.gather([index])


class FlatSentences(Sentences):
    """Sentences that lie end to end in one array."""

    def __init__(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        self.ids, self.lengths = ids, lengths.astype(np.int64)
        self.starts = starts_of(self.lengths)

    def gather(self, indices: Indices) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        return self.ids[spans(self.starts[indices], self.lengths[indices])].astype(np.int64)


class InMemorySentences(FlatSentences):
    def __init__(self, sentences: Iterable[Sequence[int] | np.ndarray]) -> None:
        listed = list(sentences)
        ids = np.fromiter(itertools.chain.from_iterable(listed), np.int32)
        super().__init__(ids, np.fromiter(map(len, listed), np.int64))


class JoinedSentences(Sentences):
    """Several corpora, one after the other."""

    def __init__(self, parts: Sequence[Sentences]) -> None:
        self._parts = parts
        self._firsts = starts_of(np.array([len(part) for part in parts]))
        self.lengths = np.concatenate([part.lengths for part in parts])

    def gather(self, indices: Indices) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        owners = np.searchsorted(self._firsts, indices, side="right") - 1
        token_owners = np.repeat(owners, self.lengths[indices])
        ids = np.empty(len(token_owners), np.int64)
        for owner in np.unique(owners):
            local = indices[owners == owner] - self._firsts[owner]
            ids[token_owners == owner] = self._parts[owner].gather(local)
        return ids


class TruncatedSentences(Sentences):
    """At most `limit` ids of each sentence, the last of them the end marker."""

    def __init__(self, whole: Sentences, limit: int) -> None:
        self._whole, self.lengths = whole, np.minimum(whole.lengths, limit)

    def gather(self, indices: Indices) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        whole, kept = self._whole.lengths[indices], self.lengths[indices]
        places = spans(starts_of(whole), kept)
        places[np.cumsum(kept) - 1] = np.cumsum(whole) - 1
        return self._whole.gather(indices)[places]


class RemappedSentences(Sentences):
    """Each id replaced by its entry in `table`."""

    def __init__(self, original: Sentences, table: np.ndarray) -> None:
        self._original, self._table, self.lengths = original, table, original.lengths

    def gather(self, indices: Indices) -> np.ndarray:
        return self._table[self._original.gather(indices)]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Sentence pairs, or sources alone."""

    name: str
    source: Sentences
    target: Sentences | None = None
    locator: Callable[[int], str] | None = None
    unsampled: "Dataset | None" = None
    """Where subwords are sampled, the same pairs in their usual subwords."""
    references: Callable[[], References | None] = lambda: None
    """Reads the targets as they were given, if they were kept."""

    def __len__(self) -> int:
        return len(self.source)

    def locate(self, index: int) -> str:
        """Where a pair came from, as "FILE, line N"."""
        return self.locator(int(index)) if self.locator else f"{self.name}, line {index + 1}"

    def fingerprint(self, prefix: str = "") -> str:
        """Of every length and an even sample of the ids, whatever the path and the format."""
        sample = np.arange(0, len(self), len(self) // _FINGERPRINT_SENTENCES + 1)
        digest = hashlib.sha256(prefix.encode())
        for side in (self.source, self.target):
            if side is not None:
                digest.update(side.lengths.astype("<i4").tobytes())
                digest.update(side.gather(sample).astype("<i4").tobytes())
        return digest.hexdigest()[:16]
