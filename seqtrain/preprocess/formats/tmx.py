"""Translation memories (TMX), with any number of languages."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from seqtrain.errors import InputError
from seqtrain.preprocess.documents import Document
from seqtrain.preprocess.formats.markup import line_of, note_codes, read_records, segment_text
from seqtrain.preprocess.languages import match_language
from seqtrain.preprocess.rows import ReadContext, Row, quote_names


def read_tmx(document: Document, context: ReadContext) -> Iterator[Row]:
    path = document.name
    seen: set[str] = set()
    taken: set[tuple[str, ...]] = set()
    for unit, _ in read_records(document, context, "tmx", ["tu"]):
        line, variants = line_of(unit), unit.findall("tuv")
        languages = tuple(v.get("xml:lang") or v.get("lang", "") for v in variants)
        seen.update(languages)
        found = [match_language(languages, side.label or side.role) for side in context.sides]
        if not all(found) and context.only:
            yield line, [""]
        elif not all(found):
            context.skip("units without both languages", path, line)
        elif max(map(len, found)) > 1:
            problem = f"several variants of this unit fit a language: {quote_names(languages)}."
            text = "\t".join(map(_text, variants))
            context.malformed(problem, context.how_to_choose, path, line, text)
        else:
            chosen = [variants[index] for (index,) in found]
            if (names := tuple(languages[index] for (index,) in found)) not in taken:
                taken.add(names)
                context.took(path, [f"the variants in {name!r}" for name in names])
            note_codes(
                [seg for variant in chosen for seg in variant.iter("seg")], context, path, line
            )
            yield line, list(map(_text, chosen))
    if seen and not taken:
        problem = (
            f"no unit has {context.wanted}; the languages here are {quote_names(sorted(seen))}."
        )
        raise InputError(problem, f"Check the languages. {context.how_to_choose}", path)


def _text(variant: Element) -> str:
    return "".join(map(segment_text, variant.iter("seg")))
