"""Splits a corpus into tokens once, and numbers them before there is a dictionary.

Provisional ids go to a scratch file. Counting and binarising are then array operations on it.
"""

import hashlib
import itertools
import multiprocessing
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import loky
import numpy as np

from seqtrain.data.prefetch import ordered_map
from seqtrain.errors import RunError
from seqtrain.preprocess.corpus import Corpus, ProgressBars
from seqtrain.text.tokenizer import Tokenizer

END = 0
"""The provisional id of the end marker. Its symbol is the empty string, which no token can be."""

_CHUNK_TOKENS = 1 << 22
_PAIRS_PER_WORKER = 25_000  # For fewer pairs, starting a process costs more than it saves.


class _Numbering:
    """Gives each new symbol the next id."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = defaultdict(itertools.count(END + 1).__next__, {"": END})

    def ids(self, symbols: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(self._ids.__getitem__, symbols), np.int32)

    @property
    def symbols(self) -> list[str]:
        return list(self._ids)


@dataclass(frozen=True)
class _EncodedBlock:
    """A block's tokens, with ids that are local to the block."""

    symbols: list[str]
    ids: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Tokens:
    """The tokens of one side of a subset, stored in a file as provisional ids."""

    symbols: list[str]  # by provisional id
    lengths: np.ndarray  # [N], end marker included
    path: Path

    def chunks(self) -> Iterator[np.ndarray]:
        with open(self.path, "rb") as file:
            while chunk := file.read(4 * _CHUNK_TOKENS):
                yield np.frombuffer(chunk, np.int32)

    def counts(self) -> dict[str, int]:
        totals = np.zeros(len(self.symbols), np.int64)
        for chunk in self.chunks():
            totals += np.bincount(chunk, minlength=len(totals))
        return dict(zip(self.symbols[END + 1 :], totals[END + 1 :].tolist(), strict=True))

    def occurrences(self, marked: np.ndarray) -> tuple[int, np.ndarray]:
        """Count the tokens of the `marked` symbols, and mark the sentences ([N] bool) with one."""
        ends, sentences = np.cumsum(self.lengths), np.zeros(len(self.lengths), bool)
        count = done = 0
        for chunk in self.chunks() if marked.any() else ():
            positions = done + np.flatnonzero(marked[chunk])
            sentences[np.searchsorted(ends, positions, side="right")] = True
            count, done = count + len(positions), done + len(chunk)
        return count, sentences


def tokenize(
    corpus: Corpus,
    tokenizers: Sequence[Tokenizer],
    workers: int,
    scratch: Path,
    progress: ProgressBars,
    known: dict[tuple[Tokenizer, bytes], Tokens] | None = None,
) -> list[Tokens]:
    """Tokenize each side. `known` caches the results, as one file may serve many language pairs."""
    sides = range(corpus.side_count)
    if known is None:
        return _tokenize(corpus, sides, tokenizers, workers, scratch, progress)
    digests = (
        hashlib.sha256(corpus.measures["hash"][:, side].tobytes()).digest() for side in sides
    )
    keys = list(zip(tokenizers, digests, strict=False))
    if new := [side for side in sides if keys[side] not in known]:
        tokens = _tokenize(corpus, new, tokenizers, workers, scratch, progress)
        known.update(zip((keys[side] for side in new), tokens, strict=True))
    return [known[key] for key in keys]


def _tokenize(
    corpus: Corpus,
    sides: Sequence[int],
    tokenizers: Sequence[Tokenizer],
    workers: int,
    scratch: Path,
    progress: ProgressBars,
) -> list[Tokens]:
    texts = ([block[side] for side in sides] for block in corpus.blocks())
    tokenizers = [tokenizers[side] for side in sides]
    workers = min(workers, loky.cpu_count(), len(corpus) // _PAIRS_PER_WORKER)
    if workers > 1:
        blocks = _encode_in_processes(texts, tokenizers, workers)
    else:
        blocks = (list(map(_encode, block, tokenizers)) for block in texts)
    paths = [scratch / f"{corpus.name}.{side}.ids" for side in sides]
    numberings = [_Numbering() for _ in paths]
    lengths: list[list[np.ndarray]] = [[] for _ in paths]
    with ExitStack() as stack, progress.bar(f"splitting {corpus.name}", len(corpus)) as advance:
        files = [stack.enter_context(open(path, "wb")) for path in paths]
        for block in blocks:
            for side, part in enumerate(block):
                files[side].write(numberings[side].ids(part.symbols)[part.ids].tobytes())
                lengths[side].append(part.lengths)
            advance(len(block[0].lengths))
    return [
        Tokens(numbering.symbols, np.concatenate(parts), path)
        for numbering, parts, path in zip(numberings, lengths, paths, strict=True)
    ]


def _encode(lines: list[str], tokenizer: Tokenizer) -> _EncodedBlock:
    sentences, numbering = tokenizer.encode_all(lines), _Numbering()
    lengths = np.fromiter(map(len, sentences), np.int64)
    ids = numbering.ids(itertools.chain.from_iterable(sentences))
    return _EncodedBlock(numbering.symbols, np.insert(ids, np.cumsum(lengths), END), lengths + 1)


def _encode_in_processes(
    blocks: Iterator[list[list[str]]], tokenizers: Sequence[Tokenizer], workers: int
) -> Iterator[list[_EncodedBlock]]:
    """Encode blocks in worker processes. They are spawned, since the caller may have threads."""
    context = multiprocessing.get_context("spawn")
    encode = partial(_encode_sides, tokenizers=tokenizers)
    try:
        with ProcessPoolExecutor(
            workers, context, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
        ) as pool:
            yield from ordered_map(pool, encode, blocks, ahead=2 * workers)
    except BrokenProcessPool:
        raise RunError("a tokenizing process died.", "Try fewer --workers.") from None


def _encode_sides(sides: list[list[str]], tokenizers: Sequence[Tokenizer]) -> list[_EncodedBlock]:
    return list(map(_encode, sides, map(_first_copy, tokenizers)))


@lru_cache(maxsize=2)
def _first_copy(tokenizer: Tokenizer) -> Tokenizer:
    """Return this process's first copy of a tokenizer, whose model is already loaded."""
    return tokenizer
