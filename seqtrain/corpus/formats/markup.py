"""XML as a stream of records, and the text of a segment without its inline codes."""

import html
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from seqtrain.corpus.documents import Document
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError
from seqtrain.io.text import UNDECODABLE, decode, detect_encoding, peek, require_text

MAX_RECORD_BYTES = 16 << 20
MAX_DEPTH = 100
_PIECE_BYTES = 8192

_UTF16_DECLARED_IN_ASCII = re.compile(rb"<\?xml[^>]*utf-16", re.IGNORECASE)
_NAME_THE_ENCODING = "--encoding NAME overrides the encoding that the file declares."
_LINE = "line number"  # No attribute's name has a space.

# These stand for formatting or a variable of the original document, and hold none of its words.
_CODES = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}
_BREAK_TYPE = re.compile(r"(x-|xlf:)?(html-)?(lb|pb|cb|br|tab|(line|page)?-?break|newline|nbsp)")
_BREAK_CODE = re.compile(
    r"</?(\w+:)?(br|hr|p|div|li|t[dhr]|h[1-6]|tab|line-break)\b|\\(n|r|t|par|line|tab)\b|\A\s+\Z"
)
_CHARACTER_CODE = re.compile(r"&#?\w+;")
# Scripts before U+0E00 (Thai), Georgian and extended Latin and Greek put spaces between words.
_SPACED = r"(?=[\0-\u0dff\u10a0-\u10ff\u1e00-\u1fff])"
_WORDS_MEET = re.compile(rf"{_SPACED}[\w.,:;!?]{_SPACED}\w")


class XmlRecord(NamedTuple):
    element: Element
    """Its tags have no namespace prefix."""
    inherited: Mapping[str, str]
    """The attributes of the elements around it."""


def line_of(element: Element) -> int:
    return int(element.attrib[_LINE])


def read_records(
    document: Document, context: ReadContext, root: str, tags: Sequence[str]
) -> Iterator[XmlRecord]:
    """The elements named `tags`. One that is not well-formed is malformed, and spoils no other."""
    encoding, chunks = _as_bytes(document, context)
    records = _RecordParser(document.name, context, root, tags, encoding).parse(chunks)
    if (first := next(records, None)) is None:
        problem = f"there is no text here: the root <{root}> holds no sound <{tags[0]}>."
        raise InputError(problem, "Check the file.", document.name)
    return itertools.chain([first], records)


def _as_bytes(document: Document, context: ReadContext) -> tuple[str | None, Iterator[bytes]]:
    """The encoding, or None for the one that the file declares, and the bytes.

    A declaration is often left as it was when a file is converted. So --encoding overrides it,
    and so does content that is evidently Unicode.
    """
    head, chunks = peek(document.chunks())
    converted = "utf-8" if _UTF16_DECLARED_IN_ASCII.match(head) else None
    if encoding := context.options.encoding or detect_encoding(head) or converted:
        pieces = decode(chunks, document.name, encoding, mark_damage=context.lenient)
        return "utf-8", (s.replace("\ufeff", "").encode(errors="surrogatepass") for s in pieces)
    require_text(head, document.name)
    return None, chunks


class _BrokenRecordError(Exception):
    """Holds the problem and its line."""


