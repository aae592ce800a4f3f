"""Finds the corpus among the members of a zip archive, or among the sheets of a workbook."""

import contextlib
import fnmatch
import re
from collections import Counter
from collections.abc import Sequence

from seqtrain.corpus.column_clues import MAX_HEADER_ROW, find_named_header
from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats import xlsx
from seqtrain.corpus.names import SUFFIXES, suffix_of, without_compression
from seqtrain.corpus.rows import ReadContext, quote_names
from seqtrain.errors import InputError
from seqtrain.text.language_names import is_language, match_language

_NO_FILE = re.compile(r"(^|/)(__MACOSX/|\._|\.DS_Store$)|/$")
_HIDDEN = re.compile(r"(^|/)\.[^./]")
_NOTES = re.compile(
    r"(^|/)(\.[^/]+|(_about|readme|licen[cs]e|copying|citation)([._-][^/]*)?)$", re.IGNORECASE
)
_PAIR_LINES = re.compile(r'\[?\s*\{\s*"|([^\t\n]+\t[^\t\n]+(\n|\Z)){2}|[^\t\n]+\t[^\t\n]+\n?\Z')
# These suffixes are codes of ISO 639-3 too, but nobody means those languages.
_NO_LANGUAGES = ("xml", "tab", "dat", "ids", "tar", "zip", "csv", "tsv")
_OFFICE_MEMBERS = ("mimetype", "[Content_Types].xml")
_SIDE_NAMES = (
    re.compile(r"(?P<prefix>.*?)(-src|-ref)?\.(?P<language>[^./]+)\.sgm"),
    re.compile(r"(?P<prefix>.*)\.(?P<language>[a-z]{2,3})\.xml"),
    re.compile(r"((?P<prefix>.*)/)?(?P<language>[a-z]{3}_[A-Z][a-z]{3})\.(dev|devtest|txt)"),
    re.compile(r"((?P<prefix>.*?)\.)??(?P<language>[^./]+)(\.txt)?"),
)


def is_pattern(part: str | None) -> bool:
    return bool(re.search(r"[*?\[]", part or ""))


def find_members(archive: Document, context: ReadContext) -> list[list[Document]]:
    """Return each corpus as one member that holds both sides, or as a member for each side.

    A pattern takes every member that it matches, except notes such as a README, the other files of
    a corpus, and corpora in other languages. Those are listed as the first one's `skipped_parts`.
    """
    names, part = _member_names(archive), archive.part
    if part in names:
        return [[Document(archive.path, part, archive)]]
    corpora, companions = _paired_members(names, context)
    corpora |= {name: [name] for name in names if suffix_of(name) in SUFFIXES}
    known = companions.union(*corpora.values())
    others = [name for name in names if name not in known and not _NOTES.search(name)]
    if part or (len(others) == 1 and not corpora):
        corpora |= {name: [name] for name in others}
    if is_pattern(part):
        asides = (s for s in names if s not in known or not _is_language_code(suffix_of(s)[1:]))
        unread = set(fnmatch.filter(asides, str(part))).difference(*corpora.values())
        corpora |= {
            s: [s] for s in sorted(unread) if _shows_pairs(Document(archive.path, s, archive))
        }
    if not part:
        chosen, matched = [key for key in corpora if not _HIDDEN.search(key)], names
    elif part in corpora:
        chosen, matched = [part], []
    else:
        chosen = [key for key in corpora if fnmatch.filter([key, *corpora[key]], part)]
        matched = fnmatch.filter(names, part)
    if not chosen:
        contents = quote_names([n for n in names if not _NOTES.search(n)] or names) or "nothing"
        problem = f"this zip archive has no corpus in {context.side_names}; it holds {contents}."
        remedy = (
            "Check the languages. From OPUS, download the Moses or the TMX format. Name two "
            "members of any names as LANGUAGE=FILE#MEMBER each."
        )
        raise InputError(problem, remedy, archive.name)
    if len(chosen) > 1 and not part:
        problem = f"this zip archive holds several corpora: {quote_names(chosen)}."
        raise _ask_for_part(problem, archive.path, chosen[0])
    found = [[Document(archive.path, name, archive) for name in corpora[key]] for key in chosen]
    read = {name for key in chosen for name in corpora[key]}
    found[0][0].skipped_parts = [name for name in matched if name not in read]
    return found


def _shows_pairs(member: Document) -> bool:
    """Return whether a member holds pairs, although it is named like a note or a companion."""
    with contextlib.suppress(InputError):  # OPUS describes its alignments in XML.
        if member.format_from_content() not in (None, "sgml"):
            return True
    return bool(_PAIR_LINES.match(member.start))


def _member_names(archive: Document) -> list[str]:
    members = Counter(archive.archive.namelist())
    if any(name in members for name in _OFFICE_MEMBERS):
        problem = "this looks like an office document, or a spreadsheet that is not xlsx."
        raise InputError(problem, "Save it as xlsx or CSV, or as plain text.", archive.path)
    names = sorted(name for name in members if not _NO_FILE.search(name))
    if twice := [name for name in names if members[name] > 1 and not _NOTES.search(name)]:
        problem = f"this zip archive has several members called {twice[0]!r}."
        raise InputError(problem, "Pack it again, with a name for each.", archive.path)
    return names


def _paired_members(
    names: Sequence[str], context: ReadContext
) -> tuple[dict[str, list[str]], set[str]]:
    """Group the members that are named for a language, such as PREFIX.LANGUAGE, by their prefix.

    Also return all members of those corpora, and of the corpora in other languages.
    """
    by_prefix: dict[str, list[tuple[str, str]]] = {}
    for name in names:
        matches = (pattern.fullmatch(without_compression(name)) for pattern in _SIDE_NAMES)
        if match := next(filter(None, matches), None):
            by_prefix.setdefault(match["prefix"] or "", []).append((match["language"], name))
    corpora, companions = {}, set[str]()
    for prefix, group in by_prefix.items():
        languages, members = zip(*group, strict=True)
        found = [match_language(languages, side.label) for side in context.sides]
        if all(len(matches) == 1 for matches in found):
            corpora[prefix] = [members[index] for (index,) in found]
            companions.update(members if prefix else corpora[prefix])
        elif prefix and not all(found) and len(set(filter(_is_language_code, languages))) > 1:
            companions.update(members)
    return corpora, companions


def _is_language_code(word: str) -> bool:
    return word not in _NO_LANGUAGES and is_language(word)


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
    return [book.with_part(title, others) for title in chosen]


def _ask_for_part(problem: str, path: str, example: str) -> InputError:
    return InputError(problem, f"Name one, as in '{path}#{example}', or all with '{path}#*'.", path)
