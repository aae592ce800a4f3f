"""Reads the sheets of an Excel workbook as rows of text."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from seqtrain.corpus.documents import Document, library_errors, open_archive
from seqtrain.corpus.rows import ReadContext, Row, quote_names

WORKBOOK_MEMBER = "xl/workbook.xml"
_MAX_ROWS = 1 << 20  # This is Excel's own limit.


class NonTextCell(str):
    """A cell that holds a number, a date or a truth value."""


class ErrorCell(str):
    """A cell that holds an error, such as #N/A."""


class Sheet(NamedTuple):
    is_visible: bool
    top_rows: list[Row]


def list_sheets(document: Document, row_count: int) -> dict[str, Sheet]:
    """Return the sheets by title, each with the first `row_count` rows that are not empty."""
    sheets = {}
    with _open_workbook(document) as book:
        for sheet in book.worksheets:
            filled = (row for row in _rows(sheet) if "".join(row[1]).strip())
            top_rows = list(itertools.islice(filled, row_count))
            sheets[sheet.title] = Sheet(sheet.sheet_state == "visible", top_rows)
    return sheets


def read_sheet(document: Document, context: ReadContext) -> Iterator[Row]:
    if names := quote_names(document.skipped_parts):
        warning = f"sheets that are hidden or lack a fitting header are left out: {names}."
        context.warn(document.path, warning)
    with _open_workbook(document) as book:
        yield from _rows(book[document.part])


@contextlib.contextmanager
def _open_workbook(document: Document) -> Iterator[Any]:
    """A cell with a formula gives the result that is stored with it."""
    import openpyxl

    # openpyxl warns of styles and extensions that it would drop if it saved the file.
    warnings.filterwarnings("ignore", module="openpyxl")
    with document.seekable() as file, library_errors(document.name, "a spreadsheet"):
        open_archive(file, document.name)  # This checks the unpacked size.
        yield openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs declare too few rows, or all that Excel has.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _MAX_ROWS:
            raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows")
        fields = list(map(_cell_text, row))
        while fields and not fields[-1]:
            fields.pop()
        yield number, fields


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type != "s":
        return ErrorCell(value) if cell.data_type == "e" else NonTextCell(value)
    if "_x" not in value:
        return value
    from openpyxl.utils.escape import unescape

    # Excel writes a carriage return as _x000D_. Two such escapes may make one character.
    return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
