"""Finds the corpus among the members of a zip archive, or among the sheets of a workbook."""

import dataclasses
import fnmatch
import posixpath
import re
from collections.abc import Collection

from seqtrain.corpus.column_clues import MAX_HEADER_ROW, find_named_header
from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats import xlsx
from seqtrain.corpus.rows import ReadContext, quote_names
from seqtrain.errors import InputError
from seqtrain.text.language_names import match_language

_NO_CORPUS = re.compile(r"(^|/)(__MACOSX/|\.|_about|readme|licen[cs]e|copying)|/$", re.IGNORECASE)
_OFFICE_MEMBERS = ("mimetype", "[Content_Types].xml")


def find_members(
    archive: Document, suffixes: Collection[str], context: ReadContext
) -> list[list[Document]]:
    """Return each corpus as one member with one of the `suffixes`, or as a member for each side."""
    members = archive.archive.namelist()
    if any(name in members for name in _OFFICE_MEMBERS):
        problem = "this looks like an office document, or a spreadsheet that is not xlsx."
        raise InputError(problem, "Save it as xlsx or CSV.", archive.path)
    names = sorted(name for name in members if not _NO_CORPUS.search(name))
    corpora = _paired_members(names, context)
    corpora |= {name: [name] for name in names if posixpath.splitext(name)[1].lower() in suffixes}
    if archive.part in names or (len(names) == 1 and not corpora):
        name = archive.part if archive.part in names else names[0]
        corpora = {name: [name]}
    chosen = list(corpora)
    if archive.part:
        chosen = [archive.part] if archive.part in corpora else fnmatch.filter(chosen, archive.part)
    if not chosen:
        contents = quote_names(names) or "nothing"
        problem = f"this zip archive has no corpus in {context.side_names}; it holds {contents}."
        remedy = "Check the languages. From OPUS, download the Moses or the TMX format."
        raise InputError(problem, remedy, archive.name)
    if len(chosen) > 1 and not archive.part:
        problem = f"this zip archive holds several corpora: {quote_names(chosen)}."
        raise _ask_for_part(problem, archive.path, chosen[0])
    return [[Document(archive.path, m, archive) for m in corpora[name]] for name in chosen]


def _paired_members(names: list[str], context: ReadContext) -> dict[str, list[str]]:
    """Group the members that are named PREFIX.LANGUAGE or PREFIX.LANGUAGE.txt by their prefix."""
    by_prefix: dict[str, dict[str, str]] = {}
    for name in names:
        prefix, _, language = name.removesuffix(".txt").rpartition(".")
        by_prefix.setdefault(prefix, {})[language] = name
    corpora = {}
    for prefix, by_language in by_prefix.items():
        languages = tuple(by_language)
        found = [match_language(languages, side.label) for side in context.sides]
        if all(len(matches) == 1 for matches in found):
            corpora[prefix] = [by_language[languages[index]] for (index,) in found]
    return corpora


def find_sheets(book: Document, context: ReadContext) -> list[Document]:
    """Return the sheet that the user named, or the only one that fits, or for `*` all that fit."""
    sheets = xlsx.list_sheets(book, MAX_HEADER_ROW)
    if book.part in sheets:
        return [book]
    filled = [title for title, sheet in sheets.items() if sheet.top_rows and sheet.is_visible]
    if not filled:
        raise InputError("there is no text here.", "Check the file.", book.path)
    named = [t for t in filled if find_named_header(sheets[t].top_rows, context) is not None]
    chosen = named or filled
    if book.part != "*" and (book.part or len(chosen) > 1):
        problem = f"there is no sheet {book.part!r}." if book.part else "several sheets could fit."
        problem += f" The sheets with text are {quote_names(filled)}."
        raise _ask_for_part(problem, book.path, chosen[0])
    others = [title for title, sheet in sheets.items() if sheet.top_rows and title not in chosen]
    return [dataclasses.replace(book, part=title, skipped_parts=others) for title in chosen]


def _ask_for_part(problem: str, path: str, example: str) -> InputError:
    return InputError(problem, f"Name one, as in '{path}#{example}', or all with '{path}#*'.", path)
