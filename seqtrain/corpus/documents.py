"""One file to read, whether it lies on a disk, behind a URL, in a pipe or in a zip archive."""

import contextlib
import dataclasses
import itertools
import os
import re
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import IO

from seqtrain.config.preprocess import CorpusFormat
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError, SeqtrainError
from seqtrain.io import files, text
from seqtrain.io.cache import local_file

ZIP_START = b"PK\x03\x04"

_PROLOG_BYTES = 8192
_ROOTS: dict[str, CorpusFormat] = {
    "tmx": "tmx",
    "xliff": "xliff",
    "dataset": "wmt",
    **dict.fromkeys(("srcset", "refset", "tstset", "mteval", "doc", "seg"), "sgml"),
}
_MARKUP_START = re.compile(
    r"\s*<(\?xml|!--|!doctype|(tmx|xliff|dataset|srcset|refset|tstset|mteval)\b|(doc|seg) +\w+=)",
    re.IGNORECASE,
)
_ELEMENT = re.compile(r"<(?:\w+:)?([a-z][\w.-]*)")


@dataclass
class Document:
    path: str
    member: str | None = None
    """The file's name inside `container`, which is the zip archive at `path`."""
    container: "Document | None" = None
    part: str | None = None
    """What follows the # in FILE#PART, such as a sheet or a translation in a test set."""
    skipped_parts: Sequence[str] = ()
    """The other parts that hold text, if the user did not choose this part."""

    @property
    def name(self) -> str:
        return text.name_of(self.path) + self.fragment

    @property
    def fragment(self) -> str:
        return "".join(f"#{name}" for name in (self.member, self.part) if name)

    @property
    def suffix(self) -> str:
        """The suffix of the content, which is `.tsv` for `a.TSV.gz`."""
        return PurePath(without_compression(self.member or self.path)).suffix.lower()

    @property
    def is_pipe(self) -> bool:
        """A pipe can be read only once."""
        return self.path == "-" or (os.path.exists(self.path) and not os.path.isfile(self.path))

    @cached_property
    def _start(self) -> tuple[bytes, Iterator[bytes] | None]:
        """The first bytes. For a pipe, which cannot be opened again, also all of its chunks."""
        head, chunks = text.peek(self._read())
        if _MARKUP_START.match(_ascii(head)):
            head = b""
            while len(head) < _PROLOG_BYTES and (chunk := next(chunks, b"")):
                head += chunk
            chunks = itertools.chain([head], chunks)
        return head[:_PROLOG_BYTES], chunks if self.is_pipe else None

    @property
    def head(self) -> bytes:
        return self._start[0]

    def chunks(self) -> Iterator[bytes]:
        return self._start[1] or self._read()

    def lines(self, context: ReadContext) -> Iterator[str]:
        """Under --remove malformed, a line that cannot be read is marked, and is not an error."""
        encoding, mark_damage = context.options.encoding, context.skips_malformed
        return text.lines_of(self.chunks(), self.name, encoding, mark_damage=mark_damage)

    def _read(self) -> Iterator[bytes]:
        if not (self.container and self.member):
            yield from text.read_chunks(self.path, self.name)
            return
        with (
            library_errors(self.name, "a member of a zip archive"),
            self.container.archive.open(self.member) as file,
        ):
            yield from iter(lambda: file.read(1 << 18), b"")

    @contextlib.contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """Open the file for random access, through a temporary copy if it cannot seek."""
        if not (self.member or self.is_pipe):
            with files.open_for_reading(local_file(self.path)) as file:
                if file.read(len(self.head)) == self.head:  # It is not compressed.
                    file.seek(0)
                    yield file
                    return
        with tempfile.TemporaryFile() as copy:
            with files.writing(tempfile.gettempdir()):
                copy.writelines(self.chunks())
                copy.seek(0)
            yield copy

    @cached_property
    def archive(self) -> zipfile.ZipFile:
        """The file as a zip archive. It stays open, as it may have thousands of members."""
        # A copy holds the file, as a finalizer that refers to its object would keep it alive.
        stack, copy = contextlib.ExitStack(), dataclasses.replace(self)
        weakref.finalize(self, stack.close)
        return open_archive(stack.enter_context(copy.seekable()), self.name)

    def format_from_content(self) -> CorpusFormat | None:
        """Return the format that the first bytes prove, and refuse XML of any other kind."""
        if self.head.startswith(b"PAR1\x15"):
            return "parquet"
        start = _ascii(self.head).lower()
        if not _MARKUP_START.match(start):
            return None
        elements = _ELEMENT.findall(re.sub(r"<!--.*?(-->|\Z)", "", start, flags=re.DOTALL))
        root = elements[0] if elements else ""
        # These two words are too common to prove anything alone.
        if root in _ROOTS and (root not in ("dataset", "doc") or "seg" in elements):
            return _ROOTS[root]
        if root and start.lstrip().startswith("<?xml"):
            problem = f"this is XML with the root <{root}>, not TMX, XLIFF or a WMT test set."
            raise InputError(problem, "Export it as one of those, or as plain text.", self.name)
        return None


def _ascii(head: bytes) -> str:
    """Return just the ASCII characters, which are enough to recognise tags in any encoding."""
    return head.replace(b"\0", b"").decode("ascii", "ignore") if b"<" in head[:64] else ""


def without_compression(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in text.COMPRESSION_SUFFIXES else path


def open_archive(file: IO[bytes], name: str) -> zipfile.ZipFile:
    with library_errors(name, "a spreadsheet or another zip archive"):
        archive = zipfile.ZipFile(file)
    # zipfile reads no more of a member than the size that is declared here.
    unpacked = sum(member.file_size for member in archive.infolist())
    text.check_expansion(name, file.seek(0, os.SEEK_END), unpacked)
    return archive


@contextlib.contextmanager
def library_errors(name: str, kind: str) -> Iterator[None]:
    """Report a damaged file, for which a library may raise an exception of any type."""
    try:
        yield
    except (SeqtrainError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"this looks like {kind}, but cannot be read ({cause}).",
            "If it is damaged or cut short, download or save it again; if it has a password, "
            "remove that.",
            name,
        ) from None
