"""The bilingual files of translators' tools: XLIFF 1.2 and 2."""

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats.markup import line_of, note_codes, read_records, segment_text
from seqtrain.corpus.rows import ReadContext, Row, quote_names
from seqtrain.errors import InputError
from seqtrain.text.language_names import is_named, synonyms

_TAGS = ("source", "target")
_NOT_TRANSLATED = ("new", "needs-translation")  # Such a target is often a copy of the source.


def read_xliff(document: Document, context: ReadContext) -> Iterator[Row]:
    path = document.name
    places: dict[tuple[str, str], list[int] | None] = {}
    for unit, inherited in read_records(document, context, "xliff", ["trans-unit", "unit"]):
        languages = _languages(inherited)
        if languages not in places:
            places[languages] = _places(languages, context, path)
        if (chosen := places[languages]) is None:
            context.skip("units in other languages", path, line_of(unit))
            continue
        if unit.get("translate", inherited.get("translate")) == "no":
            context.skip("units that are not to be translated", path, line_of(unit))
            continue
        originals = {d.get("id", ""): segment_text(d) for d in unit.iterfind("originalData/data")}
        for pair in _segments(unit):
            line, segments = line_of(pair[0]), [pair[place] for place in chosen]
            texts = [segment_text(segment, originals) for segment in segments]
            if context.only or not context.with_target or pair[1].text or len(pair[1]):
                note_codes(segments, context, path, line)
                yield line, texts
            else:
                context.skip("units without a translation", path, line)
    if places and not any(places.values()):
        found = quote_names([f"{source} to {target or '?'}" for source, target in places])
        problem = f"nothing here is in {context.wanted}; the file translates {found}."
        raise InputError(problem, f"Check the languages. {context.how_to_choose}", path)


def _languages(attributes: Mapping[str, str]) -> tuple[str, str]:
    return (
        attributes.get("source-language") or attributes.get("srcLang", ""),
        attributes.get("target-language") or attributes.get("trgLang", ""),
    )


def _places(languages: tuple[str, str], context: ReadContext, path: str) -> list[int] | None:
    """For each side, 0 for <source> or 1 for <target>. The file may translate the other way."""
    usual = [int(side.role != "source") for side in context.sides]
    for places in (usual, [1 - place for place in usual]):
        if all(
            side.column == _TAGS[place]
            or is_named(languages[place], side.label)
            or not (side.column in _TAGS or (synonyms(side.label) and languages[place]))
            for side, place in zip(context.sides, places, strict=True)
        ):
            context.took(path, [f"<{_TAGS[p]}> ({languages[p] or 'no language'})" for p in places])
            return places
    return None


def _segments(unit: Element) -> Iterator[tuple[Element, Element]]:
    """Sources and their targets, which are empty where there is no translation."""
    nothing = Element("target")
    for holder in unit.findall("segment") if unit.tag == "unit" else [unit]:
        source, target = holder.find("source"), holder.find("target")
        if target is None or target.get("state") in _NOT_TRANSLATED:
            target = nothing
        # XLIFF 1.2 marks the sentences of a paragraph in a second copy of the source.
        sentences, translations = _marked(holder.find("seg-source")), _marked(target)
        if sentences and (translations or target is nothing):
            yield from ((mark, translations.get(key, nothing)) for key, mark in sentences.items())
        else:
            yield Element("source", unit.attrib) if source is None else source, target


def _marked(text: Element | None) -> dict[str | None, Element]:
    marks = () if text is None else text.iter("mrk")
    return {mark.get("mid"): mark for mark in marks if mark.get("mtype") == "seg"}
