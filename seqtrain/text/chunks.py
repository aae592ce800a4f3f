"""The bytes of a file or stream, decompressed, as they arrive."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import re
import sys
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
