"""The one text reader, for corpora, dictionaries, vectors, references and standard input.

It streams in three stages: `read_chunks` decompresses, `decode` turns bytes into text, and
`lines_of` splits the text into lines. Libraries are imported where they are used, because --help
and the probe that runs in fairseq's environment import this module.
"""

import codecs
import contextlib
import io
import itertools
import os
import shlex
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any, BinaryIO

from seqtrain.errors import InputError, cause_of
from seqtrain.io import files
from seqtrain.io.cache import local_file
from seqtrain.urls import redact

TextSource = str | os.PathLike[str] | BinaryIO
"""A path, a URL, a binary stream, or "-" for standard input."""

COMPRESSION_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")
MAX_LINE_CHARACTERS = 1_000_000
MAX_EXPANSION = 500
"""A compressed file may unpack to this many times its size. Real text stays below 50."""
BYTE_ORDER_MARK = "\ufeff"
UNDECODABLE, OVERLONG = "\udffe", "\udfff"
"""Under `mark_damage`, these mark a bad line in place of an error. No real text holds them."""
HOW_TO_COMPOSE = "Convert the text to Unicode NFC, for example with: uconv -x nfc"

_CHUNK_BYTES = 1 << 18
_HEAD_BYTES = 16
_ALWAYS_ALLOWED_BYTES = 64 << 20
_MARK_UNDECODABLE = "seqtrain.mark"
_MARKED_ENCODINGS = {  # UTF-32 comes first, because one of its marks starts like UTF-16's.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_MISTAKEN_FOR_TEXT = {
    "a spreadsheet, a checkpoint or another zip archive": (b"PK\x03\x04",),
    "a PDF document": (b"%PDF-",),
    "a rich text (RTF) document": (b"{\\rtf",),
    "a binarised index (.idx)": (b"MMIDIDX\0\0", b"TNTIDX\0\0"),
    "a SentencePiece model": (b"\n\x0e\n\x05<unk>", b"\n\x0c\n\x03<s>", b"\n\x0e\n\x05<pad>"),
    "a Parquet table": (b"PAR1\x15",),
    "a Git LFS pointer whose content was never fetched": (b"version https://git-lfs",),
}

codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))


def read_lines(
    source: TextSource,
    name: str | None = None,
    encoding: str | None = None,
    *,
    keep_marks: bool = False,
) -> Iterator[str]:
    """Yield each line, without its line end, as soon as it has arrived.

    A carriage return ends a line only in a file that has no line feed. Byte order marks at the
    start of a line are dropped, unless `keep_marks` is set.
    """
    name = name or name_of(source)
    return lines_of(read_chunks(source, name), name, encoding, keep_marks=keep_marks)


def lines_of(
    chunks: Iterator[bytes],
    name: str,
    encoding: str | None = None,
    *,
    mark_damage: bool = False,
    keep_marks: bool = False,
) -> Iterator[str]:
    """Like `read_lines`, for a file that is already open as chunks of bytes."""
    pieces = decode(chunks, name, encoding, mark_damage=mark_damage)
    return itertools.chain.from_iterable(_line_blocks(pieces, name, mark_damage, keep_marks))


def uncached(path: str) -> contextlib.AbstractContextManager[TextSource]:
    """Yield a source for `path` that leaves no copy of a remote file in the cache."""
    return files.open_for_reading(path) if files.is_remote(path) else contextlib.nullcontext(path)


def name_of(source: TextSource) -> str:
    """Return the name to show and to store, which has no credentials."""
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else redact(os.fspath(source))
    return str(getattr(source, "name", "the input"))


