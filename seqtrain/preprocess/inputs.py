"""Finds the files that --trainpref, --validpref and --testpref name, and reads them in blocks."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from seqtrain.config.preprocess import CorpusFormat
from seqtrain.errors import InputError
from seqtrain.io.text import COMPRESSION_SUFFIXES, peek, read_chunks, read_lines
from seqtrain.preprocess.rows import ReadContext, Row
from seqtrain.preprocess.tables import read_jsonl, read_table
from seqtrain.preprocess.tmx import read_tmx

BLOCK_PAIRS = 4096
_FORMATS: dict[str, CorpusFormat] = {
    ".tsv": "tsv",
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".tmx": "tmx",
}
_WHAT_TO_GIVE = "Give the prefix P of two files P.SRC and P.TGT, or a TSV, CSV, JSONL or TMX file."


class Block(NamedTuple):
    lines: Sequence[int]
    sides: list[Sequence[str]]
    """The sources, then the targets if there are any."""


@dataclass(frozen=True)
class CorpusInput:
    """A pair of files, or one file that holds both sides."""

    format: CorpusFormat
    files: tuple[str, ...]

    def blocks(self, context: ReadContext) -> Iterator[Block]:
        if self.format == "paired":
            yield from _paired_blocks(self.files, context.options.encoding)
            return
        rows = self._rows(context)
        while block := list(itertools.islice(rows, BLOCK_PAIRS)):
            lines, sources, targets = zip(*block, strict=True)
            yield Block(lines, [sources, targets] if context.with_target else [sources])

    def _rows(self, context: ReadContext) -> Iterator[Row]:
        if self.format == "jsonl":
            return read_jsonl(self.files[0], context)
        if self.format == "tmx":
            return read_tmx(self.files[0], context)
        return read_table(self.files[0], context, tabs=self.format == "tsv")


def find_inputs(words: Sequence[str], context: ReadContext) -> list[CorpusInput]:
    """Commas separate inputs, as in fairseq, unless they belong to a name that exists."""
    inputs = []
    for word in words:
        whole = os.path.exists(word) or _side_file(word, context.source_lang)
        inputs += [_find(part, context) for part in ([word] if whole else word.split(",")) if part]
    return inputs


def _find(prefix: str, context: ReadContext) -> CorpusInput:
    languages = [context.source_lang, context.target_lang][: 1 + context.with_target]
    chosen = context.options.corpus_format
    if chosen not in (None, "paired"):
        return CorpusInput(chosen or "paired", (prefix,))
    files = [_side_file(prefix, language) for language in languages]
    if all(files):
        return CorpusInput("paired", tuple(map(str, files)))
    if chosen is None and os.path.exists(prefix) and not os.path.isdir(prefix):
        return CorpusInput(_format_of(prefix, languages, context.options.encoding), (prefix,))
    missing = _side_name(prefix, languages[files.index(None)])
    folder = f" {prefix} is a folder, not a prefix." if os.path.isdir(prefix) else ""
    if not any(files) and Path(_uncompressed(prefix)).suffix in _FORMATS:
        missing = prefix
    raise InputError(f"there is no such file.{folder}", _WHAT_TO_GIVE, missing)


def _side_name(prefix: str, language: str | None) -> str:
    return f"{prefix}.{language}" if language else prefix


def _side_file(prefix: str, language: str | None) -> str | None:
    names = (_side_name(prefix, language) + suffix for suffix in ("", *COMPRESSION_SUFFIXES))
    return next(filter(os.path.exists, names), None)


def _uncompressed(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in COMPRESSION_SUFFIXES else path


def _format_of(path: str, languages: Sequence[str | None], encoding: str | None) -> CorpusFormat:
    stem, suffix = os.path.splitext(_uncompressed(path))
    if suffix.lower() in _FORMATS:
        return _FORMATS[suffix.lower()]
    if suffix[1:] in languages:
        remedy = f"Give the prefix that both sides share: {stem}"
        raise InputError("this looks like one side of a corpus.", remedy, path)
    start = ""
    if os.path.isfile(path):
        head, _ = peek(read_chunks(path, path))
        if head.startswith(b"<?xml"):  # It may declare an encoding that only its parser reads.
            return "tmx"
        start = next(filter(str.strip, read_lines(path, encoding=encoding)), "")
    if start.lstrip().startswith(("<?xml", "<tmx")):
        return "tmx"
    if start.lstrip().startswith('{"'):
        return "jsonl"
    if "\t" in start:
        return "tsv"
    remedy = f"{_WHAT_TO_GIVE} --corpus-format names the format."
    raise InputError("neither its name nor its first line shows a corpus format.", remedy, path)


def _paired_blocks(files: Sequence[str], encoding: str | None) -> Iterator[Block]:
    readers = [read_lines(file, encoding=encoding) for file in files]
    done = 0
    while any(sides := [list(itertools.islice(reader, BLOCK_PAIRS)) for reader in readers]):
        count = min(map(len, sides))
        for file, side, reader in zip(files, sides, readers, strict=True):
            if len(side) > count:
                raise _unequal_lengths_error(files, file, done + count, side[count:], reader)
        yield Block(range(done + 1, done + count + 1), list(sides))
        done += count


def _unequal_lengths_error(
    files: Sequence[str], longer: str, shared: int, surplus: list[str], rest: Iterator[str]
) -> InputError:
    total = shared + len(surplus) + sum(1 for _ in rest)
    source, target = (total if file == longer else shared for file in files)
    blank = total == shared + len(surplus) and not "".join(surplus).strip()
    return InputError(
        f"{files[0]} has {source:,} lines, but {files[1]} has {target:,}.",
        f"{longer} ends in blank lines, from line {shared + 1}; delete them if they are strays."
        if blank
        else "Each line must translate the same line of the other file; find where they part.",
    )
