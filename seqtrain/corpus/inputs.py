"""Finds the files that --trainpref, --validpref and --testpref name, and reads them in blocks."""

import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from seqtrain.config.preprocess import CorpusFormat
from seqtrain.corpus import parts, selection
from seqtrain.corpus.columns import ColumnChooser
from seqtrain.corpus.documents import ZIP_START, Document, without_compression
from seqtrain.corpus.formats import delimited, records, tmx, wmt, xliff, xlsx
from seqtrain.corpus.formats.paired import Block, read_paired
from seqtrain.corpus.rows import Occurrences, ReadContext, Row, one_line
from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.io.text import COMPRESSION_SUFFIXES, MAX_LINE_CHARACTERS, lines_of
from seqtrain.urls import split_list

BLOCK_PAIRS = 4096
SUFFIXES: dict[str, CorpusFormat] = {
    ".tsv": "tsv",
    ".csv": "csv",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".tmx": "tmx",
    **dict.fromkeys((".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"), "xliff"),
}
TEXT_TABLES = ("tsv", "csv", "jsonl")
_Reader = Callable[[Document, ReadContext], Any]
_Selector = Callable[[Any, ColumnChooser], Iterator[Row]]
# For each format, the reader gives all columns, and the selector takes the chosen ones from that.
_READERS: dict[CorpusFormat, tuple[_Reader, _Selector]] = {
    "tsv": (delimited.read_tsv, selection.from_table),
    "csv": (delimited.read_csv, selection.from_table),
    "jsonl": (records.read_jsonl, selection.from_records),
    "parquet": (records.read_parquet, partial(selection.from_records, sparse=True)),
    "xlsx": (xlsx.read_sheet, selection.from_sheet),
    "tmx": (tmx.read_tmx, selection.from_tmx),
    "xliff": (xliff.read_xliff, selection.from_xliff),
    "wmt": (wmt.read_xml, selection.from_test_set),
}
_NEVER_PLAIN = {".zip", *(s for s, kind in SUFFIXES.items() if kind not in TEXT_TABLES)}
# WMT and IWSLT name the two files of a test set in these ways.
_SGML_NAMES = ("{}-{}.{}.sgm", "{0}.{2}.sgm", "{0}.{2}.xml")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?:-[0-9a-f]+)?\.parquet")
_WHAT_TO_GIVE = (
    "Give the prefix P of two files P.SRC and P.TGT, or a TSV, CSV, JSONL, Parquet, xlsx, TMX, "
    "XLIFF, WMT XML or zip file."
)


@dataclass(frozen=True)
class CorpusInput:
    """A corpus to read: one file for each side, or one file that holds both."""

    format: CorpusFormat
    documents: Sequence[Document]
    is_reversed: bool = False
    """Whether the file's first column holds the target."""

    @property
    def files(self) -> list[str]:
        return [document.name for document in self.documents]

    def blocks(self, context: ReadContext) -> Iterator[Block]:
        count = 0
        if self.is_reversed:
            source, target = context.source_lang, context.target_lang
            context = replace(context, source_lang=target, target_lang=source)
        for block in self._blocks(context):
            count += len(block.lines)
            if context.skips_blank:
                block = self._without_blanks(block, context)
            if block.lines:
                sides = block.sides[::-1] if self.is_reversed else block.sides
                yield Block(block.lines, sides[: 1 + context.with_target])
        _check_encoding(context, count)

    def _without_blanks(self, block: Block, context: ReadContext) -> Block:
        kept = list(map(all, zip(*(map(str.strip, side) for side in block.sides), strict=True)))
        for line, is_kept in zip(block.lines, kept, strict=True):
            if not is_kept:
                context.skip("pairs with a blank side", self.files[0], line)
        return block.select(kept)

    def _blocks(self, context: ReadContext) -> Iterator[Block]:
        if self.format in ("paired", "sgml"):
            yield from read_paired(self.documents, context, BLOCK_PAIRS)
            return
        rows = self._rows(context)
        while block := list(itertools.islice(rows, BLOCK_PAIRS)):
            lines, texts = zip(*block, strict=True)
            yield Block(lines, [list(map(one_line, side)) for side in zip(*texts, strict=True)])

    def _rows(self, context: ReadContext) -> Iterator[Row]:
        (document,), (read, select) = self.documents, _READERS[self.format]
        for line, texts in select(read(document, context), ColumnChooser(context, document.name)):
            if len(texts[0]) <= MAX_LINE_CHARACTERS and len(texts[-1]) <= MAX_LINE_CHARACTERS:
                yield line, texts
                continue
            problem = f"the segment is longer than {MAX_LINE_CHARACTERS:,} characters."
            remedy = "Put one sentence in each segment."
            context.reject(problem, remedy, document.name, line, texts[0][:100])


