"""Tables: finding their header and columns, and splitting TSV and CSV into fields."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal

from seqtrain.corpus import columns
from seqtrain.corpus.documents import Document
from seqtrain.corpus.rows import ReadContext, Row, quote_names
from seqtrain.errors import InputError

Record = tuple[int, list[str]]
"""First line number, and fields."""

HEADER_WITHIN = 10
_SAMPLE_LINES = 200
_MAX_RECORD_LINES = 100
_DECLARED_DELIMITER = re.compile(r'"?sep=([^\w" ])"?')  # a first line that Excel honours
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_FIELD = rf'(?:{_QUOTED}|[^"\t\n]*)'
_SPREADSHEET_RECORD = re.compile(rf"{_FIELD}(?:\t{_FIELD})*")
_ALL_QUOTED = re.compile(rf"{_QUOTED}(?:\t{_QUOTED})+")

_QUOTING_REMEDY = (
    'Close the field and write " inside it as "", or add --quoting False if quotation marks are '
    "plain text in this file."
)
_JOINED_ROWS = (
    "a quoted field joins {} lines that each look like a row. If its quotation mark is a stray, "
    "delete it, or add --remove malformed to lose only this line."
)


def read_tsv(document: Document, context: ReadContext) -> Iterator[Row]:
    return read_table(_read_records(document, context, "\t"), document.name, context, "tsv")


def read_csv(document: Document, context: ReadContext) -> Iterator[Row]:
    return read_table(_read_records(document, context, None), document.name, context, "csv")


def read_table(
    records: Iterator[Record],
    path: str,
    context: ReadContext,
    layout: Literal["tsv", "csv", "xlsx"],
) -> Iterator[Row]:
    ragged = layout == "xlsx"  # There, a cell too many or too few shifts no other.
    records = _without_empty(records, path, context)
    top = list(itertools.islice(records, columns.SAMPLE_ROWS))
    if not top:
        return
    start = _header_position(top, path, context)
    above = 0 if start is None else start + 1
    for number, _ in top[:above]:
        context.skip("header rows", path, number)
    first = _typical(top, context, ragged) if start is None else top[start]
    header = None if start is None else first[1]
    body = [fields for _, fields in top[above:] if fields != header]
    if top[above:] and not body:
        problem = f"every row is the same, and looks like a header ({quote_names(first[1])})."
        remedy = f"{context.how_to_choose} Add --header False if the row is a pair."
        raise InputError(problem, remedy, path, first[0])
    chosen = _choose(first, header is not None, body, path, context)
    context.took(
        path, [f"column {i + 1}" + (f" ({header[i]!r})" if header else "") for i in chosen]
    )
    needed = max(chosen) + 1
    width = max(needed, len(first[1]) if context.options.columns else _width(first[1]))
    for number, fields in itertools.chain(top[above:], records):
        if layout == "tsv" and len(fields) > width and _width(fields) > width:
            fields = _rejoin_quoted(fields)
        if fields == header:  # tables that were joined end to end
            context.skip("header rows", path, number)
        elif ragged:
            yield number, [fields[i] if i < len(fields) else "" for i in chosen]
        elif len(fields) == width or (len(fields) >= needed and _width(fields) <= width):
            yield number, [fields[i] for i in chosen]
        else:
            problem = f"expected {width} fields, found {len(fields)}."
            remedy = "Add what is missing, or put a field that holds the delimiter in quotes."
            context.malformed(problem, remedy, path, number, "\t".join(fields))


def _without_empty(records: Iterator[Record], path: str, context: ReadContext) -> Iterator[Record]:
    for number, fields in records:
        if not any(map(str.strip, fields)):
            context.skip("empty rows", path, number)
        elif not (context.lenient and context.is_damaged(fields, path, number)):
            yield number, fields


def _width(fields: list[str]) -> int:
    """Spreadsheets add empty cells to the right; they do not count."""
    return max(index for index, field in enumerate(fields, 1) if field.strip())


def _typical(top: list[Record], context: ReadContext, ragged: bool) -> Record:
    """The row that shows how many columns a table without a header has."""
    if ragged:
        return max(top, key=lambda record: _width(record[1]))
    if not context.lenient:
        return top[0]
    widths = Counter(len(fields) for _, fields in top)
    return max(top, key=lambda record: (len(record[1]) > 1, widths[len(record[1])]))


def named_header(top: list[Record], context: ReadContext) -> int | None:
    """Where a row names every side: first, or below titles of one cell."""
    for position, (_, fields) in enumerate(top[:HEADER_WITHIN]):
        is_title = sum(bool(field.strip()) for field in fields) <= 1
        if columns.names_every_side(fields, context):
            return position
        if not is_title:
            break
    return None


def _header_position(top: list[Record], path: str, context: ReadContext) -> int | None:
    if context.options.header is False:
        return None
    fields = top[0][1]
    if columns.numbered_columns(context):
        # A language code that the rows below repeat is data.
        below = [row for _, row in top[1:] if row != fields]
        names = [s for i, s in enumerate(fields) if not any(row[i : i + 1] == [s] for row in below)]
        is_header = columns.look_like_header(names) or _names_languages(names, context)
        return 0 if context.options.header or is_header else None
    if (position := named_header(top, context)) is not None:
        return position
    if context.options.header:
        return 0
    if columns.look_like_header(fields) or any(
        columns.candidates(fields, s) for s in context.sides
    ):
        raise _unclear_header(top[0], path, context)
    return None


def _names_languages(names: list[str], context: ReadContext) -> bool:
    return all(columns.candidates(names, side._replace(column=None)) for side in context.sides)


def _unclear_header(header: Record, path: str, context: ReadContext) -> InputError:
    problem = (
        f"this looks like a header ({quote_names(header[1])}), but does not name "
        f"{context.wanted}, once each."
    )
    if_pair = "" if context.only else " Add --header False if the row is a pair."
    return InputError(problem, context.how_to_choose + if_pair, path, header[0])


def _choose(
    first: Record, is_header: bool, body: list[list[str]], path: str, context: ReadContext
) -> list[int]:
    number, fields = first
    numbered = columns.numbered_columns(context)
    if numbered and all(0 <= column < len(fields) for column in numbered):
        return numbered
    names = fields if is_header else [f"column {i + 1}" for i in range(len(fields))]
    sample: dict[str, list[str]] = {name: [] for name in names}
    for row in body:
        for name, cell in zip(names, row, strict=False):
            sample[name].append(cell)
    unfit = columns.without_sentences(sample) if context.expects_sentences else {}
    if is_header and not numbered and columns.names_every_side(names, context):
        if named := columns.choose_columns(names, unfit, context, path, number):
            return named
        if not context.options.header:
            raise _unclear_header(first, path, context)
    pair = _only_two_columns(first, body, path, context)
    crosswise = zip(reversed(pair), context.sides, strict=False)
    if is_header and any(columns.candidates([names[index]], side) for index, side in crosswise):
        pair.reverse()  # The header names one of the two, and in the other's place.
    elif not context.only:
        columns.check_direction(path, context)
    chosen = [pair[side.role != "source"] for side in context.sides]
    for name in (names[index] for index in chosen if names[index] in unfit):
        context.warn(path, f"{name} holds {unfit[name]}. Check that it is the text that you mean.")
    return chosen


def _only_two_columns(
    first: Record, body: list[list[str]], path: str, context: ReadContext
) -> list[int]:
    number, fields = first
    filled = sorted({i for row in (fields, *body) for i, cell in enumerate(row) if cell.strip()})
    remedy = context.how_to_choose
    if context.options.columns:
        problem = f"the columns {context.wanted} are not among {quote_names(fields)}."
    elif len(fields) < 2:
        problem = f"expected a source and a target, found one field: {quote_names(fields)}."
        remedy = "Separate them by a tab; for commas or semicolons, add --corpus-format csv."
    elif _width(fields) <= 2:
        return [0, 1]
    elif len(filled) == 2:
        return filled
    else:
        problem = f"there are {_width(fields)} columns, and no header names the languages."
    raise InputError(problem, remedy, path, number)


def _lines(document: Document, context: ReadContext) -> Iterator[str]:
    return document.lines(context.options.encoding, mark_damage=context.lenient)


def _read_records(
    document: Document, context: ReadContext, delimiter: str | None
) -> Iterator[Record]:
    lines = _lines(document, context)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if sample and (declared := _DECLARED_DELIMITER.fullmatch(sample[0])):
        delimiter, sample[0] = declared[1], ""
    delimiter = delimiter or _delimiter(sample, context)
    numbered = enumerate(itertools.chain(sample, lines), 1)
    quoting = context.options.quoting
    if quoting is None:
        quoting = delimiter != "\t" or _has_spreadsheet_quotes(document, context)
    if quoting:
        return _quoted_records(numbered, delimiter, document.name, context)
    return ((number, line.split(delimiter)) for number, line in numbered)


def has_named_header(document: Document, context: ReadContext) -> bool:
    """Whether a file that may be plain text is a table, whatever its delimiter."""
    sample = list(itertools.islice(_lines(document, context), 2))
    first = "".join(
        sample[1:] if sample and _DECLARED_DELIMITER.fullmatch(sample[0]) else sample[:1]
    )
    return columns.names_every_side([s.strip('" ') for s in re.split("[,;\t|]", first)], context)


def _rejoin_quoted(fields: list[str]) -> list[str]:
    """Joins fields that were split at a tab between quotation marks, keeping the marks."""
    return re.findall(r'(?:^|\t)("[^"]*"(?=\t|$)|[^\t]*)', "\t".join(fields))


def _delimiter(sample: list[str], context: ReadContext) -> str:
    def score(delimiter: str) -> tuple[bool, int, bool]:
        rows = [_split(line, delimiter) for line in sample]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        named = any(columns.names_every_side(row, context) for row in rows[:HEADER_WITHIN])
        return named, count, width == 2

    return max(",;\t|", key=score)


def _split(line: str, delimiter: str) -> list[str]:
    """The fields of a line that is read as a record of its own."""
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _quoted_records(
    lines: Iterator[tuple[int, str]], delimiter: str, path: str, context: ReadContext
) -> Iterator[Record]:
    """A stray quotation mark spoils only its own line: those that it drew in are read again."""
    taken: list[tuple[int, str]] = []
    again: deque[tuple[int, str]] = deque()

    def next_line() -> str | None:
        if numbered := again.popleft() if again else next(lines, None):
            taken.append(numbered)
            return numbered[1] + "\n"
        return None

    width = 0
    while True:
        reader = csv.reader(
            iter(next_line, None), delimiter=delimiter, strict=True, skipinitialspace=True
        )
        taken.clear()
        try:
            for fields in reader:
                number = taken[0][0]
                if len(taken) == 1:
                    width = len(fields) or width
                else:
                    if _has_joined_rows(taken, len(fields), width or len(fields), delimiter):
                        if context.lenient:
                            raise csv.Error("it joins rows")
                        context.warn(f"{path}, line {number}", _JOINED_ROWS.format(len(taken)))
                    context.note("records that span lines", path, number)
                taken.clear()
                yield number, fields
            return
        except csv.Error as error:
            problem = f"a quoted field does not end as it should ({error})."
            context.malformed(problem, _QUOTING_REMEDY, path, *taken[0])
            again.extendleft(reversed(taken[1:]))


def _has_joined_rows(lines: list[tuple[int, str]], found: int, width: int, delimiter: str) -> bool:
    """Whether each line of a record could be a row."""
    if width < 2 or any(len(_split(line, delimiter)) != width for _, line in lines[1:]):
        return False
    if len(lines) > 2 or found != width:
        return True
    # A true field of two lines often gets this far. But in prose, a space follows a comma.
    before_text = re.compile(rf'{re.escape(delimiter)}(?!\s|"?$)')
    return all(len(before_text.findall(line)) >= width - 1 for _, line in lines)


def _has_spreadsheet_quotes(document: Document, context: ReadContext) -> bool:
    """Spreadsheets quote some TSV fields; other tools quote none, and their text may hold quotes.

    One quotation mark that no spreadsheet would write settles it. So do doubled marks, line
    breaks inside marks, or marks around every field, if nothing contradicts them.
    """
    path = document.name
    if document.is_pipe:
        remedy = "Add --quoting False, or --quoting True if a spreadsheet wrote it."
        raise InputError("the quoting of a table in a pipe cannot be detected.", remedy, path)
    first_quoted, proven, all_quoted = 0, False, True
    lines = enumerate(_lines(document, context), 1)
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
        if context.only:  # `translate` and `score` have no --quoting
            context.warn(f"{path}, line {first_quoted}", "quotation marks are kept as text.")
            return False
        raise InputError(
            "a field is in quotation marks, which may be a spreadsheet's or part of the text.",
            "Add --quoting True to drop such marks, or --quoting False to keep them.",
            path,
            first_quoted,
        )
    return bool(first_quoted)
