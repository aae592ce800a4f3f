"""Streams the elements of an XML file, and gives the text of a segment without its inline codes."""

import html
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from seqtrain.corpus.documents import Document
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError
from seqtrain.io.text import decode, detect_encoding

Element: TypeAlias = Any
"""An element of lxml, which has no type annotations."""

MAX_RECORD_BYTES = 16 << 20

_DECLARES_LEGACY_ENCODING = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["'](?!utf)""", re.IGNORECASE)
_TOO_LARGE_REMEDY = "Export the file again, with only the text and no embedded documents."

# These elements stand for formatting or a variable of the original document, not for its words.
_CODES = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}
_BREAK_TYPE = re.compile(r"(x-|xlf:)?(html-)?(lb|pb|cb|br|tab|(line|page)?-?break|newline|nbsp)")
_BREAK_CODE = re.compile(
    r"</?(\w+:)?(br|hr|p|div|li|t[dhr]|h[1-6]|tab|line-break)\b|\\(n|r|t|par|line|tab)\b|\A\s+\Z"
)
_CHARACTER_CODE = re.compile(r"&#?\w{1,32};")
# Scripts before U+0E00 (Thai), Georgian and extended Latin and Greek put spaces between words.
_SPACED = r"(?=[\0-\u0dff\u10a0-\u10ff\u1e00-\u1fff])"
_WORDS_MEET = re.compile(rf"{_SPACED}[\w.,:;!?]{_SPACED}\w")


class Unit(NamedTuple):
    """One sentence of a TMX or XLIFF file, in each of its languages."""

    line: int
    languages: tuple[str, ...]
    texts: list[str]
    has_codes: bool


