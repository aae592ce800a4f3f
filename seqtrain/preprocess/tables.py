"""Pairs from files of records: the columns of TSV and CSV, and the keys of JSON Lines."""

import csv
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial

from seqtrain.errors import InputError
from seqtrain.io.text import read_lines
from seqtrain.preprocess.rows import (
    ReadContext,
    Row,
    column_candidates,
    find_columns,
    look_like_header,
    one_line,
    quote_names,
)

Record = tuple[int, list[str]]
"""First line number, and fields."""

_ColumnFinder = Callable[[tuple[str, ...]], tuple[int, int] | None]

_HEADER_WITHIN = 10
_SAMPLE_LINES = 200
_MAX_RECORD_LINES = 100
_DECLARED_DELIMITER = re.compile(r'"?sep=([^\w" ])"?')  # a first line that Excel honours
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_FIELD = rf'(?:{_QUOTED}|[^"\t\n]*)'
_SPREADSHEET_RECORD = re.compile(rf"{_FIELD}(?:\t{_FIELD})*")
_ALL_QUOTED = re.compile(rf"{_QUOTED}(?:\t{_QUOTED})+")
_JSONL_REMEDY = (
    "Give each line one JSON object with both texts; --columns SRC TGT names their keys."
)


def read_table(path: str, context: ReadContext, *, tabs: bool) -> Iterator[Row]:
    records = _without_empty(_read_records(path, context, tabs=tabs), path, context)
    top = list(itertools.islice(records, _HEADER_WITHIN))
    if not top:
        return
    start = _header_position(top, path, context)
    for number, _ in top[: 0 if start is None else start + 1]:
        context.skip("header rows", path, number)
    first = top[start or 0]
    source, target = _columns(first, start is not None, path, context)
    needed = max(source, target) + 1
    width = max(needed, len(first[1]) if context.options.columns else _width(first[1]))
    header = None if start is None else first[1]
    for number, fields in itertools.chain(top[0 if start is None else start + 1 :], records):
        if len(fields) > width and _width(fields) > width and tabs:
            fields = _rejoin_quoted(fields)
        if fields == header:  # tables that were joined end to end
            context.skip("header rows", path, number)
        elif len(fields) == width or (len(fields) >= needed and _width(fields) <= width):
            yield number, one_line(fields[source]), one_line(fields[target])
        else:
            problem = f"expected {width} fields, found {len(fields)}."
            remedy = "Add what is missing, or put a field that holds the delimiter in quotes."
            context.malformed(problem, remedy, path, number, "\t".join(fields))


def _without_empty(records: Iterator[Record], path: str, context: ReadContext) -> Iterator[Record]:
    for number, fields in records:
        if any(map(str.strip, fields)):
            yield number, fields
        else:
            context.skip("empty rows", path, number)


def _width(fields: list[str]) -> int:
    """Spreadsheets add empty cells to the right; they do not count."""
    return max(index for index, field in enumerate(fields, 1) if field.strip())


def _header_position(top: list[Record], path: str, context: ReadContext) -> int | None:
    """The header is the first row, unless titles of one cell stand above it."""
    if context.options.header is False:
        return None
    if _numbered_columns(context):
        return 0 if context.options.header or look_like_header(top[0][1]) else None
    for position, (_, fields) in enumerate(top):
        if find_columns(fields, context):
            return position
        if _width(fields) > 1:
            break
    if context.options.header:
        return 0
    number, fields = top[0]
    if look_like_header(fields) or any(column_candidates(fields, context)):
        raise InputError(
            f"this looks like a header ({quote_names(fields)}), but does not name both "
            f"{' and '.join(context.wanted)}, once each.",
            "Choose with --columns SRC TGT, or add --header False if the row is a pair.",
            path,
            number,
        )
    return None


def _numbered_columns(context: ReadContext) -> list[int]:
    columns = context.options.columns
    return [int(column) - 1 for column in columns] if all(map(str.isdecimal, columns)) else []


