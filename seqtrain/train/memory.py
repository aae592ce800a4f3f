"""What to try after training has run out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from seqtrain.backends.base import is_out_of_memory
from seqtrain.config.data import BatchOptions
from seqtrain.errors import RunError


@contextmanager
def explaining_memory_errors(options: BatchOptions, rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise out_of_memory(options, rank) from None
        raise


def out_of_memory(options: BatchOptions, rank: int) -> RunError:
    if options.max_tokens:
        smaller = f"--max-tokens {max(1, options.max_tokens // 2)}"
    elif options.batch_size:
        smaller = f"--batch-size {max(1, options.batch_size // 2)}"
    else:
        shapes = (f"{max(1, rows // 2)}x{length}" for rows, length in options.buckets)
        smaller = f"--input-shapes {' '.join(shapes)}"
    return RunError(
        f"the worker of rank {rank} ran out of memory.",
        f"Try {smaller} with twice the --update-freq, or --checkpoint-activations.",
    )