def read_chunks(source: TextSource, name: str) -> Iterator[bytes]:
    """Yield the bytes as they arrive. The content, not the name, decides the decompression."""
    try:
        with _open(source, name) as stream:
            yield from _decompress(_chunks_of(stream), name)
    except FileNotFoundError:
        raise InputError("there is no such file.", "Check the path.", name) from None
    except IsADirectoryError:
        raise InputError("this is a folder, not a file.", "Name a file in it.", name) from None
    except OSError as error:
        raise InputError(f"cannot be read: {cause_of(error)}.", path=name) from None


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the first bytes, and all the chunks again. This waits for one typed line at most."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _HEAD_BYTES or b"\n" in head:
            break
    return head, itertools.chain([head], chunks)


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    """Refuse a small file that would fill the disk or the memory."""
    if unpacked > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{packed:,} bytes unpack to {unpacked:,} or more, which is over the limit of "
            f"{MAX_EXPANSION} times their size.",
            "Real text does not do that. If you trust the file, unpack it to plain text first.",
            name,
        )


def _open(source: TextSource, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
    if source == "-":
        if sys.stdin is None:
            raise InputError("it is closed.", "Pipe the text in, or name a file.", name)
        return contextlib.nullcontext(sys.stdin.buffer)
    if isinstance(source, str | os.PathLike):
        return local_file(source).open("rb")
    return contextlib.nullcontext(source)


def _chunks_of(stream: Any) -> Iterator[bytes]:
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a pipe to fill.
    while chunk := read(_CHUNK_BYTES):
        yield chunk


def _decompress(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    from xopen import xopen

    # xopen looks at the first read only, which `peek` makes long enough even from a slow pipe.
    packed, unpacked = _CountingReader(peek(chunks)[1]), 0
    try:
        for chunk in _chunks_of(xopen(io.BufferedReader(packed, _CHUNK_BYTES), "rb", threads=0)):
            unpacked += len(chunk)
            check_expansion(name, packed.bytes_read, unpacked)
            yield chunk
    except Exception as error:  # Each decompressor has its own family of errors.
        if isinstance(error, InputError) or (isinstance(error, OSError) and error.errno):
            raise
        problem = f"the compressed data is damaged or cut short ({error})."
        raise InputError(problem, "Download or copy the file again.", name) from None


class _CountingReader(io.RawIOBase):
    """Presents chunks as a file, and counts the bytes that are read from it."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        self.bytes_read += count
        return count


def decode(
    chunks: Iterator[bytes], name: str, encoding: str | None = None, *, mark_damage: bool = False
) -> Iterator[str]:
    """Yield the text in pieces. A byte order mark decides the encoding, or else `encoding` does."""
    head, chunks = peek(chunks)
    encoding = _marked_encoding(head) or encoding or "utf-8"
    if not encoding.startswith("utf") and detect_encoding(head):
        raise InputError(
            f"this is UTF-8, and reading it as {encoding} would garble its letters.",
            "Leave out --encoding, and convert any file that needs it: "
            f"iconv -f {encoding} -t UTF-8 FILE > converted.txt",
            name,
        )
    require_text(head, name, encoding)
    decoder = codecs.getincrementaldecoder(encoding)(_MARK_UNDECODABLE if mark_damage else "strict")
    line = 1
    for chunk in itertools.chain(chunks, [b""]):
        state = decoder.getstate()
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            decoder.setstate(state)
            line += _lines_before_error(decoder, chunk)
            raise _decoding_error(error, encoding, name, line) from None
        line += text.count("\n")
        yield text


def _marked_encoding(head: bytes) -> str | None:
    return next((name for name, marks in _MARKED_ENCODINGS.items() if head.startswith(marks)), None)


def detect_encoding(head: bytes) -> str | None:
    """Return the encoding of a byte order mark, or UTF-8 if `head` is valid UTF-8 beyond ASCII."""
    with contextlib.suppress(UnicodeError):
        if not codecs.getincrementaldecoder("utf-8")().decode(head).isascii():
            return "utf-8"
    return _marked_encoding(head)


def binary_kind(head: bytes) -> str | None:
    """Return a phrase such as "a PDF document" for a kind of file that users give by mistake."""
    if head.startswith((b"ustar\0", b"ustar  \0"), 257):
        return "a tar archive"
    kinds = (kind for kind, starts in _MISTAKEN_FOR_TEXT.items() if head.startswith(starts))
    return next(kinds, None)


def require_text(head: bytes, name: str, encoding: str = "utf-8") -> None:
    """Refuse a file that is not text in this encoding, and yet might decode without an error."""
    remedy = "Give a text file: plain, or compressed with gzip, xz, bzip2 or zstd."
    if kind := binary_kind(head):
        raise InputError(f"this looks like {kind}, not text.", remedy, name)
    # UTF-16 has a zero byte in every line. Crawled text has one in very few lines.
    text = head.decode(encoding, "ignore")
    if 10 * text.count("\0") > text.count("\n"):
        raise InputError(
            "this holds zero bytes, so it is binary data, or UTF-16 without a byte order mark.",
            f"{remedy} For UTF-16, pass --encoding utf-16-le or utf-16-be, or save it as UTF-8. "
            "Stray zero bytes can be deleted with: tr -d '\\000'",
            name,
        )


def _lines_before_error(decoder: codecs.IncrementalDecoder, chunk: bytes) -> int:
    count = 0
    with contextlib.suppress(UnicodeError):
        for index in range(len(chunk)):
            count += decoder.decode(chunk[index : index + 1]).count("\n")
    return count


def _decoding_error(error: UnicodeError, encoding: str, name: str, line: int) -> InputError:
    cause = str(error)
    if isinstance(error, UnicodeDecodeError):
        cause = f"byte 0x{error.object[error.start]:02x}"
    return InputError(
        f"this is not {encoding.upper().removesuffix('-SIG')} ({cause}).",
        "For a corpus or a text to translate or score, name its encoding, as in --encoding "
        "windows-1252. Any file can be converted: "
        f"iconv -f WINDOWS-1252 -t UTF-8 {shlex.quote(name)} > converted.txt\n"
        "If the encoding is right, the file is cut short or joined from several encodings.",
        name,
        line,
    )


def _line_blocks(
    pieces: Iterator[str], name: str, mark_damage: bool, keep_marks: bool
) -> Iterator[list[str]]:
    """Split and clean a whole piece at a time, which keeps the work for each line in C."""

    def clean(line: str) -> str:
        line = line if keep_marks else line.lstrip(BYTE_ORDER_MARK)
        return line.rstrip("\r").replace("\r", " ")

    pending, count = "", 0
    for piece in _with_line_feeds(pieces):
        text = pending + piece
        lines = text.split("\n")
        if len(text) > MAX_LINE_CHARACTERS and mark_damage:
            lines = [OVERLONG + s[:100] if len(s) > MAX_LINE_CHARACTERS else s for s in lines]
        elif len(text) > MAX_LINE_CHARACTERS:
            _refuse_long_lines(lines, name, count + 1)
        pending = lines.pop()
        count += len(lines)
        yield list(map(clean, lines)) if "\r" in text or BYTE_ORDER_MARK in text else lines
    if pending.strip(BYTE_ORDER_MARK + "\x1a"):  # DOS tools end a file with Ctrl-Z.
        yield [clean(pending)]


def _with_line_feeds(pieces: Iterator[str]) -> Iterator[str]:
    """Turn the carriage returns of a classic Mac file, which has no line feed, into line feeds."""
    start = ""
    for piece in pieces:
        start += piece
        if "\n" in piece:
            return itertools.chain([start], pieces)
        if len(start) > MAX_LINE_CHARACTERS:
            break
    return (piece.replace("\r", "\n") for piece in itertools.chain([start], pieces))


def _refuse_long_lines(lines: list[str], name: str, first_number: int) -> None:
    for number, line in enumerate(lines, first_number):
        if len(line) > MAX_LINE_CHARACTERS:
            problem = f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters."
            raise InputError(problem, "Put one sentence on each line.", name, number)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def has_loose_accents(text: str) -> bool:
    """Return whether the text holds accents as separate characters, which NFC would join."""
    return not text.isascii() and len(composed(text)) < len(text)
