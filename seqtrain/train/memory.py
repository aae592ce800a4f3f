"""Running out of memory: a batch goes through in pieces, or the job says which size to try."""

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
    """What one forward and backward pass takes."""

    batches: Sequence[Batch]
    """One, except under SPMD: there one for each of the host's devices."""
    is_last: bool


class BatchSplitter:
    """Halves the batches of a size that has exhausted memory. Their sums stay the same."""

    def __init__(self, backend: Backend, start_over: Callable[[], bool]) -> None:
        """`start_over` drops what the micro-batches so far have added, or says that it cannot."""
        self._backend, self._start_over = backend, start_over
        self._most_slots = math.inf

    def micro_batches(self, rounds: Sequence[Sequence[Batch]]) -> Iterator[MicroBatch]:
        """After `catching_out_of_memory` has caught one, they all come again, in halves."""
        limit = None
        while limit != self._most_slots:
            limit = self._most_slots
            parts = [part for batches in rounds for part in self._split(batches)]
            for index, batches in enumerate(parts, 1):
                yield MicroBatch(batches, is_last=index == len(parts))
                if limit != self._most_slots:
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
            self._most_slots = shape.slots - 1
            logger.log(
                logging.ERROR if rank else logging.WARNING,  # other ranks log only errors
                f"on rank {rank}, a {shape} batch ran out of memory; such batches go in pieces now",
            )

    def _split(self, batches: Sequence[Batch]) -> Iterator[Sequence[Batch]]:
        shape = batches[0].shape
        if shape.slots <= self._most_slots or shape.rows == 1:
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