def read_elements(
    document: Document, context: ReadContext, root: str, tags: Sequence[str]
) -> Iterator[Element]:
    """Yield the elements with one of the `tags`, in any namespace, and free them afterwards."""
    from lxml import etree

    path = document.name
    encoding, chunks = _parser_input(document, context)
    parser = etree.XMLPullParser(
        tag=["{*}" + tag for tag in tags],
        encoding=encoding,
        resolve_entities=False,
        load_dtd=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    last, pending_bytes = None, 0
    try:
        for piece in chunks:
            parser.feed(piece)
            # lxml only logs an undefined entity, as it is told not to resolve any.
            for entry in parser.feed_error_log:
                if entry.type_name.endswith("UNDECLARED_ENTITY"):
                    raise _syntax_error(entry.message, path, entry.line)
            pending_bytes += len(piece)
            for _, element in parser.read_events():
                if last is None:
                    _check_document(element.getroottree(), root, path)
                last, pending_bytes = element, 0
                yield element
            if pending_bytes > MAX_RECORD_BYTES:
                problem = f"no <{tags[0]}> ends within the limit of {MAX_RECORD_BYTES >> 20} MiB."
                line = 1 if last is None else last.sourceline
                raise InputError(problem, _TOO_LARGE_REMEDY, path, line)
            if last is not None:
                _free_elements_before(last)
        tree = parser.close().getroottree()
    except etree.XMLSyntaxError as error:
        raise _syntax_error(error.msg.rsplit(", line ", 1)[0], path, error.lineno or 1) from None
    if last is None:
        _check_document(tree, root, path)
        problem = f"there is no text here: the root <{root}> holds no <{tags[0]}>."
        raise InputError(problem, "Check the file.", path)


def _parser_input(document: Document, context: ReadContext) -> tuple[str | None, Iterator[bytes]]:
    """Return the encoding and the bytes for lxml. With no encoding, it follows the declaration.

    Converting a file to Unicode leaves its declaration wrong, so Unicode is decoded like any text.
    """
    encoding, head = context.options.encoding, document.head
    if not encoding and _DECLARES_LEGACY_ENCODING.match(head) and not detect_encoding(head):
        return None, document.chunks()
    pieces = decode(document.chunks(), document.name, encoding)
    return "utf-8", (s.replace("\ufeff", "").encode(errors="surrogatepass") for s in pieces)


def _syntax_error(cause: str, path: str, line: int) -> InputError:
    if "XML_PARSE_HUGE" in cause:  # The parser has limits on the depth and the size of elements.
        problem = f"this is over a limit of the XML parser ({cause.partition(',')[0]})."
        return InputError(problem, _TOO_LARGE_REMEDY, path, line)
    remedy = (
        "Repair the line, or export the file again. If the file declares the wrong encoding, "
        "name the right one with --encoding."
    )
    return InputError(f"this is not well-formed XML: {cause.strip()}.", remedy, path, line)


def _check_document(tree: Any, root: str, path: str) -> None:
    # Entities can expand without bound or name other files, and these formats need none.
    if (dtd := tree.docinfo.internalDTD) is not None and (entities := dtd.entities()):
        problem = f"the file declares the entity &{entities[0].name};, and entities are not read."
        raise InputError(problem, "Replace each entity by its text, and delete the DOCTYPE.", path)
    if (found := local_name(tree.getroot())) != root:
        problem = f"this is XML with the root <{found}>, where <{root}> was expected."
        raise InputError(problem, "Check --corpus-format.", path, tree.getroot().sourceline)


def _free_elements_before(element: Element) -> None:
    while (parent := element.getparent()) is not None:
        del parent[: parent.index(element)]
        element = parent


def local_name(element: Element) -> str:
    """Return the element's tag without its namespace."""
    return str(element.tag).rpartition("}")[2]


class _Gap(IntEnum):
    """What replaces the codes between two stretches of text."""

    NONE = 0
    SPACE_BETWEEN_WORDS = 1
    SPACE = 2


def has_codes(segment: Element) -> bool:
    return len(segment) > 0 and any(local_name(inner) in _CODES for inner in segment.iter())


def segment_text(segment: Element, originals: Mapping[str, str] | None = None) -> str:
    """Return the text without codes. XLIFF 2 keeps the codes' contents in `originals`, by id."""
    if not len(segment):
        return segment.text or ""
    texts: list[str] = []
    gap = _Gap.NONE
    for part in _parts(segment, originals or {}):
        if isinstance(part, _Gap):
            gap = max(gap, part)
        elif part:
            seam = texts[-1][-1] + part[0] if texts else " "
            parted = gap == _Gap.SPACE or (gap != _Gap.NONE and _WORDS_MEET.match(seam))
            texts.append(" " + part if parted and not any(map(str.isspace, seam)) else part)
            gap = _Gap.NONE
    return "".join(texts)


def _parts(element: Element, originals: Mapping[str, str]) -> Iterator[str | _Gap]:
    yield element.text or ""
    for child in element:
        if (tag := local_name(child)) in _CODES:
            yield _replacement(child, tag, originals)
        elif tag == "cp" and re.fullmatch("[0-9a-fA-F]{1,6}", child.get("hex", "")):
            code_point = int(child.get("hex"), 16)  # XML itself cannot hold this character.
            yield chr(code_point) if code_point < 0x20 else "\ufffd"
        elif child.get("mtype") != "x-sdl-deleted":  # This is a tracked deletion in Trados.
            yield from _parts(child, originals)
        yield child.tail or ""


def _replacement(code: Element, tag: str, originals: Mapping[str, str]) -> str | _Gap:
    values = dict(code.items())
    kinds = [values[key].lower() for key in ("type", "ctype", "subType") if key in values]
    original = code.text or originals.get(values.get("dataRef", "")) or values.get("equiv-text")
    original = original or values.get("equiv") or values.get("disp") or ""
    if any(map(_BREAK_TYPE.fullmatch, kinds)) or _BREAK_CODE.search(original.lower()):
        return _Gap.SPACE
    if _CHARACTER_CODE.fullmatch(original):
        return html.unescape(original)
    is_unexplained = tag in ("ph", "x") and not (kinds or original)
    return _Gap.SPACE_BETWEEN_WORDS if is_unexplained else _Gap.NONE
