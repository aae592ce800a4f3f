"""Splits TSV and CSV files into rows of fields."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from seqtrain.corpus.documents import Document
from seqtrain.corpus.rows import ReadContext, Row
from seqtrain.errors import InputError

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_MAX_RECORD_LINES = 100
_DECLARED_DELIMITER = re.compile(r'"?sep=([^\w" ])"?')  # Excel obeys such a first line.
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_FIELD = rf'(?:{_QUOTED}|[^"\t\n]*)'
_SPREADSHEET_RECORD = re.compile(rf"{_FIELD}(?:\t{_FIELD})*")
_ALL_QUOTED = re.compile(rf"{_QUOTED}(?:\t{_QUOTED})+")


def read_tsv(document: Document, context: ReadContext) -> Iterator[Row]:
    return _read_rows(document, context, "\t")


def read_csv(document: Document, context: ReadContext) -> Iterator[Row]:
    return _read_rows(document, context, None)


def first_rows(document: Document, context: ReadContext, count: int) -> list[list[str]]:
    """Split the first rows at every possible delimiter, for a file that may be plain text."""
    lines = itertools.dropwhile(_DECLARED_DELIMITER.fullmatch, document.lines(context))
    rows = (re.split(f"[{_DELIMITERS}]", line) for line in filter(str.strip, lines))
    return [[field.strip('" ') for field in row] for row in itertools.islice(rows, count)]


def has_fields(document: Document, context: ReadContext) -> bool:
    """Return whether a file that may be plain text starts with regular or with quoted fields."""
    sample = list(filter(None, itertools.islice(document.lines(context), _SAMPLE_LINES)))
    if any(re.fullmatch(_QUOTED, line) for line in sample):
        return True
    return len(sample) > 1 and any(_regularity(sample, mark)[0] >= 0.75 for mark in _DELIMITERS)


def _read_rows(document: Document, context: ReadContext, delimiter: str | None) -> Iterator[Row]:
    lines = document.lines(context)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if sample and (declared := _DECLARED_DELIMITER.fullmatch(sample[0])):
        delimiter, sample[0] = declared[1], ""
    delimiter = delimiter or max(_DELIMITERS, key=lambda option: _regularity(sample, option))
    lines = itertools.chain(sample, lines)
    quoting = context.options.quoting
    if quoting is None:
        quoting = delimiter != "\t" or _has_spreadsheet_quotes(document, context)
    if quoting:
        return _quoted_rows(lines, delimiter, document.name, context)
    return enumerate((line.split(delimiter) for line in lines), 1)


def _csv_reader(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, strict=strict, skipinitialspace=True)


def _regularity(sample: list[str], delimiter: str) -> tuple[float, bool]:
    """Score a delimiter by the share of rows that it gives one width. Two columns win a tie."""
    widths: Counter[int] = Counter()
    with contextlib.suppress(csv.Error):  # Reading the rows reports it, with its line.
        widths.update(map(len, filter(None, _csv_reader(sample, delimiter, strict=False))))
    width = max(widths.keys() - {1}, key=widths.__getitem__, default=0)
    return widths[width] / max(1, widths.total()), width == 2


def _quoted_rows(
    lines: Iterator[str], delimiter: str, path: str, context: ReadContext
) -> Iterator[Row]:
    reader, line = _csv_reader(lines, delimiter, strict=True), 1
    try:
        for fields in reader:
            if reader.line_num > line:
                _refuse_swallowed_rows(fields, delimiter, path, line, context)
                context.note("records that span lines", path, line)
            yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"a quoted field does not end as it should ({error}).",
            'Close the field and write " inside it as "", or add --quoting False if quotation '
            "marks are plain text in this file.",
            path,
            line,
        ) from None


def _refuse_swallowed_rows(
    fields: list[str], delimiter: str, path: str, line: int, context: ReadContext
) -> None:
    """Two stray quotation marks make one field of all the rows between them."""
    spanning = [field.split("\n") for field in fields if "\n" in field]
    if context.options.quoting or context.options.old_text_rules or len(spanning) > 1:
        return
    rows = [row for lines in spanning for row in lines[1:-1] if row]
    if len(rows) > 1 and all(row.count(delimiter) >= max(1, len(fields) - 1) for row in rows):
        raise InputError(
            f"a quoted field starts here, and holds {len(rows):,} lines that look like rows.",
            "Add --quoting False if quotation marks are plain text in this file, or --quoting "
            "True if this is one field.",
            path,
            line,
        )


def _has_spreadsheet_quotes(document: Document, context: ReadContext) -> bool:
    """Return whether the quotation marks in a TSV file enclose fields, or are part of the text.

    They are text if any of them stands where no spreadsheet would write one. Otherwise they
    enclose fields if some are doubled, or hold a tab or a line break, or surround every field.
    """
    path = document.name
    if document.is_pipe:
        remedy = "Add --quoting False, or --quoting True if a spreadsheet wrote it."
        raise InputError("the quoting of a table in a pipe cannot be detected.", remedy, path)
    first_quoted_line, needs_quotes, all_quoted = 0, False, True
    lines = enumerate(document.lines(context), 1)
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
        first_quoted_line = first_quoted_line or number
        # A field with both a tab and a line break may be two plain rows with a stray mark each.
        contents = (field[1:-1] for field in re.findall(_QUOTED, record))
        needs_quotes = needs_quotes or any('"' in s or ("\n" in s) != ("\t" in s) for s in contents)
    if not first_quoted_line or needs_quotes or all_quoted:
        return bool(first_quoted_line)
    if context.only:  # `translate` and `score` have no --quoting.
        context.warn(f"{path}, line {first_quoted_line}", "quotation marks are kept as text.")
        return False
    problem = "a field is in quotation marks, which may be a spreadsheet's or part of the text."
    remedy = "Add --quoting True to drop such marks, or --quoting False to keep them."
    raise InputError(problem, remedy, path, first_quoted_line)