def _columns(first: Record, is_header: bool, path: str, context: ReadContext) -> tuple[int, int]:
    number, fields = first
    numbered = _numbered_columns(context)
    if is_header and not numbered and (named := find_columns(fields, context)):
        return named
    if numbered and all(0 <= column < len(fields) for column in numbered):
        return numbered[0], numbered[1]
    remedy = "Choose two with --columns SRC TGT, by name or by number from 1."
    if context.options.columns:
        problem = f"the columns {' and '.join(context.wanted)} are not among {quote_names(fields)}."
    elif len(fields) < 2:
        problem = f"expected a source and a target, found one field: {quote_names(fields)}."
        remedy = "Separate them by a tab; for commas or semicolons, add --corpus-format csv."
    elif _width(fields) > 2:
        problem = f"there are {_width(fields)} columns, and no header names the languages."
    else:
        return 0, 1
    raise InputError(problem, remedy, path, number)


def _read_records(path: str, context: ReadContext, *, tabs: bool) -> Iterator[Record]:
    lines = read_lines(path, encoding=context.options.encoding)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if sample and (declared := _DECLARED_DELIMITER.fullmatch(sample[0])):
        delimiter, sample[0] = declared[1], ""
    else:
        delimiter = "\t" if tabs else _delimiter(sample, context)
    lines = itertools.chain(sample, lines)
    quoting = context.options.quoting
    if quoting is None:
        quoting = delimiter != "\t" or _has_spreadsheet_quotes(path, context)
    if quoting:
        return _quoted_records(lines, delimiter, path)
    return ((number, line.split(delimiter)) for number, line in enumerate(lines, 1))


def _rejoin_quoted(fields: list[str]) -> list[str]:
    """Joins fields that were split at a tab between quotation marks, keeping the marks."""
    return re.findall(r'(?:^|\t)("[^"]*"(?=\t|$)|[^\t]*)', "\t".join(fields))


def _delimiter(sample: list[str], context: ReadContext) -> str:
    def score(delimiter: str) -> tuple[bool, int, bool]:
        try:
            rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            rows = []
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        return any(find_columns(row, context) for row in rows[:10]), count, width == 2

    return max(",;\t|", key=score)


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


def _has_spreadsheet_quotes(path: str, context: ReadContext) -> bool:
    """Spreadsheets quote some TSV fields; other tools quote none, and their text may hold quotes.

    One quotation mark that no spreadsheet would write settles it. So do doubled marks, line
    breaks inside marks, or marks around every field, if nothing contradicts them.
    """
    if not os.path.isfile(path):
        remedy = "Add --quoting False, or --quoting True if a spreadsheet wrote it."
        raise InputError("the quoting of a table in a pipe cannot be detected.", remedy, path)
    first_quoted, proven, all_quoted = 0, False, True
    lines = enumerate(read_lines(path, encoding=context.options.encoding), 1)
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


def read_jsonl(path: str, context: ReadContext) -> Iterator[Row]:
    """A line is {"en": ..., "de": ...}, the same under "translation", or [source, target]."""
    find = lru_cache(maxsize=64)(partial(find_columns, context=context))
    for number, line in enumerate(read_lines(path, encoding=context.options.encoding), 1):
        if not line.strip():
            context.skip("empty rows", path, number)
            continue
        if number == 1 and (line.strip() in ("[", "{") or line.replace(" ", "").startswith("[{")):
            raise InputError(
                "this looks like one JSON document, not JSON Lines.",
                "Write one object a line, for example with: jq -c '.[]'",
                path,
                number,
            )
        try:
            source, target = _json_pair(json.loads(line), find)
        except json.JSONDecodeError as error:
            problem = f"this is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
            context.malformed(problem, _JSONL_REMEDY, path, number, line)
        except (ValueError, RecursionError) as error:
            context.malformed(f"{error}.", _JSONL_REMEDY, path, number, line)
        else:
            yield number, source, target


def _json_pair(record: object, find: _ColumnFinder) -> tuple[str, str]:
    if isinstance(record, list) and len(record) == 2:
        return _json_text(record[0], "the source"), _json_text(record[1], "the target")
    if not isinstance(record, dict):
        raise ValueError("expected an object, or a list of source and target")
    if isinstance(record.get("translation"), dict):
        record = record["translation"]
    keys = tuple(record)
    if (places := find(keys)) is None:
        raise ValueError(f"the keys ({quote_names(keys)}) do not name source and target, once each")
    source, target = (_json_text(record[keys[place]], keys[place]) for place in places)
    return source, target


def _json_text(value: object, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} is {json.dumps(value)[:40]}, not a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{key} holds half of a surrogate pair, which is no character") from None
    return one_line(value)
