"""Pairs from a translation memory (TMX), read as a stream."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NoReturn
from xml.parsers import expat

from seqtrain.errors import InputError
from seqtrain.io.text import BYTE_ORDER_MARK, MAX_LINE_CHARACTERS, read_text
from seqtrain.preprocess.rows import Reading, Row, matching, one_line, quoted

# These hold the formatting codes of the original document, not its words.
_MARKUP = {"bpt", "ept", "it", "ph", "ut"}


def read_tmx(path: str, reading: Reading) -> Iterator[Row]:
    memory = _Memory(path, reading)
    for piece in read_text(path, path):
        yield from memory.feed(piece)
    yield from memory.feed("", final=True)
    if memory.languages and not memory.has_pairs:
        raise InputError(
            f"no unit has both {' and '.join(memory.wanted)}; the languages here are "
            f"{quoted(sorted(memory.languages))}.",
            "Check -s and -t, or name the two with --columns SRC TGT.",
            path,
        )


class _Memory:
    def __init__(self, path: str, reading: Reading) -> None:
        self._path, self._reading = path, reading
        self.wanted = reading.wanted
        self.languages: set[str] = set()
        self.has_pairs = False
        self._matching = lru_cache(maxsize=256)(matching)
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

    def feed(self, text: str, final: bool = False) -> list[Row]:
        try:
            self._parser.Parse(text.replace(BYTE_ORDER_MARK, ""), final)
        except expat.ExpatError as error:
            problem = f"this is not well-formed XML: {expat.ErrorString(error.code)}."
            remedy = "Repair the line, or export the memory again."
            raise InputError(problem, remedy, self._path, error.lineno) from None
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
            self._reading.skip("units without both languages", self._path, self._unit_line)
        elif len(sources) > 1 or len(targets) > 1:
            problem = f"several variants of this unit fit a language: {quoted(languages)}."
            text = "\t".join(text for _, text in self._variants)
            remedy = "Choose with --columns SRC TGT."
            self._reading.malformed(problem, remedy, self._path, self._unit_line, text)
        else:
            source, target = (one_line(self._variants[i][1]) for i in (*sources, *targets))
            self._rows.append((self._unit_line, source, target))
            self.has_pairs = True

    def _entity(self, name: str, *_: object) -> NoReturn:
        # Entities can expand without bound or name other files, and TMX allows none of its own.
        self._refuse(f"the entity &{name}; is not one of XML's five.", "Write its text instead.")

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        raise InputError(problem, remedy, self._path, self._parser.CurrentLineNumber)
