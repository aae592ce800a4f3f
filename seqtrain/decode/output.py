"""Where results go, and fairseq's lines for a hypothesis."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from seqtrain.decode.beams import Hypothesis
from seqtrain.decode.text import Renderer
from seqtrain.io.files import write_atomically, writing

Write = Callable[[Iterable[str]], None]


@contextmanager
def lines_to(path: str) -> Iterator[Write]:
    """Writes UTF-8 in any locale. A file appears whole or not at all; "-" gets lines at once."""
    if path == "-":
        yield _write_to_standard_output
        return
    with write_atomically(path) as file:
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


def hypothesis_lines(number: int, hypotheses: list[Hypothesis], target: Renderer) -> Iterator[str]:
    """H, D and P lines, with scores in base 2."""
    for hypothesis in hypotheses:
        score = hypothesis.score / math.log(2)
        yield f"H-{number}\t{score}\t{target.tokens(hypothesis.tokens)}"
        yield f"D-{number}\t{score}\t{target.text(hypothesis.tokens)}"
        yield f"P-{number}\t" + " ".join(f"{s / math.log(2):.4f}" for s in hypothesis.token_scores)