def _check_encoding(context: ReadContext, count: int) -> None:
    """Refuse a file in the wrong encoding, whose accented records would all count as malformed."""
    found, context.undecodable = context.undecodable, Occurrences()
    if found.count >= max(10, count / 20):
        raise InputError(
            f"{found.count:,} records cannot be decoded, which is too many to be accidents.",
            "Name the file's encoding, as in --encoding windows-1252.",
            *found.places[0],
        )


def split_names(words: Sequence[str], context: ReadContext) -> list[str]:
    """Split the words at commas, as fairseq does, unless a file with the whole name exists."""
    names: list[str] = []
    for word in words:
        whole = (
            "," not in word or exists(locate(word).path) or _side_file(word, context.source_lang)
        )
        names += [word] if whole else filter(None, split_list(word, ","))
    return names


def exists(path: str) -> bool:
    return files.exists(path) if files.is_remote(path) else os.path.exists(files.local_path(path))


def locate(name: str) -> Document:
    """Read FILE#PART as a part of a file, unless a file has that whole name."""
    if "#" in name and (files.is_remote(name) or not exists(name)):
        for mark in re.finditer("#", name):
            if exists(path := name[: mark.start()]):
                return Document(path, part=name[mark.end() :])
    return Document(name)


def find_named(prefix: str, context: ReadContext) -> list[CorpusInput]:
    """Return the input that a name stands for, or its shards, sheets or archive members."""
    languages = [context.source_lang, context.target_lang][: 1 + context.with_target]
    chosen, document = context.options.corpus_format, locate(prefix)
    if chosen not in (None, "paired", "sgml"):
        return open_file(document, context)
    paths = [_side_file(prefix, language) for language in languages]
    is_folder = not all(paths) and files.is_directory(prefix)
    if chosen != "paired" and not all(paths) and not is_folder and exists(document.path):
        return open_file(document, context)
    if not any(paths):
        paths = [_sgml_file(prefix, language, i) for i, language in enumerate(languages)]
    if all(paths):
        return [CorpusInput("paired", [Document(str(path)) for path in paths])]
    if chosen is None and not any(paths) and (shards := _shards(prefix)):
        return [CorpusInput("parquet", [Document(shard)]) for shard in shards]
    missing = _side_name(prefix, languages[paths.index(None)])
    folder = f" {prefix} is a folder, not a prefix." if is_folder else ""
    if not any(paths) and document.suffix in (*SUFFIXES, ".zip", ".xml", ".sgm"):
        missing = prefix
    raise InputError(f"there is no such file.{folder}", _WHAT_TO_GIVE, missing)


def _side_name(prefix: str, language: str | None) -> str:
    return f"{prefix}.{language}" if language else prefix


def _side_file(prefix: str, language: str | None) -> str | None:
    if not language and Document(prefix).suffix in _NEVER_PLAIN:
        return None
    names = (_side_name(prefix, language) + suffix for suffix in ("", *COMPRESSION_SUFFIXES))
    return next(filter(exists, names), None)


