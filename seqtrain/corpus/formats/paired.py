"""Reads one file for each side. Lines are paired by position, and SGML segments by their ids."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from seqtrain.corpus.documents import Document
from seqtrain.corpus.foreign import refuse_foreign
from seqtrain.corpus.formats.wmt import Version, aligned_ids, read_sgml
from seqtrain.corpus.rows import ReadContext, one_line, quote_names
from seqtrain.errors import InputError
from seqtrain.io.text import OVERLONG, UNDECODABLE


class Block(NamedTuple):
    lines: Sequence[int]
    sides: list[Sequence[str]]
    """The sources, followed by the targets if there are any."""

    def select(self, kept: Sequence[bool]) -> "Block":
        sides: list[Sequence[str]] = [list(itertools.compress(s, kept)) for s in self.sides]
        return Block(list(itertools.compress(self.lines, kept)), sides)


def read_paired(
    documents: Sequence[Document],
    context: ReadContext,
    size: int,
    read_table: Callable[[int], Iterator[str] | None],
) -> Iterator[Block]:
    """Yield blocks of `size` pairs. `read_table` gives the texts of a side that is a table."""
    names = [document.name for document in documents]
    tables = list(map(read_table, range(len(documents))))
    sets = [
        None if table else _read_if_sgml(document, context)
        for document, table in zip(documents, tables, strict=True)
    ]
    if len(sets) == 2 and sets[0] and sets[1]:
        keys = aligned_ids(list(sets[0].segments), list(sets[1].segments), names[1], context)
        sets[1].segments = {key: sets[1].segments[key] for key in keys}
    readers = [
        (one_line(text) for _, text in found.segments.values())
        if found
        else table or document.lines(context)
        for document, found, table in zip(documents, sets, tables, strict=True)
    ]
    units = ["segments" if found else "lines" for found in sets]
    if len(names) > 1 or any(sets) or documents[0].member:
        context.log_choice("", list(map("the {} of {}".format, units, names)))
    numbers = [line for line, _ in sets[0].segments.values()] if sets[0] else range(1, 1 << 62)
    done = 0
    while any(sides := [list(itertools.islice(reader, size)) for reader in readers]):
        count = min(map(len, sides))
        for name, side, reader in zip(names, sides, readers, strict=True):
            if len(side) > count:
                raise _unequal_lengths(names, units[0], name, done + count, side[count:], reader)
        block = Block(numbers[done : done + count], list(sides))
        yield _without_damage(block, names, context) if context.skips_malformed else block
        done += count


def _read_if_sgml(document: Document, context: ReadContext) -> Version | None:
    chosen = context.options.corpus_format
    if chosen not in ("paired", "sgml"):
        override = "" if context.only else "\n--corpus-format paired reads it as plain text."
        refuse_foreign(document, context.languages, override)
    found = chosen if chosen in ("paired", "sgml") else document.format_from_content()
    if found in (None, "paired"):
        return None
    if found != "sgml":
        problem = f"this is a {found} file, where the text of one language was expected."
        remedy = "Give its own name, not a prefix. --corpus-format paired reads it as plain text."
        raise InputError(problem, remedy, document.name)
    first, *others = read_sgml(document, context)
    if others:
        left_out = quote_names([other.name for other in others])
        context.warn(document.name, f"only {first.name!r} is read, and not {left_out}.")
    return first


def _without_damage(block: Block, names: Sequence[str], context: ReadContext) -> Block:
    whole = "".join(itertools.chain(*block.sides))
    if UNDECODABLE not in whole and OVERLONG not in whole:
        return block
    kept = []
    for line, *texts in zip(block.lines, *block.sides, strict=True):
        name = names[-1] if UNDECODABLE in texts[-1] or OVERLONG in texts[-1] else names[0]
        kept.append(not context.reject_if_damaged(texts, name, line))
    return block.select(kept)


def _unequal_lengths(
    files: Sequence[str],
    unit: str,
    longer: str,
    shared: int,
    surplus: list[str],
    rest: Iterator[str],
) -> InputError:
    total = shared + len(surplus) + sum(1 for _ in rest)
    source, target = (total if file == longer else shared for file in files)
    blank = total == shared + len(surplus) and not "".join(surplus).strip()
    return InputError(
        f"{files[0]} has {source:,} {unit}, but {files[1]} has {target:,}.",
        f"{longer} ends in blank lines, from line {shared + 1}; delete them if they are strays."
        if blank
        else "Each line must translate the same line of the other file; find where they diverge.",
    )
