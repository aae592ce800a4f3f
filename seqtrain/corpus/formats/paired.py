"""A file for each side, whose lines go together in order, or whose segments in SGML by id."""

import itertools
from collections.abc import Iterator, Sequence

from seqtrain.corpus.documents import Document
from seqtrain.corpus.formats.wmt import Version, order_of, read_sgml_versions
from seqtrain.corpus.rows import ReadContext, one_line, quote_names
from seqtrain.errors import InputError
from seqtrain.io.text import OVERLONG, UNDECODABLE

Columns = tuple[Sequence[int], Sequence[Sequence[str]]]
"""Line numbers, and the texts of each side."""


def read_paired(
    documents: Sequence[Document], context: ReadContext, size: int
) -> Iterator[Columns]:
    """`size` pairs at a time."""
    names = [document.name for document in documents]
    sets = [_test_set(document, context) for document in documents]
    if len(sets) == 2 and sets[0] and sets[1]:
        keys = order_of(list(sets[0].segments), list(sets[1].segments), names[1], context)
        sets[1].segments = {key: sets[1].segments[key] for key in keys}
    readers = [
        (one_line(text) for _, text in found.segments.values())
        if found
        else document.lines(context.options.encoding, mark_damage=context.lenient)
        for document, found in zip(documents, sets, strict=True)
    ]
    units = ["segments" if found else "lines" for found in sets]
    if len(names) > 1 or any(sets) or documents[0].member:
        context.took("", [f"the {unit} of {name}" for unit, name in zip(units, names, strict=True)])
    numbers = [line for line, _ in sets[0].segments.values()] if sets[0] else range(1, 1 << 62)
    done = 0
    while any(sides := [list(itertools.islice(reader, size)) for reader in readers]):
        count = min(map(len, sides))
        for name, side, reader in zip(names, sides, readers, strict=True):
            if len(side) > count:
                raise _unequal_lengths(names, units[0], name, done + count, side[count:], reader)
        block = numbers[done : done + count], sides
        yield _without_damage(block, names, context) if context.lenient else block
        done += count


def _test_set(document: Document, context: ReadContext) -> Version | None:
    chosen = context.options.corpus_format
    found = chosen if chosen in ("paired", "sgml") else document.evident_format()
    if found in (None, "paired"):
        return None
    if found != "sgml":
        problem = f"this is a {found} file, where the text of one language was expected."
        remedy = "Give its own name, not a prefix. --corpus-format paired reads it as plain text."
        raise InputError(problem, remedy, document.name)
    first, *others = read_sgml_versions(document, context)
    if others:
        left_out = quote_names([other.name for other in others])
        context.warn(document.name, f"read {first.name!r}, and left out {left_out}.")
    return first


def _without_damage(block: Columns, names: Sequence[str], context: ReadContext) -> Columns:
    lines, sides = block
    whole = "".join(itertools.chain(*sides))
    if UNDECODABLE not in whole and OVERLONG not in whole:
        return block
    sound = []
    for line, *texts in zip(lines, *sides, strict=True):
        name = names[-1] if UNDECODABLE in texts[-1] or OVERLONG in texts[-1] else names[0]
        sound.append(not context.is_damaged(texts, name, line))
    return list(itertools.compress(lines, sound)), [
        list(itertools.compress(s, sound)) for s in sides
    ]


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
        else "Each line must translate the same line of the other file; find where they part.",
    )
