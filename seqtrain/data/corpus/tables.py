"""Pairs from the columns of a TSV or CSV file."""

import itertools
from collections.abc import Iterator

from seqtrain.data.corpus import names
from seqtrain.data.corpus.records import Record, read_records, rejoined
from seqtrain.data.corpus.rows import Reading, Row, one_line, quoted
from seqtrain.errors import InputError

_HEADER_WITHIN = 10


def read_table(path: str, reading: Reading, tabs: bool) -> Iterator[Row]:
    records = _without_empty(read_records(path, tabs, reading), path, reading)
    top = list(itertools.islice(records, _HEADER_WITHIN))
    if not top:
        return
    start = _header_position(top, path, reading)
    for number, _ in top[: 0 if start is None else start + 1]:
        reading.skip("header rows", path, number)
    first = top[start or 0]
    source, target = _columns(first, start is not None, path, reading)
    needed = max(source, target) + 1
    width = max(needed, len(first[1]) if reading.options.columns else _width(first[1]))
    header = None if start is None else first[1]
    for number, fields in itertools.chain(top[0 if start is None else start + 1 :], records):
        if len(fields) > width and _width(fields) > width and tabs:
            fields = rejoined(fields)
        if fields == header:  # tables that were joined end to end
            reading.skip("header rows", path, number)
        elif len(fields) == width or (len(fields) >= needed and _width(fields) <= width):
            yield number, one_line(fields[source]), one_line(fields[target])
        else:
            problem = f"expected {width} fields, found {len(fields)}."
            remedy = "Add what is missing, or put a field that holds the delimiter in quotes."
            reading.malformed(problem, remedy, path, number, "\t".join(fields))


def _without_empty(records: Iterator[Record], path: str, reading: Reading) -> Iterator[Record]:
    for number, fields in records:
        if any(map(str.strip, fields)):
            yield number, fields
        else:
            reading.skip("empty rows", path, number)


def _width(fields: list[str]) -> int:
    """Spreadsheets add empty cells to the right; they do not count."""
    return max(index for index, field in enumerate(fields, 1) if field.strip())


def _header_position(top: list[Record], path: str, reading: Reading) -> int | None:
    """The header is the first row, unless titles of one cell stand above it."""
    if reading.options.header is False:
        return None
    if _numbered_columns(reading):
        return 0 if reading.options.header or names.look_like_header(top[0][1]) else None
    for position, (_, fields) in enumerate(top):
        if names.chosen(fields, reading):
            return position
        if _width(fields) > 1:
            break
    if reading.options.header:
        return 0
    number, fields = top[0]
    if names.look_like_header(fields) or any(names.candidates(fields, reading)):
        raise InputError(
            f"this looks like a header ({quoted(fields)}), but does not name both "
            f"{' and '.join(reading.wanted)}, once each.",
            "Choose with --columns SRC TGT, or add --header False if the row is a pair.",
            path,
            number,
        )
    return None


def _numbered_columns(reading: Reading) -> list[int]:
    columns = reading.options.columns
    return [int(column) - 1 for column in columns] if all(map(str.isdecimal, columns)) else []


def _columns(first: Record, is_header: bool, path: str, reading: Reading) -> tuple[int, int]:
    number, fields = first
    numbered = _numbered_columns(reading)
    if is_header and not numbered and (named := names.chosen(fields, reading)):
        return named
    if numbered and all(0 <= column < len(fields) for column in numbered):
        return numbered[0], numbered[1]
    remedy = "Choose two with --columns SRC TGT, by name or by number from 1."
    if reading.options.columns:
        problem = f"the columns {' and '.join(reading.wanted)} are not among {quoted(fields)}."
    elif len(fields) < 2:
        problem = f"expected a source and a target, found one field: {quoted(fields)}."
        remedy = "Separate them by a tab; for commas or semicolons, add --corpus-format csv."
    elif _width(fields) > 2:
        problem = f"there are {_width(fields)} columns, and no header names the languages."
    else:
        return 0, 1
    raise InputError(problem, remedy, path, number)
