"""Translation memories (TMX), with any number of languages."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from xml.etree.ElementTree import Element

from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats.markup import line_of, note_codes, read_records, segment_text
from seqtrain.corpus.rows import ReadContext, Row, quote_names
from seqtrain.errors import InputError
from seqtrain.text.language_names import match_language


def read_tmx(document: Document, context: ReadContext) -> Iterator[Row]:
    path = document.name
    seen: set[str] = set()
    has_pairs = False

    @lru_cache(maxsize=256)  # Most units have the same languages.
    def places(languages: tuple[str, ...]) -> list[int] | None:
        """Each side's variant. Empty if a side has none, and None if one has several."""
        seen.update(languages)
        found = [match_language(languages, side.label or side.role) for side in context.sides]
        if not all(found):
            return []
        if max(map(len, found)) > 1:
            return None
        context.took(path, [f"the variants in {languages[index]!r}" for (index,) in found])
        return [index for (index,) in found]

    for unit, _ in read_records(document, context, "tmx", ["tu"]):
        line, variants = line_of(unit), unit.findall("tuv")
        languages = tuple([v.get("xml:lang") or v.get("lang", "") for v in variants])
        if chosen := places(languages):
            has_pairs, texts, segments = True, [], []
            for index in chosen:
                segments += (own := list(variants[index].iter("seg")))
                texts.append(_text(own))
            note_codes(segments, context, path, line)
            yield line, texts
        elif chosen is None:
            problem = f"several variants of this unit fit a language: {quote_names(languages)}."
            text = "\t".join(_text(variant.iter("seg")) for variant in variants)
            context.malformed(problem, context.how_to_choose, path, line, text)
        elif context.only:
            yield line, [""]
        else:
            context.skip("units without both languages", path, line)
    if seen and not has_pairs:
        problem = (
            f"no unit has {context.wanted}; the languages here are {quote_names(sorted(seen))}."
        )
        raise InputError(problem, f"Check the languages. {context.how_to_choose}", path)


def _text(segments: Iterable[Element]) -> str:
    return "".join(map(segment_text, segments))
