"""The one text reader, for corpora, dictionaries, vectors, references and standard input.

It streams in three stages: `read_chunks` decompresses, `decode` gives text, and `read_lines`
splits it. The libraries are imported where they are used, because --help and the probe that runs
in fairseq's environment import this module.
"""

import codecs
import contextlib
import io
import itertools
import logging
import os
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any, BinaryIO

from seqtrain.errors import InputError

logger = logging.getLogger(__name__)

TextSource = str | os.PathLike[str] | BinaryIO
"""A path, a URL, a binary stream, or "-" for standard input."""

COMPRESSION_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")
MAX_LINE_CHARACTERS = 1_000_000
MAX_EXPANSION = 500
"""How many times its own size a compressed file may hold. Real text stays below 50."""
BYTE_ORDER_MARK = "\ufeff"
UNDECODABLE, OVERLONG = "\udffe", "\udfff"
"""What `mark_damage` puts into a line that would be an error. No text holds a lone surrogate."""
HOW_TO_COMPOSE = "Convert the text to Unicode NFC, for example with: uconv -x nfc"

_CHUNK_BYTES = 1 << 18
_HEAD_BYTES = 16
_ALWAYS_ALLOWED_BYTES = 64 << 20
_MARK_UNDECODABLE = "seqtrain.mark"
_BZIP2_START = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")
# Up to 4 KiB that end between two characters in UTF-8, -16 and -32 alike, or else just a mark.
_SAMPLE = re.compile(rb"(?:....){0,1023}..[\0-\x7f]{2}|\0\0..|.{0,2}", re.DOTALL)
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Zero bytes that are more than the stray one of crawled text.
_ZEROS_OF_UTF16 = re.compile(rb"\0.*\0|\n\0\Z|\0\n\Z", re.DOTALL)
# A choice among the types that `filetype` knows. It also takes "BMW" for a bitmap.
_FILE_KINDS = {
    "zip": "a spreadsheet, a checkpoint or another zip archive",
    "tar": "a tar archive",
    "7z": "a 7z archive",
    "rar": "a RAR archive",
    "pdf": "a PDF document",
    "rtf": "a rich text (RTF) document",
    "sqlite": "an SQLite database",
    **dict.fromkeys(("xls", "xlsx", "ods"), "a spreadsheet"),
    **dict.fromkeys(("doc", "docx", "odt"), "an office document"),
    **dict.fromkeys(("png", "jpg"), "a picture"),
}
# Files that lie beside corpora, and that `filetype` does not know.
_DATA_FILE_KINDS = {
    b"MMIDIDX\0\0": "a binarised index (.idx)",
    b"TNTIDX\0\0": "a binarised index (.idx)",
    b"\n\x0e\n\x05<unk>\x15": "a SentencePiece model",
    b"\n\x0c\n\x03<s>\x15": "a SentencePiece model",
    b"\n\x0e\n\x05<pad>\x15": "a SentencePiece model",
    b"PAR1\x15": "a Parquet table",
    b"version https://git-lfs": "a Git LFS pointer whose content was never fetched",
}

codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))


