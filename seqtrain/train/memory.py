"""Handles running out of memory, by splitting the batch or by suggesting a smaller size."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from seqtrain.backends.base import Backend
from seqtrain.config.data import BatchOptions
from seqtrain.data.batch import Batch, split_rows
from seqtrain.errors import RunError, is_out_of_memory

logger = logging.getLogger(__name__)


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass."""

    batches: Sequence[Batch]
    """One batch, or under SPMD one for each of the host's devices."""
    is_last: bool


class BatchSplitter:
    """Halves batches of a size that has run out of memory. The summed gradient stays the same."""

    def __init__(self, backend: Backend, start_over: Callable[[], bool]) -> None:
        """`start_over` discards the update's gradients so far, or returns False if it cannot."""
        self._backend, self._start_over = backend, start_over
        self._max_padded_tokens = math.inf

    def micro_batches(self, rounds: Sequence[Sequence[Batch]]) -> Iterator[MicroBatch]:
        """Yield the micro-batches. After an out-of-memory error, start again with smaller ones."""
        limit = None
        while limit != self._max_padded_tokens:
            limit = self._max_padded_tokens
            parts = [part for batches in rounds for part in self._split(batches)]
            for index, batches in enumerate(parts, 1):
                yield MicroBatch(batches, is_last=index == len(parts))
                if limit != self._max_padded_tokens:
                    # From Python 3.12 on, an error that a context manager swallows is left in a
                    # reference cycle with its frames, which hold the failed pass's tensors.
                    gc.collect()
                    break

    @contextmanager
    def catching_out_of_memory(self, micro_batch: MicroBatch) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            shape, rank = micro_batch.batches[0].shape, self._backend.group.rank
            can_split = shape.rows > 1 and not self._backend.traces
            if not (is_out_of_memory(error) and can_split and self._start_over()):
                raise
            self._max_padded_tokens = shape.padded_tokens - 1
            logger.log(
                logging.ERROR if rank else logging.WARNING,  # Other ranks log only errors.
                f"on rank {rank}, a {shape} batch ran out of memory; such batches are split from "
                "now on",
            )

    def _split(self, batches: Sequence[Batch]) -> Iterator[Sequence[Batch]]:
        shape = batches[0].shape
        if shape.padded_tokens <= self._max_padded_tokens or shape.rows == 1:
            yield batches
            return
        for half in split_rows(batches[0]):
            yield from self._split([half])


@contextmanager
def explaining_memory_errors(options: BatchOptions, rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"the worker of rank {rank} ran out of memory.",
            f"Try {_halved(options)} with twice the --update-freq, or --checkpoint-activations.",
        ) from None


def _halved(options: BatchOptions) -> str:
    if options.max_tokens:
        return f"--max-tokens {max(1, options.max_tokens // 2)}"
    if options.batch_size:
        return f"--batch-size {max(1, options.batch_size // 2)}"
    shapes = (f"{max(1, rows // 2)}x{length}" for rows, length in options.buckets)
    return f"--input-shapes {' '.join(shapes)}"
