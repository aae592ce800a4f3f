"""The one text reader, for corpora, dictionaries, vectors, references and standard input."""

import codecs
import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator

from seqtrain.errors import InputError
from seqtrain.text.chunks import Source, first_bytes, name_of, read_chunks
from seqtrain.text.kinds import foreign_kind

MAX_LINE_CHARACTERS = 1_000_000
BYTE_ORDER_MARK = "\ufeff"

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]* encoding=.((?i:iso-8859|windows)-[0-9]+)")


def read_lines(source: Source, name: str | None = None) -> Iterator[str]:
    """The lines of a file, a binary stream or "-" (standard input), each as soon as it is whole.

    Only a line feed ends a line; a carriage return does so just in a file without line feeds.
    No line holds either, or starts with a byte order mark.
    """
    name = name or name_of(source)
    return itertools.chain.from_iterable(_line_blocks(read_text(source, name), name))


def read_text(source: Source, name: str) -> Iterator[str]:
    """The decoded text in pieces, with line ends as they are."""
    chunks = read_chunks(source, name)
    head = first_bytes(chunks)
    encoding = _encoding_of(head, name)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in itertools.chain([head], chunks):
            text = decoder.decode(chunk)
            line += text.count("\n")
            yield text
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding).count("\n")
        raise _undecodable(error, encoding, name, line) from None


def _encoding_of(head: bytes, name: str) -> str:
    for encoding in _MARKED_ENCODINGS:
        if head.startswith(BYTE_ORDER_MARK.encode(encoding)):
            return encoding
    if declared := _DECLARED_ENCODING.match(head):
        with contextlib.suppress(LookupError):
            return codecs.lookup(declared[1].decode()).name
    kind = foreign_kind(head)
    if kind is None and b"\0" in head:
        for encoding in ("utf-16-le", "utf-16-be"):
            if _reads_as_utf16(head, encoding):
                return encoding
        if head.count(b"\0") > 2 + len(head) // 50:  # crawled text has the odd stray NUL
            kind = "binary data"
    if kind:
        remedy = "Give a text file: plain, or compressed with gzip, xz, bzip2 or zstd."
        raise InputError(f"this looks like {kind}, not text.", remedy, name)
    return "utf-8"


def _reads_as_utf16(head: bytes, encoding: str) -> bool:
    """Whether the bytes of spaces and line feeds mostly stand for those in `encoding` too."""
    text = head.decode(encoding, "ignore")
    if min(text, default="\0") < "\t":
        return False
    gaps = text.count(" ") + text.count("\n")
    return text.isascii() or ("\n" in text and 2 * gaps > head.count(b" ") + head.count(b"\n"))


def _undecodable(error: UnicodeDecodeError, encoding: str, name: str, line: int) -> InputError:
    if encoding != "utf-8":
        problem = f"the file starts as {encoding.upper()}, but this line is not."
        remedy = "It is cut short, or joined from files in different encodings; make it anew."
        return InputError(problem, remedy, name, line)
    return InputError(
        f"this is not UTF-8 (byte 0x{error.object[error.start]:02x}).",
        "Convert the file from its encoding, for example: "
        f"iconv -f WINDOWS-1252 -t UTF-8 {shlex.quote(name)} > converted.txt",
        name,
        line,
    )


def _line_blocks(pieces: Iterator[str], name: str) -> Iterator[list[str]]:
    """Whole blocks are split and cleaned at once, which keeps the work per line in C."""
    pending, count = "", 0
    for piece in _with_line_feeds(pieces):
        text = pending + piece
        lines = text.split("\n")
        if len(text) > MAX_LINE_CHARACTERS:
            _refuse_long_lines(lines, name, count + 1)
        pending = lines.pop()
        count += len(lines)
        yield list(map(_cleaned, lines)) if "\r" in text or BYTE_ORDER_MARK in text else lines
    if pending.strip(BYTE_ORDER_MARK + "\x1a"):  # DOS tools end a file with Ctrl-Z
        yield [_cleaned(pending)]


def _with_line_feeds(pieces: Iterator[str]) -> Iterator[str]:
    """Turns the carriage returns of a classic Mac file, which has no line feed, into line feeds."""
    start = ""
    for piece in pieces:
        start += piece
        if "\n" in piece:
            return itertools.chain([start], pieces)
        if len(start) > MAX_LINE_CHARACTERS:
            break
    return (piece.replace("\r", "\n") for piece in itertools.chain([start], pieces))


def _cleaned(line: str) -> str:
    return line.lstrip(BYTE_ORDER_MARK).rstrip("\r").replace("\r", " ")


def _refuse_long_lines(lines: list[str], name: str, first_number: int) -> None:
    for number, line in enumerate(lines, first_number):
        if len(line) > MAX_LINE_CHARACTERS:
            problem = f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters."
            raise InputError(problem, "Put one sentence on each line.", name, number)
