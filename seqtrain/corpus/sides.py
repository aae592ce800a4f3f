"""Reads one side of a file in any format for `translate` and `score`, and reads glossaries."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.corpus.column_clues import MAX_HEADER_ROW, names_every_side
from seqtrain.corpus.columns import ColumnChooser
from seqtrain.corpus.documents import ZIP_START, Document, locate
from seqtrain.corpus.foreign import JSON, refuse_foreign
from seqtrain.corpus.formats import delimited, wmt, xlsx
from seqtrain.corpus.inputs import CorpusInput, open_file
from seqtrain.corpus.names import SUFFIXES, TEXT_TABLES
from seqtrain.corpus.rows import ReadContext, Role, one_line
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)

_HOW_TO_CHOOSE = "Name the column or the language after the file, as in FILE#NAME."
_INDENTED_ARRAY = re.compile(r'\[ *\n\s*[\[{]\s*"')


def read_sources(
    path: str, source_lang: str | None, target_lang: str | None, encoding: str | None = None
) -> Iterator[str]:
    """Yield the sentences to translate. A line of plain text is yielded as soon as it arrives."""
    context = _context("source", source_lang, target_lang, encoding)
    document = locate(path)
    refuse_foreign(document, context.languages)
    yield from _sentences(document, context)


def read_terms(path: str, source_lang: str, target_lang: str) -> Iterator[tuple[int, str, str]]:
    """Yield the line, the term and its translation from a glossary of two or more languages."""
    context = ReadContext(
        CorpusOptions(), source_lang, target_lang, skips_blank=True, expects_sentences=False
    )
    try:
        for source in open_file(locate(path), context):
            for block in source.blocks(context):
                yield from zip(block.lines, block.sides[0], block.sides[1], strict=True)
    except InputError as error:  # The readers advise flags that only `preprocess` has.
        remedy = (
            "A glossary is a table in Unicode, such as TSV, CSV or xlsx, or a TMX file. Give it "
            f"one term a row, under a header that names the columns {context.side_names}."
        )
        raise InputError(error.problem, remedy, error.path, error.line) from None
    _log(context)


class TextReader:
    """Reads the texts to score. The first test set decides the order of the segments in all."""

    def __init__(self, language: str | None, encoding: str | None = None) -> None:
        self._language, self._encoding = language, encoding
        self._first_keys: Sequence[wmt.SegmentId] = []

    def read(self, path: str, role: Role) -> dict[str, list[str]]:
        """Return the references or system outputs by name. Several in a test set are PATH#NAME."""
        document, context = locate(path), _context(role, None, self._language, self._encoding)
        refuse_foreign(document, context.languages)
        found = document.format_from_content()
        if found == "wmt":
            test_set = wmt.read_xml(document, context)
            chooser = ColumnChooser(context, document.name)
            keys, versions = test_set.ids, chooser.versions_for(context.sides[0], test_set)
        elif found == "sgml":
            versions = wmt.read_sgml(document, context)
            keys = list(dict.fromkeys(key for version in versions for key in version.segments))
        else:
            return {path: list(_sentences(document, context))}
        self._first_keys = self._first_keys or keys
        ordered = wmt.aligned_ids(self._first_keys, keys, document.name, context)
        names = ", ".join(version.name for version in versions if version.name)
        place = f"{len(keys):,} segments" + (f" by {names}" if names else "")
        context.log_choice(document.name, [place])
        _log(context)
        return {
            path if len(versions) == 1 else f"{path}#{version.name}": [
                one_line(version.segments.get(key, (0, ""))[1]) for key in ordered
            ]
            for version in versions
        }


def _context(
    role: Role, source_lang: str | None, target_lang: str | None, encoding: str | None
) -> ReadContext:
    options = CorpusOptions(encoding=encoding)
    return ReadContext(options, source_lang, target_lang, only=role, how_to_choose=_HOW_TO_CHOOSE)


def _sentences(document: Document, context: ReadContext) -> Iterator[str]:
    if document.part and not _has_part(document):
        options = dataclasses.replace(context.options, columns=[document.part] * 2)
        document, context = Document(document.path), dataclasses.replace(context, options=options)
    if document.suffix == ".json":
        advice = f"{context.how_to_choose} Or this is {JSON.name}. {JSON.remedy}"
        context = dataclasses.replace(context, how_to_choose=advice)
    inputs = _inputs(document, context)
    if not inputs:
        yield from document.lines(context)
    for source in inputs:
        for block in source.blocks(context):
            yield from block.sides[0]
    _log(context)


def _has_part(document: Document) -> bool:
    """Return whether the name after the # is a part of the file. If not, it is a column."""
    if not document.head.startswith(ZIP_START):
        return document.format_from_content() in ("wmt", "sgml")
    is_workbook = xlsx.WORKBOOK_MEMBER in document.archive.namelist()
    return not is_workbook or document.part in ("*", *xlsx.list_sheets(document, 0))


def _inputs(document: Document, context: ReadContext) -> list[CorpusInput]:
    """Return [] for plain text. As that may hold tabs and commas, a table must prove itself."""
    if found := document.format_from_content():
        return [CorpusInput(found, [document])]
    if _INDENTED_ARRAY.match(document.start):
        return [CorpusInput("jsonl", [document])]
    if document.is_pipe:
        return []
    if document.head.startswith(ZIP_START) or context.options.columns:
        return open_file(document, context)
    named = SUFFIXES.get(document.suffix)
    if named is None or named not in TEXT_TABLES:
        return []
    if named == "jsonl":
        is_table = document.start.startswith(("{", "["))
    else:
        first = next(filter(str.strip, document.lines(context)), "").lstrip()
        rows = delimited.first_rows(document, context, MAX_HEADER_ROW)
        headers = rows[:1] + [row for row in rows[1:] if len(row) > 1]  # Titles may come first.
        has_header = any(names_every_side(row, context) for row in headers)
        is_table = has_header or (named == "tsv" and "\t" in first)
    if named == "csv" and not is_table and delimited.has_fields(document, context):
        raise InputError(
            f"this is a CSV table, and no header names {context.side_names}.",
            "Name the column after the file, as in FILE#1 or FILE#NAME. If each whole line is "
            "a text, give the file the suffix .txt.",
            document.name,
        )
    return [CorpusInput(named, [document])] if is_table else []


def _log(context: ReadContext) -> None:
    for line in context.log.describe():
        logger.info("%s", line)
    for warning in context.log.warnings:
        logger.warning("%s", warning)
