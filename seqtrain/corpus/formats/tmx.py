"""Reads translation memories (TMX), which may hold any number of languages."""

from collections.abc import Iterator

from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats.markup import Unit, has_codes, read_elements, segment_text
from seqtrain.corpus.rows import ReadContext

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"


def read_tmx(document: Document, context: ReadContext) -> Iterator[Unit]:
    count = document.text_counter()
    for unit in read_elements(document, context, "tmx", ["tu"]):
        languages, texts, with_codes = [], [], False
        for element in unit.iter("{*}tuv", "{*}seg"):
            if element.tag.endswith("tuv"):
                languages.append(element.get(_XML_LANG) or element.get("lang", ""))
                texts.append("")
            elif texts:
                texts[-1] += (text := segment_text(element))
                if len(element):
                    count(len(text))  # Segments inside each other repeat their text.
                    with_codes = with_codes or has_codes(element)
        yield Unit(unit.sourceline, tuple(languages), texts, with_codes)
