"""Pairs from the columns of a TSV or CSV file."""

import csv
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from seqtrain.errors import InputError
from seqtrain.io.text import read_lines
from seqtrain.preprocess.rows import (
    Reading,
    Row,
    candidates,
    chosen,
    look_like_header,
    one_line,
    quoted,
)

Record = tuple[int, list[str]]
"""First line number, and fields."""

_SAMPLE_LINES = 200
_MAX_RECORD_LINES = 100
_DECLARED_DELIMITER = re.compile(r'"?sep=([^\w" ])"?')  # a first line that Excel honours
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_FIELD = rf'(?:{_QUOTED}|[^"\t\n]*)'
_SPREADSHEET_RECORD = re.compile(rf"{_FIELD}(?:\t{_FIELD})*")
_ALL_QUOTED = re.compile(rf"{_QUOTED}(?:\t{_QUOTED})+")


def read_records(path: str, tabs: bool, reading: Reading) -> Iterator[Record]:
    lines = read_lines(path)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if sample and (declared := _DECLARED_DELIMITER.fullmatch(sample[0])):
        delimiter, sample[0] = declared[1], ""
    else:
        delimiter = "\t" if tabs else _delimiter(sample, reading)
    lines = itertools.chain(sample, lines)
    quoting = reading.options.quoting
    if quoting is None:
        quoting = delimiter != "\t" or _has_spreadsheet_quotes(path)
    if quoting:
        return _quoted_records(lines, delimiter, path)
    return ((number, line.split(delimiter)) for number, line in enumerate(lines, 1))


def rejoined(fields: list[str]) -> list[str]:
    """Mends fields that were split at a tab between quotation marks, keeping the marks."""
    return re.findall(r'(?:^|\t)("[^"]*"(?=\t|$)|[^\t]*)', "\t".join(fields))


def _delimiter(sample: list[str], reading: Reading) -> str:
    def merit(delimiter: str) -> tuple[bool, int, bool]:
        try:
            rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            rows = []
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        return any(chosen(row, reading) for row in rows[:10]), count, width == 2

    return max(",;\t|", key=merit)


def _quoted_records(lines: Iterable[str], delimiter: str, path: str) -> Iterator[Record]:
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = 1
    try:
        for fields in reader:
            yield number, fields
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"a quoted field does not end as it should ({error}).",
            'Close the field and write " inside it as "", or add --quoting False if quotation '
            "marks are plain text in this file.",
            path,
            number,
        ) from None


def _has_spreadsheet_quotes(path: str) -> bool:
    """Spreadsheets quote some TSV fields; other tools quote none, and their text may hold quotes.

    One quotation mark that no spreadsheet would write settles it. So do doubled marks, line
    breaks inside marks, or marks around every field, if nothing contradicts them.
    """
    if not os.path.isfile(path):
        remedy = "Add --quoting False, or --quoting True if a spreadsheet wrote it."
        raise InputError("the quoting of a table in a pipe cannot be detected.", remedy, path)
    first_quoted, proven, all_quoted = 0, False, True
    lines = enumerate(read_lines(path), 1)
    for number, record in lines:
        all_quoted = all_quoted and (not record or bool(_ALL_QUOTED.fullmatch(record)))
        if '"' not in record:
            continue
        for _ in range(_MAX_RECORD_LINES):
            if record.count('"') % 2 == 0:
                break
            record += "\n" + next(lines, (0, ""))[1]
        if not _SPREADSHEET_RECORD.fullmatch(record):
            return False
        first_quoted = first_quoted or number
        insides = (field[1:-1] for field in re.findall(_QUOTED, record))
        proven = proven or any('"' in s or ("\n" in s) != ("\t" in s) for s in insides)
    if first_quoted and not (proven or all_quoted):
        raise InputError(
            "a field is in quotation marks, which may be a spreadsheet's or part of the text.",
            "Add --quoting True to drop such marks, or --quoting False to keep them.",
            path,
            first_quoted,
        )
    return bool(first_quoted)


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
        return 0 if reading.options.header or look_like_header(top[0][1]) else None
    for position, (_, fields) in enumerate(top):
        if chosen(fields, reading):
            return position
        if _width(fields) > 1:
            break
    if reading.options.header:
        return 0
    number, fields = top[0]
    if look_like_header(fields) or any(candidates(fields, reading)):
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
    if is_header and not numbered and (named := chosen(fields, reading)):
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
