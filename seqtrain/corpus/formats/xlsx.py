"""Excel workbooks: which sheet holds the corpus, and its cells as text."""

import contextlib
import dataclasses
import datetime
import itertools
import warnings
from collections.abc import Generator, Iterator
from typing import Any

from seqtrain.corpus.documents import Document, library_errors, open_archive
from seqtrain.corpus.formats.tables import HEADER_WITHIN, Record, named_header, read_table
from seqtrain.corpus.rows import ReadContext, Row, quote_names
from seqtrain.errors import InputError

WORKBOOK_MEMBER = "xl/workbook.xml"
_MAX_ROWS = 1 << 20  # Excel's own limit


class _NoText(str):
    """A cell that holds a number, a date or a truth value."""


class _NoValue(str):
    """A cell that holds an error, or a formula that was never computed."""


def find_sheets(document: Document, context: ReadContext) -> list[Document]:
    """The sheet that the user named, all for `*`, or else the only one that can be meant."""
    with _workbook(document, formulas=True) as book:
        if document.part in book.sheetnames:
            return [document]
        sheets = {s.title: _top_rows(s) for s in book.worksheets}
        hidden = [s.title for s in book.worksheets if s.sheet_state != "visible"]
    filled = [title for title, top in sheets.items() if top and title not in hidden]
    named = [title for title in filled if named_header(sheets[title], context) is not None]
    chosen = named or filled
    if not filled:
        raise InputError("there is no text here.", "Check the file.", document.path)
    if document.part != "*" and (document.part or len(chosen) > 1):
        problem = (
            f"there is no sheet {document.part!r}."
            if document.part
            else "several sheets could be meant."
        )
        raise InputError(
            f"{problem} Those with text are {quote_names(filled)}.",
            f"Name one, as in '{document.path}#{chosen[0]}', or all with '{document.path}#*'.",
            document.path,
        )
    others = [title for title, top in sheets.items() if top and title not in chosen]
    return [dataclasses.replace(document, part=title, passed_over=others) for title in chosen]


def sheet_names(document: Document) -> list[str]:
    with _workbook(document, formulas=True) as book:
        return book.sheetnames


def read_xlsx(document: Document, context: ReadContext) -> Iterator[Row]:
    path = document.name
    if document.passed_over:
        sheets = quote_names(document.passed_over)
        context.warn(
            document.path, f"sheets left out, as hidden or without a fitting header: {sheets}."
        )
    for number, texts in read_table(_records(document), path, context, "xlsx"):
        kinds = set(map(type, texts))
        if _NoValue in kinds:
            cell = next(text for text in texts if isinstance(text, _NoValue))
            problem = f"a cell holds an error, or a formula that was never computed: {cell[:60]!r}."
            remedy = "Correct it in a spreadsheet program, and save the file there."
            context.malformed(problem, remedy, path, number, "\t".join(texts))
            continue
        if _NoText in kinds:
            context.note("rows with a number or a date, which may be spelt anew", path, number)
        yield number, texts


@contextlib.contextmanager
def _workbook(document: Document, *, formulas: bool) -> Iterator[Any]:
    import openpyxl

    # It warns of styles and extensions that it would drop in saving the file.
    warnings.filterwarnings("ignore", module="openpyxl")
    with document.seekable() as file, library_errors(document.name, "a spreadsheet"):
        open_archive(file, document.name)
        yield openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)


def _rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs declare too few rows, or all that Excel has.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _MAX_ROWS:
            raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows")
        yield number, row


def _top_rows(sheet: Any) -> list[Record]:
    records = ((number, list(map(_text, row))) for number, row in _rows(sheet))
    return list(itertools.islice((r for r in records if "".join(r[1]).strip()), HEADER_WITHIN))


def _records(document: Document) -> Iterator[Record]:
    """openpyxl gives formulas or their results, so a second reader starts at the first formula."""
    results = _results(document)
    with _workbook(document, formulas=True) as book, contextlib.closing(results):
        for number, row in _rows(book[document.part]):
            fields = list(map(_text, row))
            if any(cell.data_type == "f" for cell in row):
                computed = next(cells for at, cells in results if at == number)
                fields = [
                    field if cell.value is None and cell.data_type != "str" else _text(cell)
                    for field, cell in zip(fields, computed, strict=True)
                ]
            while fields and not fields[-1]:
                fields.pop()
            yield number, fields


def _results(document: Document) -> Generator[tuple[int, Any], None, None]:
    with _workbook(document, formulas=False) as book:
        yield from _rows(book[document.part])


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type in ("f", "e"):
        return _NoValue(getattr(value, "text", value))
    if isinstance(value, str):
        # Excel writes a carriage return as _x000D_. Two such escapes may make one character.
        if "_x" in value:
            value = unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return value
    if isinstance(value, bool):
        return _NoText(str(value).upper())
    if isinstance(value, int | float):
        is_share = "%" in cell.number_format
        return _NoText(f"{value * 100:.15g}%" if is_share else f"{value:.15g}")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return _NoText(value)
