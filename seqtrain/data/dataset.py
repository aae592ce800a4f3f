"""Datasets of token ids, and views that join, select or change them without copying."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from seqtrain.config.multilingual import Direction
from seqtrain.data.references import References
from seqtrain.errors import InputError

Indices = np.ndarray | Sequence[int]

_FINGERPRINT_SENTENCES = 50_000


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Return each run's start offset, if runs of these lengths are concatenated."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate the ranges from each start to start + length."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


class Sentences:
    """One side of a corpus. Subclasses provide `lengths` and `gather`."""

    lengths: np.ndarray  # [N] int64, end marker included

    def gather(self, indices: Indices) -> np.ndarray:
        """Return the int64 ids of these sentences, concatenated."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.gather([index])


class FlatSentences(Sentences):
    """Sentences that are concatenated in one array."""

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
        order, lengths = np.argsort(owners, kind="stable"), self.lengths[indices]
        present, starts = np.unique(owners[order], return_index=True)
        local = np.split((indices - self._firsts[owners])[order], starts[1:])
        by_owner = [
            self._parts[k].gather(positions) for k, positions in zip(present, local, strict=False)
        ]
        ids = np.empty(lengths.sum(), np.int64)
        if by_owner:
            ids[spans(starts_of(lengths)[order], lengths[order])] = np.concatenate(by_owner)
        return ids


class SelectedSentences(Sentences):
    """The sentences at `indices`, which may repeat a sentence."""

    def __init__(self, whole: Sentences, indices: np.ndarray) -> None:
        self._whole, self._indices, self.lengths = whole, indices, whole.lengths[indices]

    def gather(self, indices: Indices) -> np.ndarray:
        return self._whole.gather(self._indices[np.asarray(indices, np.int64)])


class MarkedSentences(Sentences):
    """Sentences with `prefix` prepended, and with `suffix` in place of the end marker."""

    def __init__(self, plain: Sentences, prefix: Sequence[int], suffix: Sequence[int]) -> None:
        self._plain, self._prefix, self._suffix = plain, prefix, suffix
        self.lengths = plain.lengths + (len(prefix) + len(suffix) - 1)

    def gather(self, indices: Indices) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        plain, lengths = self._plain.gather(indices), self.lengths[indices]
        ends = lengths.cumsum()
        ids = np.empty(lengths.sum(), np.int64)
        added = len(self._prefix) + len(self._suffix) - 1
        shifts = len(self._prefix) + added * np.arange(len(indices))
        ids[np.arange(len(plain)) + shifts.repeat(lengths - added)] = plain
        for offset, token in enumerate(self._prefix):
            ids[ends - lengths + offset] = token
        for offset, token in enumerate(self._suffix, -len(self._suffix)):
            ids[ends + offset] = token
        return ids


class TruncatedSentences(Sentences):
    """Sentences cut to at most `limit` ids, the last of which is the end marker."""

    def __init__(self, whole: Sentences, limit: int) -> None:
        self._whole, self.lengths = whole, np.minimum(whole.lengths, limit)

    def gather(self, indices: Indices) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        whole, kept = self._whole.lengths[indices], self.lengths[indices]
        positions = spans(starts_of(whole), kept)
        positions[np.cumsum(kept) - 1] = np.cumsum(whole) - 1
        return self._whole.gather(indices)[positions]


class RemappedSentences(Sentences):
    """Sentences in which each id is replaced by its entry in `id_map`."""

    def __init__(self, original: Sentences, id_map: np.ndarray) -> None:
        self._original, self._id_map, self.lengths = original, id_map, original.lengths

    def gather(self, indices: Indices) -> np.ndarray:
        return self._id_map[self._original.gather(indices)]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Sentence pairs, or sources alone."""

    name: str
    source: Sentences
    target: Sentences | None = None
    locator: Callable[[int], str] | None = None
    original: "Dataset | None" = None
    """If an epoch varies its pairs or samples their subwords, this has them as they are stored."""
    references: Callable[[], References | None] = lambda: None
    """Reads the original text of the targets, if it was stored."""
    direction: Direction | None = None
    """The dataset's direction, if the run has several."""
    decoder_start: np.ndarray | None = None
    """Each pair's first decoder tokens, [N, any], if they depend on its direction."""
    drawn_from: "Dataset | None" = None
    """The dataset that this is a part of. Its lengths choose the shape of packed batches."""

    @classmethod
    def joined(cls, parts: Sequence["Dataset"]) -> "Dataset":
        if len(parts) == 1:
            return parts[0]
        targets = [part.target for part in parts if part.target is not None]
        if 0 < len(targets) < len(parts):
            lacking = next(part.name for part in parts if part.target is None)
            raise InputError(f"the shard {lacking} has no target side, but others have.")

        def locate(index: int) -> str:
            for part in parts:
                if index < len(part):
                    break
                index -= len(part)
            return part.locate(index)

        starts = [part.decoder_start for part in parts if part.decoder_start is not None]
        return cls(
            parts[0].name,
            JoinedSentences([part.source for part in parts]),
            JoinedSentences(targets) if targets else None,
            locate,
            references=lambda: References.joined([part.references() for part in parts]),
            decoder_start=np.concatenate(starts) if starts else None,
        )

    def with_text(self, source: Sentences, target: Sentences) -> "Dataset":
        """Return these pairs with other token ids. Stored references fit only the old targets."""
        references = self.references if target is self.target else lambda: None
        return replace(self, source=source, target=target, references=references)

    def select(self, indices: np.ndarray) -> "Dataset":
        return Dataset(
            self.name,
            SelectedSentences(self.source, indices),
            None if self.target is None else SelectedSentences(self.target, indices),
            lambda index: self.locate(indices[index]),
            decoder_start=None if self.decoder_start is None else self.decoder_start[indices],
        )

    @property
    def corpus(self) -> "Dataset":
        """The stored pairs that an epoch's pairs come from. It is the same object in each epoch."""
        return self.drawn_from or self.original or self

    def __len__(self) -> int:
        return len(self.source)

    def locate(self, index: int) -> str:
        """Return where a pair came from, as "FILE, line N"."""
        return self.locator(int(index)) if self.locator else f"{self.name}, line {index + 1}"

    def fingerprint(self, prefix: str = "") -> str:
        """Hash every length and an even sample of the ids. The path and format do not matter."""
        sample = np.arange(0, len(self), len(self) // _FINGERPRINT_SENTENCES + 1)
        digest = hashlib.sha256(prefix.encode())
        for side in (self.source, self.target):
            if side is not None:
                digest.update(side.lengths.astype("<i4").tobytes())
                digest.update(side.gather(sample).astype("<i4").tobytes())
        return digest.hexdigest()[:16]
