"""Where results and progress go. Needs no torch."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from seqtrain.io.files import writing
from seqtrain.io.outputs import open_output

Write = Callable[[Iterable[str]], None]


@contextmanager
def lines_to(path: str) -> Iterator[Write]:
    """Writes UTF-8 in any locale. A file appears whole or not at all; "-" gets lines at once."""
    if path == "-":
        yield _write_to_standard_output
        return
    with open_output(path) as file:
        yield lambda lines: file.writelines(f"{line}\n".encode() for line in lines)


def _write_to_standard_output(lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    with tqdm.external_write_mode(), writing("standard output"):
        sys.stdout.flush()
        if hasattr(sys.stdout, "buffer"):
            sys.stdout.buffer.write(text.encode(errors="surrogateescape"))  # as in file names
        else:
            sys.stdout.write(text)
        sys.stdout.flush()


def progress_bar(total: int | None, hidden: bool) -> tqdm:
    """Counts sentences on standard error, if that is a terminal."""
    return tqdm(total=total, unit=" sentences", leave=False, disable=hidden or None)
