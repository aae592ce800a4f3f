"""Finds the files that --trainpref, --validpref and --testpref name, and reads them in blocks."""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from seqtrain.config.preprocess import CorpusFormat
from seqtrain.corpus import parts, selection, side_files
from seqtrain.corpus.columns import ColumnChooser
from seqtrain.corpus.documents import ZIP_START, Document
from seqtrain.corpus.documents import locate as locate
from seqtrain.corpus.foreign import refuse_foreign
from seqtrain.corpus.formats import delimited, json_array, parquet, records, tmx, wmt, xliff, xlsx
from seqtrain.corpus.formats.paired import Block, read_paired
from seqtrain.corpus.names import (
    CORPUS_SUFFIXES,
    SUFFIXES,
    exists,
    extended,
    file_name,
    is_web,
    split_query,
    without_compression,
)
from seqtrain.corpus.rows import Occurrences, ReadContext, Row, one_line
from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.io.text import MAX_LINE_CHARACTERS, lines_of
from seqtrain.text.language_names import is_named
from seqtrain.urls import split_list

BLOCK_PAIRS = 4096
_Reader = Callable[[Document, ReadContext], Any]
_Selector = Callable[[Any, ColumnChooser], Iterator[Row]]
# For each format, the reader gives all columns, and the selector takes the chosen ones from that.
_READERS: dict[CorpusFormat, tuple[_Reader, _Selector]] = {
    "tsv": (delimited.read_tsv, selection.from_table),
    "csv": (delimited.read_csv, selection.from_table),
    "jsonl": (records.read_json, selection.from_records),
    "parquet": (parquet.read_parquet, partial(selection.from_records, sparse=True)),
    "xlsx": (xlsx.read_sheet, selection.from_sheet),
    "tmx": (tmx.read_tmx, selection.from_tmx),
    "xliff": (xliff.read_xliff, selection.from_xliff),
    "wmt": (wmt.read_xml, selection.from_test_set),
}
_BEFORE_URL = re.compile(r",(?=[a-z][a-z0-9+]+://)")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?:-[0-9a-f]+)?\.parquet")
_WHAT_TO_GIVE = (
    "Give the prefix P of two files P.SRC and P.TGT, a folder with a file for each language, or a "
    "TSV, CSV, JSON, Parquet, xlsx, TMX, XLIFF, WMT XML or zip file."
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
        if left_out := (first := self.documents[0]).skipped_parts:
            sheets = "sheets that are hidden or lack a fitting header"
            members = f"parts that are not a corpus in {context.side_names} ({len(left_out):,})"
            context.log_left_out(first.path, members if first.member else sheets, left_out)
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

    def refuse_same_sides(self, context: ReadContext) -> None:
        """Refuse two files with the same text, unless --corpus-format says that they are meant."""
        if self._has_same_sides(context):
            raise InputError(
                f"it has the same text as {self.files[1]}, so a model would learn only to copy.",
                "Check both names. If they lead to one table, name its format, as in "
                "--corpus-format tsv. To train on a copy, add --corpus-format paired.",
                self.files[0],
            )

    def _has_same_sides(self, context: ReadContext) -> bool:
        if len(self.documents) < 2 or context.options.corpus_format == "paired":
            return False
        if any(side.is_pipe or _is_table(side, context) for side in self.documents):
            return False
        source, target = self.documents
        if not source.head or source.head[:16] != target.head[:16]:
            return False
        read = partial(lines_of, encoding=context.options.encoding, mark_damage=True)
        pairs = itertools.zip_longest(*(read(side.chunks(), side.name) for side in self.documents))
        return all(first == second for first, second in pairs)

    def _read_table(self, context: ReadContext, side: int) -> Iterator[str] | None:
        """Return the texts of one language's file, if that is a table, as those of FLORES+ are."""
        if not _is_table(self.documents[side], context):
            return None
        own = replace(context, only=context.sides[side].role, remove_malformed=None)
        own.skips_blank = False
        blocks = (b for found in open_file(self.documents[side], own) for b in found.blocks(own))
        return (text for block in blocks for text in block.sides[0])

    def _without_blanks(self, block: Block, context: ReadContext) -> Block:
        kept = list(map(all, zip(*(map(str.strip, side) for side in block.sides), strict=True)))
        for line, is_kept in zip(block.lines, kept, strict=True):
            if not is_kept:
                context.skip("pairs with a blank side", self.files[0], line)
        return block.select(kept)

    def _blocks(self, context: ReadContext) -> Iterator[Block]:
        if self.format in ("paired", "sgml"):
            if any(map(files.is_remote, self.files)) or self.files[:1] == self.files[1:]:
                self.refuse_same_sides(context)
            elif self._has_same_sides(context):  # fairseq prepares such files too.
                context.warn(self.files[0], f"it has the same text as {self.files[1]}.")
            read_table = partial(self._read_table, context)
            yield from read_paired(self.documents, context, BLOCK_PAIRS, read_table)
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


def _is_table(side: Document, context: ReadContext) -> bool:
    is_plain = context.options.corpus_format == "paired" or side.suffix[1:] in context.languages
    return side.suffix in SUFFIXES and not is_plain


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
    """Return a name for each corpus. As in fairseq, commas separate them, unless a name has one."""
    names: list[str] = []
    for piece in itertools.chain.from_iterable(map(_BEFORE_URL.split, words)):
        for name in side_files.split_at_labels(piece, context):
            names += [name] if _is_one_name(name, context) else filter(None, _split_at_commas(name))
    return side_files.join_labelled(names, context)


def _split_at_commas(word: str) -> list[str]:
    """A comma in a URL's password separates nothing, but one in its query may."""
    start, query = split_query(word)
    *earlier, last = split_list(start, ",")
    own, *later = query.split(",")
    return [*earlier, last + own, *later]


def _is_one_name(word: str, context: ReadContext) -> bool:
    def is_found(name: str) -> bool:
        return exists(locate(name).path) or bool(side_files.side_file(name, context.source_lang))

    if "," not in word:
        return bool(word)
    if side_files.label_of(word, context):
        word = word.partition("=")[2]
    # A file is found whatever follows its ? or #, so the next name may hide there.
    ending = split_query(word)[1] or locate(word).fragment
    return is_found(word) and not any(map(is_found, filter(None, ending.split(",")[1:])))


def pair_prefixes(name: str, context: ReadContext) -> list[str]:
    """Return the names to try for one pair of --lang-pairs: P.SRC-TGT, P.TGT-SRC, and P itself."""
    document, (source, target) = locate(name), context.languages
    if side_files.label_of(name, context) or parts.is_pattern(document.part):
        return [name]
    endings = f".{source}-{target}", f".{target}-{source}"
    return [*(name + s if document.part else extended(name, s) for s in endings), name]


def find_named(prefix: str, context: ReadContext) -> list[CorpusInput]:
    """Return the input that a name stands for, or its shards, sheets or archive members."""
    languages = context.languages[: 1 + context.with_target]
    if side_files.label_of(prefix, context):
        named = side_files.labelled_files(prefix, languages, context)
        return [CorpusInput("paired", [_named_side(name) for name in named])]
    chosen, document = context.options.corpus_format, locate(prefix)
    # Some web servers answer to any ending, so there a file's own name goes before a prefix.
    names_file = is_web(prefix) and document.suffix in CORPUS_SUFFIXES and exists(document.path)
    if chosen not in (None, "paired", "sgml") or (names_file and not chosen):
        return open_file(document, context)
    paths = [side_files.side_file(prefix, language) for language in languages]
    if not any(paths) and is_web(prefix) and not document.suffix:
        paths = [side_files.flores_file(prefix, language) for language in languages]
    is_folder = not all(paths) and files.is_directory(prefix)
    if chosen != "paired" and not all(paths) and not is_folder and exists(document.path):
        return open_file(document, context)
    if not any(paths):
        paths = [side_files.sgml_file(prefix, language, i) for i, language in enumerate(languages)]
    if not any(paths):
        paths = [side_files.file_in_query(prefix, language) for language in languages]
    if chosen is None and not any(paths) and (shards := _shards(prefix)):
        return [CorpusInput("parquet", [Document(shard)]) for shard in shards]
    if is_folder and not any(paths):
        paths = [side_files.file_in_folder(prefix, language) for language in languages]
    if all(paths):
        return [CorpusInput("paired", [Document(str(path)) for path in paths])]
    language = languages[paths.index(None)]
    missing = side_files.side_name(prefix, language)
    folder = f" {prefix} is a folder, not a prefix, and has no file named for {language}."
    if not any(paths) and document.suffix in (*CORPUS_SUFFIXES, ".xml", ".sgm"):
        missing = prefix
    remedy = f"{_WHAT_TO_GIVE} {side_files.how_to_name_two(context)}"
    raise InputError(f"there is no such file.{folder if is_folder else ''}", remedy, missing)


def _named_side(name: str) -> Document:
    """Return the file of LANGUAGE=FILE, which may be a member of a zip archive."""
    document = locate(name)
    if not (document.is_pipe or exists(document.path)):
        raise InputError("there is no such file.", "Check the path.", name)
    if document.part and document.suffix not in SUFFIXES and document.head.startswith(ZIP_START):
        return Document(document.path, document.part, document)
    return document


def _shards(prefix: str) -> list[str]:
    """Return the files that are named as on Hugging Face: PREFIX-00000-of-00002.parquet, ..."""
    folder, stem = posixpath.split(split_query(prefix)[0])
    names = [name for name in files.list_names(folder or ".") if name.startswith(stem)]
    shards = [match for name in names if (match := _SHARD.fullmatch(name, len(stem)))]
    numbers = [(int(shard[1]), int(shard[2])) for shard in shards]
    if numbers != [(number, len(shards)) for number in range(len(shards))]:
        problem = f"there are {len(shards)} shards here, and not the {numbers[0][1]} of a set."
        raise InputError(problem, "Download the whole set, or name each file to read.", prefix)
    return [extended(prefix, shard[0]) for shard in shards]


def open_file(document: Document, context: ReadContext) -> list[CorpusInput]:
    """Return the inputs in a file that holds both sides."""
    chosen = context.options.corpus_format
    if not chosen:
        refuse_foreign(document, context.languages)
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
    if is_web(document.path) and found not in ("wmt", "sgml"):
        document.part = None  # The fragment of a link means nothing to a table.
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
    for found in parts.find_members(document, context):
        if len(found) > 1 or (context.only and found[0].suffix not in SUFFIXES):
            inputs.append(CorpusInput("paired", found))
            continue
        try:
            opened = open_file(found[0], context)
        except InputError as error:
            if not parts.is_pattern(document.part):
                raise
            advice = f"#{document.part} matches this member. A pattern such as #*.tsv takes fewer."
            raise InputError(error.problem, f"{error.remedy}\n{advice}", error.path) from None
        if (first := opened[0].documents[0]) is not found[0]:  # It is a workbook's sheet.
            first.skipped_parts = [*first.skipped_parts, *found[0].skipped_parts]
        inputs += opened
    return inputs


def _format_of_text(document: Document, context: ReadContext) -> CorpusFormat:
    named = SUFFIXES.get(document.suffix)
    if named and named not in ("parquet", "xlsx"):
        return named
    two_files = side_files.how_to_name_two(context)
    path, query = split_query(document.name)
    if document.suffix[1:] in context.languages:
        prefix = posixpath.splitext(without_compression(path))[0]
        remedy = f"Give the prefix that both sides share: {prefix}{query}\n{two_files}"
        raise InputError("this looks like one side of a corpus.", remedy, document.name)
    if not named and json_array.is_array(document):  # Its one line may have any length.
        return "jsonl"
    lines = lines_of(document.chunks(), document.name, context.options.encoding, mark_damage=True)
    start = next(filter(str.strip, lines), "")
    if named:
        problem = f"this is not {named}, but text that starts with {start[:60]!r}."
        raise InputError(problem, "Download it again, or correct its suffix.", document.name)
    if start.lstrip().startswith('{"'):
        return "jsonl"
    if "\t" in start:
        return "tsv"
    stem = file_name(path).partition(".")[0]
    if any(is_named(stem, language) for language in context.languages):
        folder = posixpath.dirname(path) or "."
        remedy = f"Give the folder that holds both sides: {folder}{query}\n{two_files}"
        raise InputError("this looks like one side of a corpus.", remedy, document.name)
    problem = "neither its name nor its first line shows a corpus format."
    remedy = f"{_WHAT_TO_GIVE} --corpus-format names the format. {two_files}"
    raise InputError(problem, remedy, document.name)
