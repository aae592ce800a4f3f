"""Refuses the formats that seqtrain neither reads nor writes, and says how to get plain lines.

Subtitles, catalogues and documents decode as text, but their lines are not sentences.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from seqtrain.corpus.documents import Document
from seqtrain.corpus.names import SUFFIXES, suffix_of
from seqtrain.errors import InputError


class Foreign(NamedTuple):
    name: str
    suffixes: str
    remedy: str
    start: str = ""
    """A pattern for a start that no file of plain sentences has."""

    def error(self, path: str, more: str = "") -> InputError:
        return InputError(f"this is {self.name}, not plain text.", self.remedy + more, path)


_EXTRACT = "Extract its text, one sentence a line, for example with"
_SUBTITLES = f"{_EXTRACT} a subtitle editor's export to plain text."
_PANDOC = f"{_EXTRACT}: pandoc --to plain --wrap none FILE"
_TOOLKIT = "Convert it to XLIFF, which is read, for example with the Translate Toolkit's {}."
_SAVE_AS_TEXT = "Save it as plain text, with one sentence a line."

JSON = Foreign(
    "a JSON document other than an array of pairs",
    "",
    f"{_EXTRACT}: jq -r '.. | strings' FILE\nIf it has its pairs under a key, take them out: "
    "jq .KEY FILE",
    r'\{ *\n\s*"[^\n]*" *:',
)
# The suffixes .ts, .md, .mo and .arb are missing here, because corpora use them for languages.
_FORMATS = (
    Foreign("a SubRip (SRT) subtitle file", ".srt", _SUBTITLES, r"\d+ *\n[\d:]{7,8}[,.]\d+ --> "),
    Foreign("a WebVTT subtitle file", ".vtt", _SUBTITLES, r"WEBVTT\b.*\n(?s:.*)\d --> \d"),
    Foreign("a SubStation Alpha (ASS) subtitle file", ".ass .ssa", _SUBTITLES, r"\[Script Info\]"),
    Foreign("a subtitle file", ".sbv .sub .ttml .dfxp", _SUBTITLES),
    Foreign(
        "a gettext PO catalogue",
        ".po .pot",
        _TOOLKIT.format("po2xliff"),
        r'(#.*\n|\n)*(msgctxt ".*\n)?msgid ".*\n(".*\n)*msg(str|id_plural)\b',
    ),
    Foreign("a Java properties file", ".properties", _TOOLKIT.format("prop2po and po2xliff")),
    Foreign(
        "an Apple strings file",
        ".strings .stringsdict .xcstrings",
        "Export it from Xcode as XLIFF, which is read.",
    ),
    Foreign("a .NET resource file", ".resx .resw", _TOOLKIT.format("resx2po and po2xliff")),
    Foreign("a file of settings or messages", ".ini .toml .ftl", f"{_EXTRACT} a script."),
    Foreign("a YAML document", ".yaml .yml", f"{_EXTRACT}: yq -r '.. | strings' FILE"),
    Foreign("an HTML page", ".html .htm .xhtml", _PANDOC, r"(?i:<!doctype html|<html[ >])"),
    Foreign("a Word document", ".docx", _PANDOC),
    Foreign("an OpenDocument text", ".odt", _PANDOC),
    Foreign("an EPUB book", ".epub", _PANDOC),
    Foreign("a LaTeX document", ".tex", _PANDOC, r"(%.*\n|\n)*\\documentclass\b"),
    Foreign("a rich text (RTF) document", ".rtf", _PANDOC),
    Foreign("a PDF document", ".pdf", f"{_EXTRACT}: pdftotext FILE"),
    Foreign("an office document", ".doc .ppt .pptx .odp .idml", _SAVE_AS_TEXT),
    Foreign("a spreadsheet that is not xlsx", ".xls .xlsb .ods", "Save it as xlsx or CSV."),
    JSON,
)
_BY_SUFFIX = {suffix: kind for kind in _FORMATS for suffix in kind.suffixes.split()}
_XML = Foreign(
    "XML other than TMX, XLIFF or a WMT test set",
    ".xml",
    "Export it as one of those, or as plain text.",
    r"(<!--(?s:.*?)-->\s*)?<[\w:.-]+(\s[^<>]*)?>\s*<",
)
_OUTPUT_NAMES = {
    **{suffix: kind.name for suffix, kind in _BY_SUFFIX.items()},
    **{suffix: f"a file in the format {kind.upper()}" for suffix, kind in SUFFIXES.items()},
    ".json": "a JSON document",
    ".xml": "an XML document",
    ".sgm": "an SGML test set",
    ".sgml": "an SGML test set",
    ".zip": "a zip archive",
}


def refuse_foreign(
    document: Document, languages: Collection[str | None], override: str = ""
) -> None:
    """Refuse a file by its suffix or its start. The code of one of `languages` is no suffix."""
    start, suffix = document.start, document.suffix
    if SUFFIXES.get(suffix) in ("parquet", "xlsx"):
        return
    for kind in _FORMATS:
        if kind.start and re.match(kind.start, start):
            raise kind.error(document.name, override)
    if suffix in _BY_SUFFIX and suffix[1:] not in languages:
        more = "\nIf it holds plain lines already, give it the suffix .txt."
        raise _BY_SUFFIX[suffix].error(document.name, more)
    if suffix == ".xml" and re.match(_XML.start, start) and not document.format_from_content():
        raise _XML.error(document.name)


def refuse_foreign_output(path: str, language: str | None, *, as_json: bool) -> None:
    """Refuse to write lines of text or of JSON under a name that promises another format."""
    suffix = suffix_of(path)
    is_json = SUFFIXES.get(suffix) == "jsonl"
    if suffix not in _OUTPUT_NAMES or suffix[1:] == language or (is_json and as_json):
        return
    written = "JSON Lines" if as_json else "plain lines"
    remedy = f"Give it the suffix {'.jsonl' if as_json else '.txt'}"
    raise InputError(
        f"--output is named like {_OUTPUT_NAMES[suffix]}, but would hold {written}.",
        f"{remedy}, or add --output-format jsonl." if is_json else f"{remedy}.",
        path,
    )
