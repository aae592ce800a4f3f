"""Pretrained word vectors as text: word2vec, GloVe and fastText."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from seqtrain.data.dictionary import Dictionary
from seqtrain.data.symbols import PAD, SPECIAL_SYMBOLS
from seqtrain.errors import InputError
from seqtrain.text.lines import read_lines

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?(nan|inf(inity)?)", re.I)
_PLAIN_NUMBERS = re.compile(r"[-+0-9.e ]*")
_LAYOUT = "Each line must hold a token and its numbers, with spaces between them."


def load_vectors(path: str, dictionary: Dictionary, table: np.ndarray) -> int:
    """Stream the file into the rows of `table` [V, D]. Returns how many words got a vector."""
    width = table.shape[1]
    found = np.zeros(len(dictionary), dtype=bool)
    for number, token, numbers in _rows(path, width):
        wanted = token in dictionary
        # Parsing is the slow part, so a row that nobody needs only gets a glance.
        if wanted or not _PLAIN_NUMBERS.fullmatch(numbers):
            vector = _vector(numbers, path, number)
            if wanted:
                table[dictionary.index(token)] = vector
                found[dictionary.index(token)] = True
    table[PAD] = 0
    words = int(found[len(SPECIAL_SYMBOLS) :].sum())
    if not words:
        raise InputError(
            "none of its tokens is in the dictionary.",
            "Check the language, the casing, and that the data is not split into subwords.",
            path,
        )
    return words


def _rows(path: str, width: int) -> Iterator[tuple[int, str, str]]:
    """Line number, token, and the text of its `width` numbers."""
    lines = (
        (number, line)
        for number, raw in enumerate(read_lines(path), 1)
        if (line := raw.replace("\t", " ").rstrip(" "))
    )
    first = next(lines, None)
    if first is None:
        raise InputError("it holds no vectors.", _LAYOUT, path)
    header = re.fullmatch(r"([0-9]+) +([0-9]+)", first[1])
    found_width = int(header[2]) if header else _trailing_numbers(first[1])
    if found_width != width:
        remedy = f"Set the model's width to {found_width}, or use other vectors."
        problem = (
            f"its vectors have {found_width} numbers, but the model's embeddings have {width}."
        )
        raise InputError(problem, remedy if found_width else _LAYOUT, path, first[0])

    count = 0
    for number, line in lines if header else itertools.chain([first], lines):
        count += 1
        token, _, numbers = line.partition(" ")
        if numbers.count(" ") != width - 1:
            line = re.sub(" +", " ", line)
            if (present := _trailing_numbers(line)) != width:
                raise InputError(
                    f"expected {width} numbers, found {present}.", _LAYOUT, path, number
                )
            token = line.rsplit(" ", width)[0]  # it may hold spaces
            numbers = line[len(token) + 1 :]
        yield number, token, numbers
    if header and count < int(header[1]):
        problem = f"its header promises {header[1]} vectors, but it ends after {count}."
        raise InputError(problem, "Fetch the file again, or correct the header.", path, 1)


def _trailing_numbers(line: str) -> int:
    fields = [field for field in line.split(" ")[1:] if field]
    return sum(1 for _ in itertools.takewhile(_NUMBER.fullmatch, reversed(fields)))


def _vector(numbers: str, path: str, line: int) -> np.ndarray:
    fields = numbers.split(" ")
    try:
        with np.errstate(over="ignore"):
            vector = np.array(fields, dtype=np.float32)
    except ValueError:
        odd = next(field for field in fields if not _NUMBER.fullmatch(field))
        raise InputError(f"{odd[:40]!r} is not a number.", _LAYOUT, path, line) from None
    if not np.isfinite(vector).all():
        odd = fields[int(np.argmin(np.isfinite(vector)))]
        raise InputError(
            f"{odd!r} is not a finite number.", "Correct or remove the line.", path, line
        )
    return vector
