"""Splits TSV and CSV files into records, having worked out their delimiter and quoting."""

import csv
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from seqtrain.data.corpus import names
from seqtrain.data.corpus.rows import Reading
from seqtrain.errors import InputError
from seqtrain.text.lines import read_lines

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
        return any(names.chosen(row, reading) for row in rows[:10]), count, width == 2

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
