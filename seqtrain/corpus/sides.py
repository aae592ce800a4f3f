"""The text that `translate` and `score` read, from a file of any format."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.corpus.documents import ZIP_START, Document
from seqtrain.corpus.formats import tables, wmt, xlsx
from seqtrain.corpus.inputs import SUFFIXES, TEXT_TABLES, CorpusInput, locate, open_file
from seqtrain.corpus.rows import ReadContext, Role, one_line
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)

_HOW_TO_CHOOSE = "Name the column or the language after the file, as in FILE#NAME."


def read_sources(
    path: str, source_lang: str | None, target_lang: str | None, encoding: str | None = None
) -> Iterator[str]:
    """The sentences to translate. Plain text comes a line at a time, as it arrives."""
    context = _context("source", source_lang, target_lang, encoding)
    yield from _sentences(locate(path), context)


def read_terms(path: str, source_lang: str, target_lang: str) -> Iterator[tuple[int, str, str]]:
    """A glossary's line numbers, terms and translations. It may hold further languages."""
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
            f"one term a row, under a header that names the columns {context.wanted}."
        )
        raise InputError(error.problem, remedy, error.path, error.line) from None
    _log(context)


class TextReader:
    """Reads the texts to score. Every test set comes in the order of the first one's ids."""

    def __init__(self, language: str | None, encoding: str | None = None) -> None:
        self._language, self._encoding = language, encoding
        self._first_keys: Sequence[wmt.SegmentId] = []

    def read(self, path: str, role: Role) -> dict[str, list[str]]:
        """References or systems' outputs, by name. A test set may hold several, as PATH#NAME."""
        document, context = locate(path), _context(role, None, self._language, self._encoding)
        found = document.evident_format()
        if found == "wmt":
            keys, versions = wmt.read_xml_versions(document, context)
            versions = wmt.choose_versions(versions, keys, context.sides[0], document, context)
        elif found == "sgml":
            versions = wmt.read_sgml_versions(document, context)
            keys = list(dict.fromkeys(key for version in versions for key in version.segments))
        else:
            return {path: list(_sentences(document, context))}
        self._first_keys = self._first_keys or keys
        ordered = wmt.order_of(self._first_keys, keys, document.name, context)
        names = ", ".join(version.name for version in versions if version.name)
        context.took(document.name, [f"{len(keys):,} segments" + (f" by {names}" if names else "")])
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
    inputs = _inputs(document, context)
    if not inputs:
        yield from document.lines(context.options.encoding)
    for source in inputs:
        for block in source.blocks(context):
            yield from block.sides[0]
    _log(context)


def _has_part(document: Document) -> bool:
    """Otherwise what follows the # is a column."""
    if not document.head.startswith(ZIP_START):
        return document.evident_format() in ("wmt", "sgml")
    is_workbook = xlsx.WORKBOOK_MEMBER in document.archive.namelist()
    return not is_workbook or document.part in ("*", *xlsx.sheet_names(document))


def _inputs(document: Document, context: ReadContext) -> list[CorpusInput]:
    """None for plain text. That may hold tabs and commas, so a table must show that it is one."""
    if found := document.evident_format():
        return [CorpusInput(found, [document])]
    if document.is_pipe:
        return []
    if document.head.startswith(ZIP_START) or context.options.columns:
        return open_file(document, context)
    named = SUFFIXES.get(document.suffix)
    if named is None or named not in TEXT_TABLES:
        return []
    first = next(filter(str.strip, document.lines(context.options.encoding)), "").lstrip()
    if named == "jsonl":
        is_table = first.startswith(("{", "["))
    else:
        is_table = tables.has_named_header(document, context) or (named == "tsv" and "\t" in first)
    if named == "csv" and not is_table:
        context.warn(
            document.name,
            f"no header names {context.wanted}, so whole lines are read. FILE#1 reads a column.",
        )
    return [CorpusInput(named, [document])] if is_table else []


def _log(context: ReadContext) -> None:
    for line in context.log.describe():
        logger.info("%s", line)
    for warning in context.log.warnings:
        logger.warning("%s", warning)
