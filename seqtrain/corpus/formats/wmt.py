"""WMT's test sets: SGML with a file for each side, and since 2021 XML with all sides in one."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats.markup import line_of, read_records, segment_text
from seqtrain.corpus.rows import ReadContext, Row, Side, quote_names
from seqtrain.errors import InputError
from seqtrain.io.text import OVERLONG
from seqtrain.text.language_names import is_named, synonyms

MAX_CHARACTERS = 500_000_000
"""A test set is held in memory, to line its translations up."""

SegmentId = tuple[object, str]
"""Document and segment."""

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
    """Line and text."""

    def __str__(self) -> str:
        return " ".join(filter(None, ["the", _KINDS[self.kind], self.name and repr(self.name)]))


def read_wmt(document: Document, context: ReadContext) -> Iterator[Row]:
    """Of several references, the first that is complete."""
    keys, versions = read_xml_versions(document, context)
    chosen = [choose_versions(versions, keys, side, document, context) for side in _sides(context)]
    context.took(document.name, [_describe_first(found) for found in chosen])
    for key in keys:
        segments = [found[0].segments.get(key) for found in chosen]
        line = next((segment[0] for segment in segments if segment), 1)
        if all(segments) or context.only:
            yield line, [segment[1] if segment else "" for segment in segments]
        else:
            context.skip("segments without both languages", document.name, line)


def _sides(context: ReadContext) -> list[Side]:
    return context.sides if context.with_target else context.sides[:1]


def _describe_first(found: list[Version]) -> str:
    others = quote_names([version.name for version in found[1:]])
    return f"{found[0]} (FILE#NAME would choose {others})" if others else str(found[0])


def read_xml_versions(
    document: Document, context: ReadContext
) -> tuple[list[SegmentId], list[Version]]:
    """The segments that count, and all that the file holds.

    Where there are references, sacreBLEU leaves out test suites and segments that have none. So
    does this, for every side, so that a translation of the sources lines up with the references.
    """
    path, size = document.name, 0
    found: dict[tuple[str, str, str], Version] = {}
    is_suite: dict[object, bool] = {}
    for number, (doc, _) in enumerate(read_records(document, context, "dataset", ["doc"])):
        doc_id = number if doc.get("id") in is_suite else doc.get("id", number)
        is_suite[doc_id] = "testsuite" in doc.attrib
        for text in (child for child in doc if child.tag in _KINDS):
            name = text.get("translator") or text.get("system", "")
            label = (
                text.tag,
                "" if text.tag == "src" else name,
                text.get("lang") or text.get("language", ""),
            )
            segments = found.setdefault(label, Version(*label)).segments
            for position, segment in enumerate(text.iter("seg"), 1):
                key: SegmentId = doc_id, segment.get("id", str(position))
                words = segment_text(segment)
                if key in segments:
                    problem, remedy = f"the id {key[1]} occurs twice.", "Number the segments anew."
                    context.malformed(problem, remedy, path, line_of(segment), words)
                    continue
                segments[key] = line_of(segment), words.strip()
                size = _checked_size(size + len(words) + 100, path)
    versions = list(found.values())
    sources = [version for version in versions if version.kind == "src"] or versions[:1]
    lines = {key: line for version in sources for key, (line, _) in version.segments.items()}
    references = [version for version in versions if version.kind == "ref"]
    references = [r for r in references if is_named(r.language, context.target_lang)] or references
    translated = {key for r in references for key, (_, text) in r.segments.items() if text}
    keys = []
    for key in sorted(lines, key=lines.__getitem__):
        if translated and (key not in translated or is_suite[key[0]]):
            context.skip("segments of test suites, or without a reference", path, lines[key])
        else:
            keys.append(key)
    return keys, versions


def choose_versions(
    versions: list[Version],
    keys: list[SegmentId],
    side: Side,
    document: Document,
    context: ReadContext,
) -> list[Version]:
    """Those that can stand for `side`. A test set also serves for the reverse direction."""
    kinds = {"source": ["src", "ref"], "target": ["ref", "src"], "system": ["hyp"]}[side.role]
    in_language = [version for version in versions if is_named(version.language, side.label)]
    if not in_language and not synonyms(side.label):  # no language, or a name such as "src"
        in_language, kinds = versions, kinds[:1]
    found: list[Version] = next(
        filter(None, ([v for v in in_language if v.kind == kind] for kind in kinds)), []
    )
    if document.part and (side.role != "source" or any(version.name for version in found)):
        found = [v for v in in_language if v.name == document.part]
    if not found or len({version.language for version in found}) > 1:
        held = ", ".join(f"{version} in {version.language}" for version in versions[:12])
        raise InputError(
            f"there is no one {side.role} text{f' in {side.language}' if side.language else ''} "
            f"here. It holds {held or 'no segments'}.",
            "Check the languages, and choose a reference or a system as FILE#NAME.",
            document.name,
        )
    complete = [version for version in found if all(key in version.segments for key in keys)]
    if complete and (others := [version.name for version in found if version not in complete]):
        context.warn(document.name, f"left out, as they lack segments: {quote_names(others)}.")
    return sorted(complete or found, key=lambda version: version.name)


def order_of(
    first: Sequence[SegmentId], other: Sequence[SegmentId], name: str, context: ReadContext
) -> Sequence[SegmentId]:
    """The ids of the file `name` in the order of another file's, if both have the same."""
    if set(first) == set(other):
        return first
    if len(first) == len(other):  # Unequal lengths are an error elsewhere.
        context.warn(name, "its segments have other ids than the first file's, and go by position.")
    return other