class _RecordParser:
    """expat cannot go on after an error.

    So to get past broken records, it is fed one record at a time, and replaced after a broken one.
    """

    def __init__(
        self, path: str, context: ReadContext, root: str, tags: Sequence[str], encoding: str | None
    ) -> None:
        self._path, self._context, self._root, self._tags = path, context, root, tags
        self._encoding = encoding
        self._around: list[tuple[str, dict[str, str]]] = []  # open elements outside any record
        self._done: list[XmlRecord] = []
        self._line = 1  # of the next piece
        self._restart()

    def _restart(self) -> None:
        self._depth = self._stalled = 0  # within the record; bytes that gave no event
        self._builder, self._first_byte = TreeBuilder(), 0  # of the record
        self._raw = bytearray()  # of the record that is being read
        self._raw_line = self._lines_before = self._line - 1
        self._broken = False
        parser = self._parser = expat.ParserCreate(self._encoding)
        if hasattr(parser, "SetReparseDeferralEnabled"):  # Events must come with their piece.
            parser.SetReparseDeferralEnabled(False)
        if self._around:
            parser.Parse("".join(f"<{tag}>" for tag, _ in self._around).encode())
        parser.buffer_text = parser.specified_attributes = True
        parser.XmlDeclHandler = self._declaration
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._entity

    def parse(self, chunks: Iterator[bytes]) -> Iterator[XmlRecord]:
        pieces = _pieces(chunks, self._tags) if self._context.lenient else _even_pieces(chunks)
        for piece, opens, closes in pieces:
            if opens and self._raw:  # The one before never closed.
                self._leave_out()
            if opens and not self._raw:
                self._raw_line = self._line
            if (opens or self._raw) and len(self._raw) <= MAX_RECORD_BYTES:
                self._raw += piece
            if not self._broken:
                self._feed(piece)
            self._line += piece.count(b"\n")
            if self._broken and closes:
                self._leave_out()
            elif not (self._broken or self._depth) and (closes or self._done):
                self._raw.clear()
            yield from self._done
            self._done.clear()
        if not self._broken:
            self._feed(b"", final=True)
        if self._broken:
            self._leave_out()

    def _feed(self, piece: bytes, *, final: bool = False) -> None:
        try:
            self._parse_within_limits(piece, final)
        except _BrokenRecordError as error:
            problem, line = error.args
            remedy = f"Repair the line, or export the file again. {_NAME_THE_ENCODING}"
            if self._depth and not self._context.lenient:
                self._context.malformed(problem, remedy, self._path, line, "")
            if not self._raw:
                raise InputError(problem, remedy, self._path, line) from None
            self._broken = True

    def _parse_within_limits(self, piece: bytes, final: bool) -> None:
        before = self._parser.CurrentByteIndex
        try:
            self._parser.Parse(piece, final)
        except expat.ExpatError as error:
            cause = "it is cut short" if final else expat.ErrorString(error.code)
            problem = f"this is not well-formed XML: {cause}."
            raise _BrokenRecordError(problem, self._lines_before + error.lineno) from None
        except (LookupError, ValueError) as error:  # expat decodes only single-byte code pages
            problem = f"the encoding that it declares cannot be read ({error})."
            raise InputError(problem, _NAME_THE_ENCODING, self._path, 1) from None
        now = self._parser.CurrentByteIndex
        self._stalled = self._stalled + len(piece) if now == before else 0
        if self._stalled + (now - self._first_byte if self._depth else 0) > MAX_RECORD_BYTES:
            self._fail(f"a record or a tag is over the limit of {MAX_RECORD_BYTES >> 20} MiB.")

    def _leave_out(self) -> None:
        text = self._raw[:10_000].decode(self._encoding or "utf-8", "replace")
        text = text.replace("\ufffd", UNDECODABLE)
        self._context.malformed("this record is broken.", "", self._path, self._raw_line, text)
        self._restart()

    def _declaration(self, _version: str, encoding: str | None, _standalone: int) -> None:
        self._encoding = self._encoding or encoding

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        if not self._around and tag != self._root:
            problem = f"this is XML with the root <{tag}>, where <{self._root}> was expected."
            raise InputError(problem, "Check --corpus-format.", self._path, self._current_line)
        if self._depth + len(self._around) >= MAX_DEPTH:
            self._fail(f"elements are nested deeper than the limit of {MAX_DEPTH}.")
        if self._depth and tag in self._tags:
            self._fail(f"the <{tag}> before this one is not closed.")
        if self._depth or tag in self._tags:
            if not self._depth:
                self._builder, self._first_byte = TreeBuilder(), self._parser.CurrentByteIndex
                self._parser.CharacterDataHandler = self._builder.data
            self._depth += 1
            attributes[_LINE] = str(self._lines_before + self._parser.CurrentLineNumber)
            self._builder.start(tag, attributes)
        else:
            inherited = self._around[-1][1] if self._around else {}
            self._around.append((name, {**inherited, **attributes}))

    def _end(self, name: str) -> None:
        if not self._depth:
            self._around.pop()
            return
        element = self._builder.end(name.rpartition(":")[2])
        self._depth -= 1
        if not self._depth:
            self._done.append(XmlRecord(element, self._around[-1][1]))
            self._parser.CharacterDataHandler = None

    def _entity(self, name: str, *_: object) -> NoReturn:
        # Entities can expand without bound or name other files, and these formats have none.
        self._fail(f"the entity &{name}; is not one of XML's five.")

    def _fail(self, problem: str) -> NoReturn:
        raise _BrokenRecordError(problem, self._current_line)

    @property
    def _current_line(self) -> int:
        return self._lines_before + self._parser.CurrentLineNumber


