"""Reads XLIFF 1.2 and 2, the bilingual files of translators' tools."""

from collections.abc import Iterator

from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats.markup import (
    Element,
    Unit,
    has_codes,
    local_name,
    read_elements,
    segment_text,
)
from seqtrain.corpus.rows import ReadContext

_UNTRANSLATED_STATES = ("new", "needs-translation")  # Such a target is often a copy of the source.
_CODE_START = 256
"""Only so much of a code is looked at, because any number of places may refer to it."""


def read_xliff(document: Document, context: ReadContext) -> Iterator[Unit]:
    """Each unit has the source's text, followed by the target's if it is translated."""
    parent, count = None, document.text_counter()
    for unit in read_elements(document, context, "xliff", ["trans-unit", "unit"]):
        if unit.getparent() is not parent:
            parent, outermost_first = unit.getparent(), reversed(list(unit.iterancestors()))
            inherited = {key: value for e in outermost_first for key, value in e.items()}
            languages = (
                inherited.get("source-language") or inherited.get("srcLang", ""),
                inherited.get("target-language") or inherited.get("trgLang", ""),
            )
        if unit.get("translate", inherited.get("translate")) == "no":
            context.skip("units that are not to be translated", document.name, unit.sourceline)
            continue
        holders, originals = [unit], {}
        if local_name(unit) == "unit":  # This is XLIFF 2.
            holders = list(unit.iterchildren("{*}segment"))
            for codes in unit.iterchildren("{*}originalData"):
                originals = {code.get("id", ""): segment_text(code)[:_CODE_START] for code in codes}
        for holder in holders:
            for source, target in _sentence_pairs(holder):
                is_translated = target is not None and (target.text or len(target))
                pair: list[Element] = [source, target] if is_translated else [source]
                texts = [segment_text(segment, originals) for segment in pair]
                if has_children := any(map(len, pair)):
                    count(sum(map(len, texts)))  # Sentences inside each other repeat their text.
                line = source.sourceline or holder.sourceline
                yield Unit(line, languages, texts, has_children and any(map(has_codes, pair)))


def _sentence_pairs(holder: Element) -> list[tuple[Element, Element | None]]:
    children = {local_name(child): child for child in reversed(holder)}
    target = children.get("target")
    if target is not None and target.get("state") in _UNTRANSLATED_STATES:
        target = None
    # XLIFF 1.2 marks the sentences of a paragraph in a second copy of the source.
    if sentences := _marked_sentences(children.get("seg-source")):
        translations = _marked_sentences(target)
        if translations or target is None:
            return [(sentence, translations.get(key)) for key, sentence in sentences.items()]
    return [(children.get("source", holder.makeelement("source")), target)]


def _marked_sentences(text: Element | None) -> dict[str | None, Element]:
    marks = () if text is None else text.iter("{*}mrk")
    return {mark.get("mid"): mark for mark in marks if mark.get("mtype") == "seg"}
