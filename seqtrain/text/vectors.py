"""Reads pretrained word vectors in the text formats of word2vec, GloVe and fastText."""

import itertools
import logging
import re
from collections.abc import Iterator

import numpy as np

from seqtrain.errors import InputError
from seqtrain.io.text import peek, read_chunks, read_lines
from seqtrain.text.dictionary import Dictionary

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?(nan|inf(inity)?)", re.I)
_PLAIN_NUMBERS = re.compile(r"[-+0-9.e ]*")
_HEADER = re.compile(r" *([0-9]+) +([0-9]+)")
# A binary model starts with fastText's magic number, or with word2vec's header and raw floats.
_BINARY_MODEL = re.compile(
    rb"\xba\x16\x4f\x2f|[0-9]+ [0-9]+\n[^ ]* .{0,400}[\x00-\x08\x0e-\x19]", re.DOTALL
)
_LAYOUT = "Each line must hold a token and its numbers, such as -0.25, with spaces between them."


def load_vectors(path: str, dictionary: Dictionary, embeddings: np.ndarray) -> int:
    """Read the file into `embeddings` [V, D]. Return how many words got a vector."""
    head, _ = peek(read_chunks(path, path))
    if _BINARY_MODEL.match(head):
        raise InputError(
            "this is a binary word2vec or fastText model.",
            "Give the vectors as text: fastText's .vec file, or word2vec's output with -binary 0.",
            path,
        )
    width = embeddings.shape[1]
    found = np.zeros(len(dictionary), dtype=bool)
    for number, token, numbers in _rows(path, width):
        wanted = token in dictionary
        # Parsing is the slow part, so the vector of an unused token gets only a quick check.
        if wanted or not _PLAIN_NUMBERS.fullmatch(numbers):
            vector = _vector(numbers, path, number)
            if wanted:
                embeddings[dictionary.index(token)] = vector
                found[dictionary.index(token)] = True
    embeddings[dictionary.pad] = 0
    words = int(found[dictionary.entry_ids].sum())
    if not words:
        raise InputError(
            "none of this file's tokens is in the dictionary.",
            "Check the language, the casing, and that the data is not split into subwords.",
            path,
        )
    return words


def _rows(path: str, width: int) -> Iterator[tuple[int, str, str]]:
    """Yield each vector's line number, its token, and the text of its `width` numbers."""
    lines = (
        (number, line)
        for number, raw in enumerate(read_lines(path), 1)
        if (line := raw.replace("\t", " ").rstrip(" "))
    )
    first = next(lines, None)
    if first is None:
        raise InputError("this file holds no vectors.", _LAYOUT, path)
    header = _HEADER.fullmatch(first[1])
    _require_width(int(header[2]) if header else _trailing_numbers(first[1]), width, path, first[0])

    count, has_warned = 0, False
    for number, line in lines if header else itertools.chain([first], lines):
        count += 1
        token, _, numbers = line.partition(" ")
        if numbers.count(" ") != width - 1 or "  " in numbers:
            line = re.sub(" +", " ", line)
            if (present := _trailing_numbers(line)) < width:
                raise InputError(
                    f"expected {width} numbers, found {present}.", _LAYOUT, path, number
                )
            token, *fields = line.rsplit(" ", width)  # The token may contain spaces.
            token, numbers = token.lstrip(" "), " ".join(fields)
            if present > width and " " in token and not has_warned:
                has_warned = True
                logger.warning(
                    "%s, line %d: the line ends in %d numbers, not %d, so its token is taken to "
                    "be %r",
                    path,
                    number,
                    present,
                    width,
                    token[:60],
                )
        yield number, token, numbers
    # Cutting a file down with `head` is common, and leaves the header as it was.
    if header and count < int(header[1]):
        logger.warning(
            "%s: its header promises %s vectors, but it ends after %d", path, header[1], count
        )


def _require_width(found: int, width: int, path: str, line: int) -> None:
    if not found:
        raise InputError("this is neither a header nor a vector.", _LAYOUT, path, line)
    if found != width:
        raise InputError(
            f"its vectors have {found} numbers, but the model's embeddings have {width}.",
            f"Set the model's width to {found}, or use other vectors.",
            path,
            line,
        )


def _trailing_numbers(line: str) -> int:
    fields = [field for field in line.split(" ")[1:] if field]
    return sum(1 for _ in itertools.takewhile(_NUMBER.fullmatch, reversed(fields)))


def _vector(numbers: str, path: str, line: int) -> np.ndarray:
    fields = numbers.split(" ")
    try:
        with np.errstate(over="ignore"):
            vector = np.array(fields, dtype=np.float32)
    except ValueError:
        bad = next(field for field in fields if not _NUMBER.fullmatch(field))
        raise InputError(f"{bad[:40]!r} is not a number.", _LAYOUT, path, line) from None
    if not np.isfinite(vector).all():
        bad = fields[int(np.argmin(np.isfinite(vector)))]
        raise InputError(
            f"{bad!r} is not a finite number.", "Correct or remove the line.", path, line
        )
    return vector