def _sgml_file(prefix: str, language: str | None, side: int) -> str | None:
    kinds = ("ref", "src") if side else ("src", "ref")
    names = (pattern.format(prefix, kind, language) for pattern in _SGML_NAMES for kind in kinds)
    return next(filter(exists, dict.fromkeys(names)), None)


def _shards(prefix: str) -> list[str]:
    """Return the files that are named as on Hugging Face: PREFIX-00000-of-00002.parquet, ..."""
    folder, stem = posixpath.split(prefix)
    names = [name for name in files.list_names(folder or ".") if name.startswith(stem)]
    shards = [match for name in names if (match := _SHARD.fullmatch(name, len(stem)))]
    numbers = [(int(shard[1]), int(shard[2])) for shard in shards]
    if numbers != [(number, len(shards)) for number in range(len(shards))]:
        problem = f"there are {len(shards)} shards here, and not the {numbers[0][1]} of a set."
        raise InputError(problem, "Download the whole set, or name each file to read.", prefix)
    return [prefix + shard[0] for shard in shards]


def open_file(document: Document, context: ReadContext) -> list[CorpusInput]:
    """Return the inputs in a file that holds both sides."""
    chosen = context.options.corpus_format
    if document.is_pipe and chosen in (None, "xlsx"):
        if chosen is None and document.suffix not in SUFFIXES:
            problem = "the format of a pipe cannot be detected."
            raise InputError(problem, "Name it with --corpus-format.", document.name)
        if "xlsx" in (chosen, SUFFIXES.get(document.suffix)):
            raise InputError("a workbook cannot come through a pipe.", "Save it.", document.name)
    if document.is_pipe:
        return [CorpusInput(chosen or SUFFIXES[document.suffix], [document])]
    if document.head.startswith(ZIP_START):
        return _open_archive(document, context)
    found = chosen or document.format_from_content() or _format_of_text(document, context)
    if document.part and found not in ("wmt", "sgml"):
        problem = "only a zip archive, a workbook and a test set have parts to name after #."
        raise InputError(problem, context.how_to_choose, document.name)
    if found == "sgml" and context.with_target and not context.only:
        remedy = "Give the prefix P of the files P-src.SRC.sgm and P-ref.TGT.sgm."
        raise InputError("this looks like one side of a test set.", remedy, document.name)
    return [CorpusInput(found, [document])]


def _open_archive(document: Document, context: ReadContext) -> list[CorpusInput]:
    if xlsx.WORKBOOK_MEMBER in document.archive.namelist():
        return [CorpusInput("xlsx", [sheet]) for sheet in parts.find_sheets(document, context)]
    if document.member:
        raise InputError("this is an archive in an archive.", "Unpack it.", document.name)
    inputs = []
    for found in parts.find_members(document, SUFFIXES, context):
        is_side = len(found) > 1 or (context.only and found[0].suffix not in SUFFIXES)
        inputs += [CorpusInput("paired", found)] if is_side else open_file(found[0], context)
    return inputs


def _format_of_text(document: Document, context: ReadContext) -> CorpusFormat:
    named = SUFFIXES.get(document.suffix)
    if named and named not in ("parquet", "xlsx"):
        return named
    stem, suffix = os.path.splitext(without_compression(document.name))
    if suffix[1:] in (context.source_lang, context.target_lang):
        remedy = f"Give the prefix that both sides share: {stem}"
        raise InputError("this looks like one side of a corpus.", remedy, document.name)
    lines = lines_of(document.chunks(), document.name, context.options.encoding, mark_damage=True)
    start = next(filter(str.strip, lines), "")
    if named:
        problem = f"this is not {named}, but text that starts with {start[:60]!r}."
        raise InputError(problem, "Download it again, or correct its suffix.", document.name)
    if start.lstrip().startswith('{"'):
        return "jsonl"
    if "\t" in start:
        return "tsv"
    problem = "neither its name nor its first line shows a corpus format."
    raise InputError(problem, f"{_WHAT_TO_GIVE} --corpus-format names the format.", document.name)