def _pieces(chunks: Iterator[bytes], tags: Sequence[str]) -> Iterator[tuple[bytes, bool, bool]]:
    """The bytes, cut before and after each record, and whether a piece opens and closes one."""
    name = rf"(?:\w{{1,20}}:)?(?:{'|'.join(tags)})"
    boundary = re.compile(rf"<{name}[\s/>]|</{name}\s{{0,20}}>".encode())
    rest = b""
    for chunk in itertools.chain(filter(None, chunks), [b""]):
        data, rest = rest + chunk, b""
        if chunk and (last := data.rfind(b"<", -64)) >= 0:  # A tag may go on in the next chunk.
            data, rest = data[:last], data[last:]
        start, opens = 0, False
        for match in boundary.finditer(data):
            closes = match[0].startswith(b"</")
            cut = match.end() if closes else match.start()
            yield data[start:cut], opens, closes
            start, opens = cut, not closes
        yield data[start:], opens, False


def _even_pieces(chunks: Iterator[bytes]) -> Iterator[tuple[bytes, bool, bool]]:
    """Small ones, as many records in memory at once would keep the garbage collector busy."""
    for chunk in chunks:
        for start in range(0, len(chunk), _PIECE_BYTES):
            yield chunk[start : start + _PIECE_BYTES], False, False


class _Gap(IntEnum):
    """What the codes between two stretches of text leave behind."""

    NONE = 0
    UNKNOWN = 1  # a space, if two words would otherwise meet
    BREAK = 2


def segment_text(segment: Element, originals: Mapping[str, str] | None = None) -> str:
    """Its words, without codes. `originals` are the codes that XLIFF 2 keeps apart, by id."""
    if not len(segment):
        return segment.text or ""
    texts: list[str] = []
    gap = _Gap.NONE
    for part in _parts(segment, originals or {}):
        if isinstance(part, _Gap):
            gap = max(gap, part)
        elif part:
            meeting = texts[-1][-1] + part[0] if texts else " "
            parted = gap == _Gap.BREAK or (gap == _Gap.UNKNOWN and _WORDS_MEET.match(meeting))
            texts.append(" " + part if parted and not any(map(str.isspace, meeting)) else part)
            gap = _Gap.NONE
    return "".join(texts)


def note_codes(segments: Sequence[Element], context: ReadContext, path: str, line: int) -> None:
    for marked in filter(len, segments):
        if any(inner.tag in _CODES for inner in marked.iter()):
            context.note("units with inline codes, read without them", path, line)
            return


def _parts(element: Element, originals: Mapping[str, str]) -> Iterator[str | _Gap]:
    yield element.text or ""
    for child in element:
        if child.tag in _CODES:
            yield _meaning(child, originals)
        elif child.tag == "cp" and re.fullmatch("[0-9a-fA-F]{1,6}", child.get("hex", "")):
            code_point = int(child.attrib["hex"], 16)  # a character that XML cannot hold
            yield chr(code_point) if code_point < 0x20 else "\ufffd"
        elif child.get("mtype") != "x-sdl-deleted":  # a tracked deletion
            yield from _parts(child, originals)
        yield child.tail or ""


def _meaning(code: Element, originals: Mapping[str, str]) -> str | _Gap:
    kinds = [code.attrib[key].lower() for key in ("type", "ctype", "subType") if key in code.attrib]
    original = code.text or originals.get(code.get("dataRef", ""))
    original = original or code.get("equiv-text") or code.get("equiv") or code.get("disp") or ""
    if any(map(_BREAK_TYPE.fullmatch, kinds)) or _BREAK_CODE.search(original.lower()):
        return _Gap.BREAK
    if _CHARACTER_CODE.fullmatch(original):
        return html.unescape(original)
    return _Gap.UNKNOWN if code.tag in ("ph", "x") and not (kinds or original) else _Gap.NONE
