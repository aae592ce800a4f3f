"""Reads WMT's test sets: SGML with a file for each side, or XML with all sides in one file."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats.markup import local_name, read_elements, segment_text
from seqtrain.corpus.rows import ReadContext, quote_names
from seqtrain.errors import InputError
from seqtrain.io.text import OVERLONG
from seqtrain.text.language_names import is_named

MAX_CHARACTERS = 500_000_000
"""A test set is held in memory, so that its translations can be aligned."""

SegmentId = tuple[object, str]
"""The id of a document, and the id of a segment in it."""

_KINDS = {"src": "source", "ref": "reference", "hyp": "system"}
_SGML_TAG = re.compile(r"<(/?)(srcset|refset|tstset|doc|seg)((?:\s[^<>]*)?/?)>", re.IGNORECASE)
_SGML_ATTRIBUTE = re.compile(r"""\b(docid|sysid|refid|id)\s*=\s*("[^"]*"|'[^']*'|[^\s"']+)""")
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});")


@dataclass
class Version:
    """The source of a test set, or one translation of it."""

    kind: str
    name: str
    language: str = ""
    segments: dict[SegmentId, tuple[int, str]] = field(default_factory=dict)
    """The line number and the text of each segment."""

    def __str__(self) -> str:
        return " ".join(filter(None, ["the", _KINDS[self.kind], self.name and repr(self.name)]))


class TestSet(NamedTuple):
    ids: list[SegmentId]
    """The segments that count, in the order of the file."""
    versions: list[Version]
    chosen_name: str | None
    """The reference or the system that the user chose as FILE#NAME."""


def read_xml(document: Document, context: ReadContext) -> TestSet:
    """Read all versions, and leave out the segments that sacreBLEU leaves out.

    In a file with references, those are the test suites and the segments without a reference.
    They are left out of every side, so that a translation of the source matches the references.
    """
    path, size, count = document.name, 0, document.text_counter()
    found: dict[tuple[str, str, str], Version] = {}
    is_suite: dict[object, bool] = {}
    for number, doc in enumerate(read_elements(document, context, "dataset", ["doc"])):
        doc_id = number if doc.get("id") in is_suite else doc.get("id", number)
        is_suite[doc_id] = "testsuite" in doc.attrib
        for text in (child for child in doc if local_name(child) in _KINDS):
            kind = local_name(text)
            name = "" if kind == "src" else text.get("translator") or text.get("system", "")
            label = kind, name, text.get("lang") or text.get("language", "")
            segments = found.setdefault(label, Version(*label)).segments
            for position, segment in enumerate(text.iter("{*}seg"), 1):
                key: SegmentId = doc_id, segment.get("id", str(position))
                words = segment_text(segment)
                count(len(words))  # Segments inside each other repeat their text.
                if key in segments:
                    problem, remedy = f"the id {key[1]} occurs twice.", "Renumber the segments."
                    context.reject(problem, remedy, path, segment.sourceline, words)
                    continue
                segments[key] = segment.sourceline, words.strip()
                size = _checked_size(size + len(words) + 100, path)
    versions = list(found.values())
    sources = [version for version in versions if version.kind == "src"] or versions[:1]
    lines = {key: line for version in sources for key, (line, _) in version.segments.items()}
    references = [version for version in versions if version.kind == "ref"]
    references = [r for r in references if is_named(r.language, context.target_lang)] or references
    translated = {key for r in references for key, (_, text) in r.segments.items() if text}
    ids = []
    for key in sorted(lines, key=lines.__getitem__):
        if translated and (key not in translated or is_suite[key[0]]):
            context.skip("segments of test suites, or without a reference", path, lines[key])
        else:
            ids.append(key)
    return TestSet(ids, versions, document.part)


def aligned_ids(
    first: Sequence[SegmentId], other: Sequence[SegmentId], name: str, context: ReadContext
) -> Sequence[SegmentId]:
    """Return the `other` ids, of the file `name`, in the order of `first` if they are the same."""
    if set(first) == set(other):
        return first
    if len(first) == len(other):  # Unequal lengths are an error elsewhere.
        shared = set(first) & set(other)
        if moved := [a for a, b in zip(first, other, strict=True) if a != b and a in shared]:
            problem = (
                "its segments have other ids than the first file's, and cannot be paired by "
                f"position: segment {moved[0][1]} of {moved[0][0]!r} is in another place."
            )
            raise InputError(problem, "Check that both files belong to one test set.", name)
        warning = "its segments have other ids than the first file's, and are paired by position."
        context.warn(name, warning)
    return other


def read_sgml(document: Document, context: ReadContext) -> list[Version]:
    """SGML needs its own parser: a segment may hold a bare & or <, and tags may be in capitals."""
    path, kept, size = document.name, [], 0
    for line_text in document.lines(context):
        size = _checked_size(size + len(line_text) + 100, path)
        kept.append(line_text)
    found: dict[str, Version] = {}
    for number, (name, doc, segment, line, text) in enumerate(_sgml_segments(kept, path, context)):
        segments = found.setdefault(name, Version("ref", name)).segments
        key = (doc, segment)
        segments[(key, str(number)) if key in segments else key] = line, text
    if document.part and document.part not in found:
        problem = f"the translations here are {quote_names(list(found))}."
        raise InputError(problem, "Name one of them as FILE#NAME.", path)
    versions = list(found.values())
    if max(Counter(key for v in versions for key in v.segments).values(), default=0) <= 1:
        # No segment comes twice, so this is one text, whoever translated each document.
        pairs = (item for version in versions for item in version.segments.items())
        return [Version("ref", "", segments=dict(sorted(pairs, key=lambda item: item[1][0])))]
    return [found[document.part]] if document.part else versions


def _sgml_segments(
    lines: list[str], path: str, context: ReadContext
) -> Iterator[tuple[str, str, str, int, str]]:
    """Yield the translator, the document, the id, the line and the text of each segment."""
    content = "\n".join(lines)
    tags = list(_SGML_TAG.finditer(content))
    line, position, in_set = 1, 0, False
    set_name = name = doc = ""
    for tag, following in zip(tags, [*tags[1:], None], strict=False):
        line += content.count("\n", position, tag.start())
        position, kind = tag.start(), tag[2].lower()
        values = {key: value.strip("\"'") for key, value in _SGML_ATTRIBUTE.findall(tag[3])}
        if kind.endswith("set"):
            in_set, set_name = not tag[1], values.get("refid") or values.get("sysid", "")
        elif kind == "doc":
            name, doc = set_name or values.get("sysid", ""), values.get("docid", "")
        elif not tag[1]:
            text = content[tag.end() : following.start() if following else None]
            if tag[3].endswith("/"):
                text = ""
            elif not (following and following[0].lower().startswith("</seg")):
                if not context.skips_malformed:
                    context.reject("this segment has no </seg>.", "Add it.", path, line, text)
                text = OVERLONG + text  # This mark later removes it together with the other side.
            text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text.strip())
            yield name, doc, values.get("id", ""), line, text
    if in_set:
        problem = "the set of documents is not closed, so the file seems to be cut short."
        raise InputError(problem, "Download it again, or add the closing tag.", path, line)


def _checked_size(size: int, path: str) -> int:
    if size > MAX_CHARACTERS:
        problem = f"a test set may hold {MAX_CHARACTERS:,} characters, and this one has more."
        raise InputError(problem, "Give so large a corpus as plain text.", path)
    return size
