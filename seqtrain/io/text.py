"""The one text reader, for corpora, dictionaries, vectors, references and standard input."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import shlex
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from seqtrain.errors import InputError, import_extra

Source = str | os.PathLike[str] | BinaryIO
COMPRESSION_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")

_CHUNK_BYTES = 1 << 18
_SIGNATURE_BYTES = 10
_ZSTD_SIGNATURE = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
}


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else os.fspath(source)
    return str(getattr(source, "name", "the input"))


def read_chunks(source: Source, name: str) -> Iterator[bytes]:
    """Compression is told by content, so a file's name cannot mislead."""
    try:
        if source == "-":
            if sys.stdin is None:
                raise InputError("it is closed.", "Pipe the text in, or name a file.", name)
            yield from _decompressed(_arriving(sys.stdin.buffer), name)
        elif isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                yield from _decompressed(_arriving(file), name)
        else:
            yield from _decompressed(_arriving(source), name)
    except FileNotFoundError:
        raise InputError("there is no such file.", "Check the path.", name) from None
    except IsADirectoryError:
        raise InputError("this is a folder, not a file.", "Name a file in it.", name) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"cannot be read: {error.strerror}.", "", name) from None
        raise _damaged(name, error) from None


def _damaged(name: str, cause: object) -> InputError:
    problem = f"the compressed data is damaged or cut short ({cause})."
    return InputError(problem, "Download or copy the file again.", name)


def _arriving(stream: Any) -> Iterator[bytes]:
    read = getattr(stream, "read1", stream.read)
    while chunk := read(_CHUNK_BYTES):
        yield chunk


def first_bytes(chunks: Iterator[bytes]) -> bytes:
    """Enough to recognise a file by, without waiting for more than a line typed at a terminal."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _SIGNATURE_BYTES or b"\n" in head:
            break
    return head


def _decompressed(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    head = first_bytes(chunks)
    chunks = itertools.chain([head], chunks)
    if _ZSTD_SIGNATURE.match(head):
        return _zstd(chunks, name)
    for signature, opener in _OPENERS.items():
        if re.match(signature, head):
            return _arriving(opener(_ChunkFile(chunks)))
    return chunks


def _zstd(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """zstandard's own file reader takes a truncated frame for the end of the file."""
    zstandard = import_extra("zstandard", f"reading {name}")
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None
    stream = _ChunkFile(chunks)
    try:
        while data := stream.read(4096):  # small reads bound what one call can expand to
            while data:
                frame = frame or decompressor.decompressobj()
                yield frame.decompress(data)
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    except zstandard.ZstdError as error:
        raise _damaged(name, error) from None
    if frame is not None:
        raise _damaged(name, "it ends inside a frame")


class _ChunkFile(io.RawIOBase):
    """Chunks as the file object that decompressors want."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


_SIGNATURES = {
    b"MMIDIDX\0\0": "a binarised index (.idx)",
    b"TNTIDX\0\0": "a binarised index (.idx)",
    b"%PDF-": "a PDF document",
    b"PAR1\x15": "a Parquet table",
    b"ARROW1\0": "an Arrow table",
    b"SQLite format 3\0": "an SQLite database",
    b"\x93NUMPY": "a NumPy array",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"{\\rtf1": "a rich text (RTF) document",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!\x1a": "a RAR archive",
    b"\x80\x02": "a Python pickle",
    b"\x80\x04\x95": "a Python pickle",
    b"\x80\x05\x95": "a Python pickle",
    b"version https://git-lfs": "a Git LFS pointer whose content was never fetched",
}


def foreign_kind(head: bytes) -> str | None:
    """A phrase such as "a PDF document", or None if `head` may start plain text."""
    if head.startswith(b"PK\x03\x04"):
        if b"data.pkl" in head:
            return "a PyTorch checkpoint"
        office = b"[Content_Types].xml" in head or b"opendocument" in head or b"xl/" in head
        return "a spreadsheet or an office document" if office else "a zip archive"
    if head[257:263] in (b"ustar\0", b"ustar "):
        return "a tar archive"
    if head.startswith(b"\n") and b"\n\x05<unk>\x15" in head[:200]:
        return "a SentencePiece model"
    return next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)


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


HOW_TO_COMPOSE = "Convert the text to Unicode NFC, for example with: uconv -x nfc"


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def has_loose_accents(text: str) -> bool:
    """NFC also replaces and splits a few characters, which ordinary text holds; those pass."""
    return not text.isascii() and len(composed(text)) < len(text)