def read_sgml_versions(document: Document, context: ReadContext) -> list[Version]:
    """This is not XML: a segment may hold a bare & or <, and tags may be in capitals."""
    path, kept, size = document.name, [], 0
    for line_text in document.lines(context.options.encoding, mark_damage=context.lenient):
        size = _checked_size(size + len(line_text) + 100, path)
        kept.append(line_text)
    found: dict[str, Version] = {}
    for number, (name, doc, segment, line, text) in enumerate(_segments(kept, path, context)):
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


def _segments(
    lines: list[str], path: str, context: ReadContext
) -> Iterator[tuple[str, str, str, int, str]]:
    """Translator, document, id, line and text of each segment."""
    content = "\n".join(lines)
    tags = list(_SGML_TAG.finditer(content))
    line, position, in_set = 1, 0, False
    of_set = name = doc = ""
    for tag, following in zip(tags, [*tags[1:], None], strict=False):
        line += content.count("\n", position, tag.start())
        position, kind = tag.start(), tag[2].lower()
        values = {key: value.strip("\"'") for key, value in _SGML_ATTRIBUTE.findall(tag[3])}
        if kind.endswith("set"):
            in_set, of_set = not tag[1], values.get("refid") or values.get("sysid", "")
        elif kind == "doc":
            name, doc = of_set or values.get("sysid", ""), values.get("docid", "")
        elif not tag[1]:
            text = content[tag.end() : following.start() if following else None]
            if tag[3].endswith("/"):
                text = ""
            elif not (following and following[0].lower().startswith("</seg")):
                if not context.lenient:
                    context.malformed("this segment has no </seg>.", "Add it.", path, line, text)
                text = OVERLONG + text  # left out later, together with the other side
            text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text.strip())
            yield name, doc, values.get("id", ""), line, text
    if in_set:
        context.warn(path, "the set of documents is not closed, so the file may be cut short.")


def _checked_size(size: int, path: str) -> int:
    if size > MAX_CHARACTERS:
        problem = f"a test set may hold {MAX_CHARACTERS:,} characters, and this one has more."
        raise InputError(problem, "Give so large a corpus as plain text.", path)
    return size
