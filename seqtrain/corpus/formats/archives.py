"""Finds the corpus among the members of a zip archive, such as those of OPUS."""

import fnmatch
import posixpath
import re
from collections.abc import Collection

from seqtrain.corpus.documents import Document
from seqtrain.corpus.rows import ReadContext, quote_names
from seqtrain.errors import InputError
from seqtrain.text.language_names import match_language

_NO_CORPUS = re.compile(r"(^|/)(__MACOSX/|\.|_about|readme|licen[cs]e|copying)|/$", re.IGNORECASE)
_OFFICE_MEMBERS = ("mimetype", "[Content_Types].xml")


def find_members(
    archive: Document, members: list[str], suffixes: Collection[str], context: ReadContext
) -> list[list[Document]]:
    """Each corpus as its one member, or as a member for each side. `suffixes` mark the former."""
    if any(name in members for name in _OFFICE_MEMBERS):
        problem = "this looks like an office document, or a spreadsheet that is not xlsx."
        raise InputError(problem, "Save it as xlsx or CSV.", archive.path)
    names = sorted(name for name in members if not _NO_CORPUS.search(name))
    corpora = _paired(names, context)
    corpora |= {name: [name] for name in names if posixpath.splitext(name)[1].lower() in suffixes}
    if archive.part in names or (len(names) == 1 and not corpora):
        name = archive.part if archive.part in names else names[0]
        corpora = {name: [name]}
    chosen = list(corpora)
    if archive.part:
        chosen = [archive.part] if archive.part in corpora else fnmatch.filter(chosen, archive.part)
    if not chosen:
        raise InputError(
            f"this zip archive has no corpus in {context.wanted}; it holds "
            f"{quote_names(names) or 'nothing'}.",
            "Check the languages. From OPUS, download the Moses or the TMX format.",
            archive.name,
        )
    if len(chosen) > 1 and not archive.part:
        raise InputError(
            f"this zip archive holds several corpora: {quote_names(chosen)}.",
            f"Name one, as in '{archive.path}#{chosen[0]}', or all with '{archive.path}#*'.",
            archive.path,
        )
    return [
        [Document(archive.path, member, archive) for member in corpora[name]] for name in chosen
    ]


def _paired(names: list[str], context: ReadContext) -> dict[str, list[str]]:
    """By their prefix, the members that are named PREFIX.LANGUAGE, or that with .txt."""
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