def read_lines(
    source: TextSource,
    name: str | None = None,
    encoding: str | None = None,
    *,
    keep_marks: bool = False,
) -> Iterator[str]:
    """Each line as soon as it is whole. Without `encoding`, the text must be Unicode.

    Only a line feed ends a line; a carriage return does so just in a file without line feeds.
    No line holds either, or starts with a byte order mark unless `keep_marks` is set.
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
    """`read_lines`, for bytes that are being read already."""
    pieces = decode(chunks, name, encoding, mark_damage=mark_damage)
    return itertools.chain.from_iterable(_line_blocks(pieces, name, mark_damage, keep_marks))


def name_of(source: TextSource) -> str:
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else os.fspath(source)
    return str(getattr(source, "name", "the input"))


def read_chunks(source: TextSource, name: str) -> Iterator[bytes]:
    """The bytes as they arrive, decompressed whatever the file's name says."""
    try:
        with _open(source, name) as stream:
            yield from _decompress(_chunks_of(stream), name)
    except FileNotFoundError:
        raise InputError("there is no such file.", "Check the path.", name) from None
    except IsADirectoryError:
        raise InputError("this is a folder, not a file.", "Name a file in it.", name) from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.", path=name) from None


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and all chunks again. It waits for no more than one typed line."""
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
        from seqtrain.io.cache import local_file

        return open(local_file(source) if "://" in os.fspath(source) else source, "rb")
    return contextlib.nullcontext(source)


def _chunks_of(stream: Any) -> Iterator[bytes]:
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a pipe to fill
    while chunk := read(_CHUNK_BYTES):
        yield chunk


def _decompress(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    head, chunks = peek(chunks)
    file_type = _file_type(head)
    if f".{file_type}" not in COMPRESSION_SUFFIXES:
        yield from chunks
        return
    from xopen import xopen

    stream: Any = _ChunkReader(chunks)
    unpacked = 0
    try:
        for chunk in _chunks_of(xopen(stream, "rb", threads=0, format=file_type)):
            unpacked += len(chunk)
            check_expansion(name, stream.bytes_read, unpacked)
            yield chunk
    except Exception as error:  # Each decompressor has its own family of errors.
        if isinstance(error, InputError) or (isinstance(error, OSError) and error.errno):
            raise
        problem = f"the compressed data is damaged or cut short ({error})."
        raise InputError(problem, "Download or copy the file again.", name) from None


class _ChunkReader(io.RawIOBase):
    """Chunks as a file object. A pipe cannot seek back to the bytes that `peek` took."""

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


def _file_type(head: bytes) -> str | None:
    import filetype

    file_type = filetype.guess_extension(head)
    # These signatures are plain letters, as in "mustard", which text may have too.
    if file_type in ("tar", "sqlite") and b"\0" not in head:
        return None
    return None if file_type == "bz2" and not _BZIP2_START.match(head) else file_type


def binary_kind(head: bytes) -> str | None:
    """A phrase such as "a PDF document", or None if `head` may start plain text."""
    for signature, kind in _DATA_FILE_KINDS.items():
        if head.startswith(signature):
            return kind
    return _FILE_KINDS.get(_file_type(head) or "")


def detect_encoding(head: bytes) -> str | None:
    """The Unicode encoding that `head` shows. ASCII, and any other encoding, show none."""
    import charset_normalizer

    # Other encodings cannot be told apart reliably, so the user names them. Nearly any bytes are
    # valid UTF-16, which without a byte order mark is thus a candidate only among zero bytes.
    unmarked = ["utf_16_le", "utf_16_be"] if _ZEROS_OF_UTF16.search(head[:4096]) else []
    candidates = ["ascii", "utf_8", "utf_16", "utf_32", *unmarked]
    # The library misjudges a few bytes, and at its own threshold refuses markup and symbols.
    is_short = len(head) < 64 and len(head) % 2 == 0 and not head.startswith(_WIDE_MARKS)
    sample = head * 8 if is_short else next(_SAMPLE.finditer(head))[0]
    best = charset_normalizer.from_bytes(sample, threshold=2, cp_isolation=candidates).best()
    return None if best is None or best.encoding == "ascii" else codecs.lookup(best.encoding).name


def decode(
    chunks: Iterator[bytes], name: str, encoding: str | None = None, *, mark_damage: bool = False
) -> Iterator[str]:
    """The text in pieces, with line ends as they are."""
    head, chunks = peek(chunks)
    detected = detect_encoding(head)
    if encoding and detected and not encoding.startswith("utf"):
        logger.warning("%s looks like %s, but is read as --encoding %s", name, detected, encoding)
    encoding = encoding or detected or "utf-8"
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
            raise _undecodable(error, encoding, name, line) from None
        line += text.count("\n")
        yield text


def require_text(head: bytes, name: str, encoding: str = "utf-8") -> None:
    """Refuse a file of another kind, which might decode without an error."""
    kind = binary_kind(head)
    if kind is None and _is_binary(head, encoding):
        kind = "binary data"
    if kind:
        remedy = (
            "Give a text file: plain, or compressed with gzip, xz, bzip2 or zstd. "
            "UTF-16 without a byte order mark may need --encoding utf-16-le."
        )
        raise InputError(f"this looks like {kind}, not text.", remedy, name)


def _is_binary(head: bytes, encoding: str) -> bool:
    """A few control characters pass, since crawled text has them."""
    text = head.decode(encoding, "ignore")
    return "\0" in text and len(_CONTROL_CHARACTER.findall(text)) > 2 + len(head) // 50


def _lines_before_error(decoder: codecs.IncrementalDecoder, chunk: bytes) -> int:
    count = 0
    with contextlib.suppress(UnicodeError):
        for index in range(len(chunk)):
            count += decoder.decode(chunk[index : index + 1]).count("\n")
    return count


def _undecodable(error: UnicodeError, encoding: str, name: str, line: int) -> InputError:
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
    """Whole blocks are split and cleaned at once, which keeps the work per line in C."""
    pending, count = "", 0
    clean = _without_returns if keep_marks else _cleaned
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
    if pending.strip(BYTE_ORDER_MARK + "\x1a"):  # DOS tools end a file with Ctrl-Z
        yield [clean(pending)]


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
    return _without_returns(line.lstrip(BYTE_ORDER_MARK))


def _without_returns(line: str) -> str:
    return line.rstrip("\r").replace("\r", " ")


def _refuse_long_lines(lines: list[str], name: str, first_number: int) -> None:
    for number, line in enumerate(lines, first_number):
        if len(line) > MAX_LINE_CHARACTERS:
            problem = f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters."
            raise InputError(problem, "Put one sentence on each line.", name, number)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def has_loose_accents(text: str) -> bool:
    """NFC also replaces and splits a few characters, which ordinary text holds; those pass."""
    return not text.isascii() and len(composed(text)) < len(text)
