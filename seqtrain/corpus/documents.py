"""One file to read, whether it lies on a disk, behind a URL, in a pipe or in a zip archive."""

import contextlib
import itertools
import os
import re
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import InitVar, dataclass
from functools import cached_property
from typing import IO, BinaryIO, cast

from seqtrain.config.preprocess import CorpusFormat
from seqtrain.corpus.expansion import Expansion
from seqtrain.corpus.names import exists, is_web, suffix_of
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
    """The other sheets or members of the file, which are not read."""
    shared_expansion: InitVar[Expansion | None] = None

    def __post_init__(self, shared_expansion: Expansion | None) -> None:
        own = self.container.expansion if self.container else Expansion(self.path)
        self.expansion: Expansion = shared_expansion or own

    def with_part(self, part: str | None, skipped_parts: Sequence[str] = ()) -> "Document":
        """Return another part of the same file, which counts towards the same size limit."""
        return Document(self.path, self.member, self.container, part, skipped_parts, self.expansion)

    def text_counter(self) -> Callable[[int], None]:
        """Return the function that a reader calls with the size of each text that it gives."""
        return self.expansion.counter("text", self.fragment)

    @property
    def name(self) -> str:
        return text.name_of(self.path) + self.fragment

    @property
    def fragment(self) -> str:
        return "".join(f"#{name}" for name in (self.member, self.part) if name)

    @property
    def suffix(self) -> str:
        """The suffix of the content, which is `.tsv` for `a.TSV.gz`."""
        return suffix_of(self.member or self.path)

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

    @property
    def start(self) -> str:
        """The first characters after any white space. Only those of ASCII are sure to be right."""
        start = self.head.decode(text.detect_encoding(self.head) or "latin-1", "replace")
        return re.sub(r"\r\n?", "\n", re.sub("[\0\ufeff]", "", start)).lstrip()

    def chunks(self) -> Iterator[bytes]:
        return self._start[1] or self._read()

    def lines(self, context: ReadContext) -> Iterator[str]:
        """Under --remove malformed, a line that cannot be read is marked, and is not an error."""
        encoding, mark_damage = context.options.encoding, context.skips_malformed
        return text.lines_of(self.chunks(), self.name, encoding, mark_damage=mark_damage)

    def _read(self) -> Iterator[bytes]:
        if self.container and self.member:
            count = self.expansion.counter("bytes", self.member)
            with (
                library_errors(self.name, "a member of a zip archive"),
                self.container.archive.open(self.member) as file,
            ):
                for chunk in text.read_chunks(cast(BinaryIO, file), self.name):
                    count(len(chunk))
                    yield chunk
            return
        is_pipe = self.is_pipe
        for chunk in text.read_chunks(self.path, self.name):
            self.expansion.piped_bytes += len(chunk) if is_pipe else 0
            yield chunk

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
        stack, copy = contextlib.ExitStack(), self.with_part(self.part)
        weakref.finalize(self, stack.close)
        return open_archive(stack.enter_context(copy.seekable()), self)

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


def locate(name: str) -> Document:
    """Read FILE#PART as a part of a file, unless a file has that whole name."""
    if is_web(name):
        path, _, part = name.partition("#")
        return Document(path, part=part or None)
    if "#" in name and (files.is_remote(name) or not exists(name)):
        for mark in re.finditer("#", name):
            if exists(path := name[: mark.start()]):
                return Document(path, part=name[mark.end() :])
    return Document(name)


def open_archive(file: IO[bytes], document: Document) -> zipfile.ZipFile:
    with library_errors(document.name, "a spreadsheet or another zip archive"):
        archive = zipfile.ZipFile(file)
    # zipfile reads no more of a member than the size that is declared here.
    unpacked = sum(member.file_size for member in archive.infolist())
    document.expansion.check("declared", document.member or "", unpacked)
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
