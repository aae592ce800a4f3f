"""Pairs from a translation memory (TMX), read as a stream."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NoReturn
from xml.parsers import expat

from seqtrain.errors import InputError
from seqtrain.io.text import (
    BYTE_ORDER_MARK,
    MAX_LINE_CHARACTERS,
    decode,
    detect_encoding,
    peek,
    read_chunks,
    require_text,
)
from seqtrain.preprocess.rows import ReadContext, Row, match_language, one_line, quote_names

# These hold the formatting codes of the original document, not its words.
_MARKUP = {"bpt", "ept", "it", "ph", "ut"}
_UTF16_DECLARED_IN_ASCII = re.compile(rb"<\?xml[^>]*utf-16", re.IGNORECASE)
_NAME_THE_ENCODING = "--encoding NAME overrides the encoding that the file declares."


def read_tmx(path: str, context: ReadContext) -> Iterator[Row]:
    parser = _TmxParser(path, context)
    for piece in _xml_pieces(path, context.options.encoding):
        yield from parser.feed(piece)
    yield from parser.feed(b"", final=True)
    if parser.languages and not parser.has_pairs:
        raise InputError(
            f"no unit has both {' and '.join(parser.wanted)}; the languages here are "
            f"{quote_names(sorted(parser.languages))}.",
            "Check -s and -t, or name the two with --columns SRC TGT.",
            path,
        )


def _xml_pieces(path: str, encoding: str | None) -> Iterator[bytes] | Iterator[str]:
    """Bytes, which the parser decodes as the XML declaration says.

    A declaration is often left as it was when a file is converted. So --encoding overrides it,
    and so does content that is evidently Unicode.
    """
    head, chunks = peek(read_chunks(path, path))
    converted = "utf-8" if _UTF16_DECLARED_IN_ASCII.match(head) else None
    if encoding := encoding or detect_encoding(head) or converted:
        return (text.replace(BYTE_ORDER_MARK, "") for text in decode(chunks, path, encoding))
    require_text(head, path)
    return chunks


class _TmxParser:
    """Turns the parser's events into a row for each translation unit."""

    def __init__(self, path: str, context: ReadContext) -> None:
        self._path, self._context = path, context
        self.wanted = context.wanted
        self.languages: set[str] = set()
        self.has_pairs = False
        self._matching = lru_cache(maxsize=256)(match_language)
        self._rows: list[Row] = []
        self._open: list[str] = []
        self._unit_line = 0
        self._variants: list[tuple[str, str]] = []  # (language, text) in the current unit
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._characters
        self._parser.EntityDeclHandler = self._parser.SkippedEntityHandler = self._entity

    def feed(self, piece: bytes | str, *, final: bool = False) -> list[Row]:
        try:
            self._parser.Parse(piece, final)
        except expat.ExpatError as error:
            problem = f"this is not well-formed XML: {expat.ErrorString(error.code)}."
            remedy = f"Repair the line, or export the memory again. {_NAME_THE_ENCODING}"
            raise InputError(problem, remedy, self._path, error.lineno) from None
        except (LookupError, ValueError) as error:  # expat decodes only single-byte code pages
            problem = f"the encoding that it declares cannot be read ({error})."
            raise InputError(problem, _NAME_THE_ENCODING, self._path, 1) from None
        rows, self._rows = self._rows, []
        return rows

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if not self._open and tag != "tmx":
            self._refuse(f"this is XML with the root <{tag}>, not TMX.", "Export it as TMX.")
        self._open.append(tag)
        if tag == "tu":
            self._unit_line, self._variants = self._parser.CurrentLineNumber, []
        elif tag == "tuv":
            self._variants.append((attributes.get("xml:lang") or attributes.get("lang", ""), ""))

    def _characters(self, text: str) -> None:
        if "seg" in self._open and self._variants and _MARKUP.isdisjoint(self._open):
            language, start = self._variants[-1]
            self._variants[-1] = language, start + text
            if len(start) + len(text) > MAX_LINE_CHARACTERS:
                problem = f"the segment is longer than {MAX_LINE_CHARACTERS:,} characters."
                self._refuse(problem, "Put one sentence in each segment.")

    def _end(self, _tag: str) -> None:
        if self._open.pop() != "tu":
            return
        languages = tuple(language for language, _ in self._variants)
        self.languages.update(languages)
        sources, targets = (self._matching(languages, wanted) for wanted in self.wanted)
        if not (sources and targets):
            self._context.skip("units without both languages", self._path, self._unit_line)
        elif len(sources) > 1 or len(targets) > 1:
            problem = f"several variants of this unit fit a language: {quote_names(languages)}."
            text = "\t".join(text for _, text in self._variants)
            remedy = "Choose with --columns SRC TGT."
            self._context.malformed(problem, remedy, self._path, self._unit_line, text)
        else:
            source, target = (one_line(self._variants[i][1]) for i in (*sources, *targets))
            self._rows.append((self._unit_line, source, target))
            self.has_pairs = True

    def _entity(self, name: str, *_: object) -> NoReturn:
        # Entities can expand without bound or name other files, and TMX allows none of its own.
        self._refuse(f"the entity &{name}; is not one of XML's five.", "Write its text instead.")

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        raise InputError(problem, remedy, self._path, self._parser.CurrentLineNumber)
