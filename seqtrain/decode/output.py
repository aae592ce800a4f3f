"""Writes results and progress bars. This module does not import torch."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from seqtrain.io.files import writing
from seqtrain.io.outputs import open_output

Write = Callable[[Iterable[str]], None]


@contextmanager
def lines_to(path: str, sources: Iterable[str] = ()) -> Iterator[Write]:
    """Yield a function that writes lines as UTF-8, in any locale.

    A file is written atomically. The path "-" is standard output, which is flushed at once.
    """
    if path == "-":
        yield _write_to_standard_output
        return
    with open_output(path, sources) as file:
        yield lambda lines: file.writelines(f"{line}\n".encode() for line in lines)


def _write_to_standard_output(lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    with tqdm.external_write_mode(), writing("standard output"):
        sys.stdout.flush()
        if hasattr(sys.stdout, "buffer"):
            # File names may hold surrogates.
            sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        else:
            sys.stdout.write(text)
        sys.stdout.flush()


def progress_bar(total: int | None, hidden: bool) -> tqdm:
    """Return a bar that counts sentences on standard error, if that is a terminal."""
    return tqdm(total=total, unit=" sentences", leave=False, disable=hidden or None)
