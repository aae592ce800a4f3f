"""Reads the sheets of an Excel workbook as rows of text."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from xml.parsers import expat

from seqtrain.corpus.documents import Document, library_errors, open_archive
from seqtrain.corpus.rows import ReadContext, Row
from seqtrain.errors import InputError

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
            rows = _rows(sheet, document.with_part(sheet.title).text_counter())
            filled = (row for row in rows if any(map(str.strip, row[1])))
            top_rows = list(itertools.islice(filled, row_count))
            sheets[sheet.title] = Sheet(sheet.sheet_state == "visible", top_rows)
    return sheets


def read_sheet(document: Document, context: ReadContext) -> Iterator[Row]:
    with _open_workbook(document) as book:
        yield from _rows(book[document.part], document.text_counter())


@contextlib.contextmanager
def _open_workbook(document: Document) -> Iterator[Any]:
    """A cell with a formula gives the result that is stored with it."""
    import openpyxl

    # openpyxl warns of styles and extensions that it would drop if it saved the file.
    warnings.filterwarnings("ignore", module="openpyxl")
    with document.seekable() as file, library_errors(document.name, "a spreadsheet"):
        _refuse_entities(open_archive(file, document), document.name)
        yield openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _refuse_entities(archive: zipfile.ZipFile, path: str) -> None:
    """openpyxl would expand the entities of a DOCTYPE, which no spreadsheet program writes."""

    def refuse(*_: object) -> None:
        problem = "the workbook has a DOCTYPE, whose entities can expand without bound."
        raise InputError(problem, "Save it again from a spreadsheet program.", path)

    elements: list[str] = []
    for member in archive.infolist():
        elements.clear()
        parser = expat.ParserCreate()
        parser.StartDoctypeDeclHandler = refuse
        parser.StartElementHandler = lambda name, _: elements.append(name)
        with archive.open(member) as file, contextlib.suppress(expat.ExpatError):
            while not elements and (chunk := file.read(1 << 12)):
                parser.Parse(chunk)


def _rows(sheet: Any, count: Callable[[int], None]) -> Iterator[Row]:
    """Yield the rows that the file stores, without the blank cells far to their right."""
    for number, cells in _stored_rows(sheet):
        if number > _MAX_ROWS:
            raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows")
        texts, width = {}, 0
        for cell in cells:
            if (value := cell["value"]) is not None:
                texts[cell["column"]] = text = _cell_text(value, cell["data_type"])
                count(len(text))
                if text.strip() or (text and cell["column"] == width + 1):
                    width = max(width, cell["column"])
        count(1 + width)
        yield number, [texts.get(column, "") for column in range(1, width + 1)]


def _stored_rows(sheet: Any) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """Call the parser behind `iter_rows`, which itself would make up every cell in each gap."""
    from openpyxl.worksheet._reader import WorkSheetParser

    book = sheet.parent
    with sheet._get_source() as source:
        yield from WorkSheetParser(
            source,
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        ).parse()


def _cell_text(value: Any, kind: str) -> str:
    if kind != "s":
        return ErrorCell(value) if kind == "e" else NonTextCell(value)
    if "_x" not in value:
        return value
    from openpyxl.utils.escape import unescape

    # Excel writes a carriage return as _x000D_. Two such escapes may make one character.
    return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
